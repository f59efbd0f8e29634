"""Carry the heartbeats of Ray Train's ranks to the driver's watchdog, and end the ranks when it finds a hang."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import ray
from ray.util.placement_group import remove_placement_group

from pipelines.runtime.cluster import connection
from pipelines.runtime.cluster.faults import WorkerLostError
from pipelines.runtime.cluster.heartbeat import BEAT_SECONDS, Heartbeat
from pipelines.runtime.cluster.watchdog import Watchdog

ANSWER_SECONDS = 5


class Mailbox:
    def __init__(self) -> None:
        self.heartbeats: list[Heartbeat] = []

    def put(self, beat: Heartbeat) -> None:
        self.heartbeats.append(beat)

    def take(self) -> list[Heartbeat]:
        taken, self.heartbeats = self.heartbeats, []
        return taken


@contextlib.contextmanager
def watched_by(watchdog: Watchdog) -> Iterator[Callable[[Heartbeat], None]]:
    """Yield the function by which a rank sends a heartbeat. A thread gives them to the watchdog."""
    # Within a trial, an actor would by default have to fit into the trial's own resources.
    actor: Any = ray.remote(num_cpus=0, scheduling_strategy="DEFAULT", label_selector=connection.on_node())(Mailbox)
    box = actor.remote()
    ended = threading.Event()
    thread = threading.Thread(target=_watch, args=(box, watchdog, ended), daemon=True)
    thread.start()
    try:
        yield functools.partial(_send, box)
    finally:
        ended.set()
        thread.join()
        with connection.STAYING:
            if connection.is_connected():
                ray.kill(box)


def _send(box: Any, beat: Heartbeat) -> None:
    ray.get(box.put.remote(beat), timeout=ANSWER_SECONDS)


def _watch(box: Any, watchdog: Watchdog, ended: threading.Event) -> None:
    try:
        watchdog.watch(_heartbeats(box, ended))
    except WorkerLostError:
        with connection.STAYING:
            if connection.is_connected():
                remove_placement_group(next(iter(watchdog.latest.values())).group)


def _heartbeats(box: Any, ended: threading.Event) -> Iterator[list[Heartbeat]]:
    is_last = False
    while not is_last:
        is_last = ended.wait(BEAT_SECONDS / 2)
        with connection.STAYING:
            if not connection.is_connected():
                return
            try:
                taken = ray.get(box.take.remote(), timeout=ANSWER_SECONDS)
            except ray.exceptions.RayError:  # no rank is to blame for that
                continue
        yield taken
