"""Getting a last checkpoint from the runs that an interrupt is about to end."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterable

from data_prep.errors import DataError
from pipelines.runtime import journal, lease
from pipelines.runtime.run_folder import RunFolder

log = logging.getLogger(__name__)

PATIENCE_SECONDS = 120


def save_now(runs: Iterable[RunFolder], is_running: Callable[[], bool] = lambda: True) -> None:
    """Returns once each run that is taking steps has saved, or at a second interrupt."""
    with contextlib.suppress(KeyboardInterrupt, OSError, DataError):
        waiting = [run for run in runs if is_running() and _is_taking_steps(run)]
        if waiting:
            log.info("Saving a checkpoint first; interrupt again to stop at once")
        for run in waiting:
            run.save_request.write(b"", durable=False)
        deadline = time.monotonic() + PATIENCE_SECONDS
        while waiting and is_running() and time.monotonic() < deadline:
            time.sleep(0.2)
            waiting = [run for run in waiting if run.save_request.is_file() and lease.holder(run.location)]


def _is_taking_steps(run: RunFolder) -> bool:
    """One that is still waiting for its workers has nothing to save."""
    holder = lease.holder(run.location)
    return holder is not None and run.result() is None and journal.last_time(run.location) > holder["taken"]
