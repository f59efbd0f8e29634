"""The first worker's link to its run folder."""

import contextlib
import errno
import logging
import logging.handlers
import threading
from collections.abc import Iterator

from data_prep.errors import DataError
from pipelines.runtime.errors import RunFailedError, UsageError
from pipelines.runtime.storage import lease
from pipelines.runtime.storage.journal import JournalWriter
from pipelines.runtime.storage.run_folder import RunFolder
from pipelines.runtime.tracking.system_metrics import SystemMetrics

POLL_SECONDS = 1.0
MOST_WARNINGS = 100  # between two reports


class RunReporter:
    def __init__(self, run: RunFolder, start_step: int, keep: int) -> None:
        self.run = run
        self.keep = keep
        self.saved_step = start_step
        self.journal = JournalWriter(run.location, start_step)
        self.owner = lease.owner(run.location)
        self.system = SystemMetrics()
        self._stop_asked = False
        self._save_asked = False
        self._busy = threading.Lock()
        self._warnings = logging.handlers.BufferingHandler(MOST_WARNINGS)
        self._warnings.setLevel(logging.WARNING)

    @contextlib.contextmanager
    def polling(self) -> Iterator[None]:
        """Do the frequent reads and writes in a thread, so that a slow store does not slow the steps."""
        ended = threading.Event()

        def keep_polling() -> None:
            while not ended.wait(POLL_SECONDS):
                self._poll()

        self._poll()
        thread = threading.Thread(target=keep_polling, daemon=True)
        thread.start()
        library = logging.getLogger("couplformer")
        if not library.handlers:  # in a worker, whose own output nobody sees
            library.addHandler(self._warnings)
        try:
            yield
        finally:
            library.removeHandler(self._warnings)
            ended.set()
            thread.join()
            self._poll()

    def _poll(self) -> None:
        with self._busy, contextlib.suppress(OSError, DataError):  # what fails now is tried again at the next poll
            self._stop_asked = self.run.stop_request.is_file()
            self._save_asked = self.run.save_request.is_file()
            if self.journal.has_news and lease.owner(self.run.location) == self.owner:
                self.journal.flush()

    def log(self, step: int, metrics: dict[str, float]) -> None:
        warnings = [record.getMessage() for record in self._warnings.buffer]
        self._warnings.flush()
        self.journal.append(step, metrics | self.system.sample(), warnings)

    def wants_stop(self) -> bool:
        return self._stop_asked

    def wants_save(self) -> bool:
        return self._save_asked

    def save(self, step: int, state: bytes | memoryview) -> None:
        """Write a checkpoint. Meanwhile training goes on, and so does the polling."""
        was_asked = self._save_asked  # a request that comes during the write is for a later step
        if lease.owner(self.run.location) != self.owner:  # a worker can outlive its driver for a while
            raise RunFailedError(f"{self.run.location} is no longer this process's run")
        try:
            with self._busy:
                self.journal.close_segment(step)
            self.run.checkpoints.save(step, state, self.keep)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            raise UsageError(
                f"the disk is full, so step {step} could not be saved in {self.run.location}. "
                f"Free some space; the same command then continues from step {self.saved_step}."
            ) from None
        self.saved_step = step
        if was_asked:
            with self._busy:
                self.run.save_request.remove()
                self._save_asked = False
