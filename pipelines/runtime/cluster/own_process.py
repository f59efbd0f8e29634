"""Watch a worker that runs within a trial's or a stage's own process."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

from pipelines.runtime.cluster import heartbeat
from pipelines.runtime.cluster.faults import HungError
from pipelines.runtime.cluster.watchdog import Watchdog


def watched(work: Callable[[], dict[str, Any]], hang_minutes: float) -> dict[str, Any]:
    """Call `work` in a thread. If it hangs, that thread is left behind, and only ending the process stops it."""
    watchdog = Watchdog(hang_minutes)
    outcome: Future[dict[str, Any]] = Future()

    def hear(beat: heartbeat.Heartbeat) -> None:
        watchdog.hear([replace(beat, warnings=())], heartbeat.BEAT_SECONDS)  # the caller relays the warnings
        if not outcome.done() and watchdog.finds_hang():
            outcome.set_exception(HungError(watchdog.verdict))

    def run() -> None:
        try:
            with heartbeat.beating(0, hear):
                result = work()
            outcome.set_result(result)
        except BaseException as error:
            if not outcome.done():
                outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return outcome.result()
