"""Carry the ranks' heartbeats to the driver's watchdog, and end the ranks when it finds a hang."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from pipelines.runtime.cluster import connection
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


def sender(box: Any) -> Callable[[Heartbeat], None]:
    import ray

    return lambda beat: ray.get(box.put.remote(beat), timeout=ANSWER_SECONDS)


@contextlib.contextmanager
def watched_by(watchdog: Watchdog) -> Iterator[Any]:
    """Yield a mailbox on this node, which a thread empties into the watchdog until the block ends."""
    import ray

    # Within a trial, an actor would by default have to fit into the trial's own resources.
    actor: Any = ray.remote(num_cpus=0, scheduling_strategy="DEFAULT", label_selector=connection.on_node())(Mailbox)
    box = actor.remote()
    ended = threading.Event()
    thread = threading.Thread(target=_keep_watching, args=(box, watchdog, ended), daemon=True)
    thread.start()
    try:
        yield box
    finally:
        ended.set()
        thread.join()
        with connection.STAYING:
            if connection.is_connected():
                ray.kill(box)


def _keep_watching(box: Any, watchdog: Watchdog, ended: threading.Event) -> None:
    import ray
    from ray.util.placement_group import remove_placement_group

    is_last = False
    while not is_last:
        started = time.monotonic()
        is_last = ended.wait(BEAT_SECONDS / 2)
        with connection.STAYING, contextlib.suppress(ray.exceptions.RayError):  # without news, no time passes
            if not connection.is_connected():
                return
            heartbeats = ray.get(box.take.remote(), timeout=ANSWER_SECONDS)
            # A longer gap means that this process was suspended, perhaps with the ranks.
            watchdog.hear(heartbeats, min(time.monotonic() - started, BEAT_SECONDS))
            if not is_last and (watchdog.verdict or watchdog.finds_hang()):
                remove_placement_group(next(iter(watchdog.latest.values())).group)
