"""Write checkpoints in a thread, one at a time, while training goes on."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

from couplformer.training.snapshot import Snapshot


class BackgroundSaver:
    """Leaving its block waits for the last write, even after an error: that checkpoint is the one to continue from."""

    def __init__(self, write: Callable[[int, Snapshot], None]) -> None:
        self._write = write
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._writing: Future[None] | None = None
        self._written_at = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._thread.shutdown()
        if error_type is None:
            self.wait()

    def prepare(self, work: Callable[[], None]) -> None:
        """Do in the thread what the first snapshot would otherwise have to wait for."""
        self._writing = self._thread.submit(work)

    def save(self, step: int, take_snapshot: Callable[[], Snapshot]) -> None:
        self.wait()  # the write before this one is still reading the buffer
        self._writing = self._thread.submit(self._write, step, take_snapshot())

    def wait(self) -> None:
        """Wait for the write that is under way, and raise its error if it has one."""
        if self._writing is not None:
            writing, self._writing = self._writing, None
            writing.result()
            self._written_at = time.monotonic()

    def idle_seconds(self) -> float:
        """Return the time since the last write ended, or 0 during one. If that write failed, raise its error."""
        if self._writing is not None and not self._writing.done():
            return 0.0
        self.wait()
        return time.monotonic() - self._written_at
