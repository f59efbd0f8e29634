"""A run that a sweep or a workflow carries out in a process of the cluster."""

import functools
from dataclasses import dataclass
from typing import Any

from data_prep.files import Location
from pipelines.runtime.cluster.own_process import watched
from pipelines.runtime.cluster.placement import Placement
from pipelines.runtime.cluster.user_code import UserCode
from pipelines.runtime.config.loading import changed
from pipelines.runtime.config.recipe import Recipe
from pipelines.runtime.storage import lease
from pipelines.runtime.storage.run_folder import RunFolder
from pipelines.runtime.tasks.registry import register
from pipelines.runtime.tasks.specification import TaskSpec
from pipelines.runtime.tracking.client import wait_until_reachable
from pipelines.runtime.training.driver import Watcher, run_training
from pipelines.runtime.training.plan import Plan
from pipelines.runtime.training.worker import train_worker


@dataclass(frozen=True)
class Job:
    recipe: Recipe  # with absolute locations
    task: TaskSpec
    placement: Placement
    code: UserCode
    in_process: bool  # starting Ray Train costs half a minute, so a lone worker may run in the job's own process

    @property
    def run(self) -> RunFolder:
        return RunFolder(Location.of(str(self.recipe.storage)) / str(self.recipe.name))

    def train(self, watch: Watcher | None = None) -> dict[str, Any]:
        register(self.task)
        self.code.install()
        lease.wait_for_expiry(self.run.location)
        wait_until_reachable(str(self.recipe.mlflow.uri), self.recipe.ray.wait_minutes)
        placement = self.placement
        if self.in_process:
            return run_training(self.recipe, self._train_here, watch)
        workers = {"ray.workers": placement.workers, "ray.cpus_per_worker": placement.cpus, "ray.gpu": placement.gpu}
        return run_training(changed(self.recipe, workers), None, watch)

    def _train_here(self, plan: Plan, start_step: int) -> dict[str, Any]:
        device = "cuda" if self.placement.gpu else "cpu"
        work = functools.partial(train_worker, plan, start_step, device, self.placement.cpus)
        return watched(work, self.recipe.ray.hang_minutes)
