"""Starting work again after its worker was lost."""

import logging
from collections.abc import Callable
from typing import TypeVar

from pipelines.runtime.cluster.faults import WorkerLostError
from pipelines.runtime.errors import RunFailedError

log = logging.getLogger(__name__)

T = TypeVar("T")


class Retries:
    """A long run on spot instances loses many workers, so only losses with no progress between them add up."""

    def __init__(self, max_failures: int, prefix: str = "") -> None:
        self.max_failures = max_failures
        self.prefix = prefix
        self.failures = 0

    def run(self, attempt: Callable[[int], T], progress: Callable[[], int]) -> T:
        """Call `attempt` with the progress that is stored, until one keeps its workers."""
        reached = progress()
        while True:
            try:
                return attempt(reached)
            except WorkerLostError as error:
                before, reached = reached, progress()
                if reached > before:
                    self.failures = 0
                if not self.allows_another(error):
                    raise RunFailedError(f"{error}\nThe same command continues from what is stored.") from None

    def allows_another(self, error: WorkerLostError) -> bool:
        """Count a loss, and announce the next attempt if there is one."""
        self.failures += 1
        if self.failures > self.max_failures:
            return False
        cause = str(error).splitlines()[0][:500]
        log.warning("%s%s; starting again (%d of %d)", self.prefix, cause, self.failures, self.max_failures)
        return True
