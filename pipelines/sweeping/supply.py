"""The trials that a sweep still has to run, checked and made into jobs one after another."""

import logging
from collections import deque
from collections.abc import Callable

from pipelines.runtime.config.keys import as_text
from pipelines.runtime.errors import describe, is_users_mistake
from pipelines.runtime.training.job import Job
from pipelines.sweeping.search import Search
from pipelines.sweeping.trials import Trial

log = logging.getLogger(__name__)


class Supply:
    def __init__(self, search: Search, pending: list[Trial], make_jobs: Callable[[list[Trial]], list[Job]]) -> None:
        """`make_jobs` raises if a trial is invalid, and leaves out those that have finished."""
        self.search = search
        self.make_jobs = make_jobs
        self.known = {trial.name for trial in search.trials()}
        self.waiting = deque(make_jobs(pending) if pending else [])
        self.running: set[str] = set()
        self.given: list[Job] = []

    @property
    def total(self) -> int:
        """Count the trials of this command. There may be fewer, if Optuna repeats itself or is refused."""
        return len(self.given) + len(self.waiting) + self.search.trials_left

    def next_job(self) -> Job | None:
        """Return the next trial, or None after the last. A sample is proposed only when there is room to run it."""
        while not self.waiting and self.search.samples_left:
            self._add_sample()
        if not self.waiting:
            return None
        job = self.waiting.popleft()
        self.given.append(job)
        self.running.add(str(job.recipe.name))
        return job

    def end(self, name: str) -> None:
        self.running.discard(name)

    def _add_sample(self) -> None:
        sample = self.search.propose(self.running)
        text = ", ".join(f"{key}={as_text(value)}" for key, value in sample.items())
        try:
            new = [trial for trial in self.search.trials_of(sample) if trial.name not in self.known]
            jobs = self.make_jobs(new) if new else []
        except Exception as error:
            if not is_users_mistake(error):
                raise
            cause = describe(error).removeprefix("no trial was started:\n")
            log.warning("Optuna proposed %s, which is left out: %s", text, cause)
            return self.search.record(sample, refused=cause)
        log.info("Optuna proposes %s%s", text, "" if new else " again")
        self.search.record(sample)
        self.known.update(trial.name for trial in new)
        self.waiting.extend(jobs)
