"""A run that a sweep or a workflow carries out in a process of the cluster."""

import functools
from dataclasses import dataclass, field
from typing import Any

from couplformer.user_code import Code
from data_prep.files import Location
from pipelines.runtime.cluster.lone_worker import LoneWorker
from pipelines.runtime.cluster.placement import Placement
from pipelines.runtime.config.loading import changed
from pipelines.runtime.config.recipe import Recipe
from pipelines.runtime.storage import lease
from pipelines.runtime.storage.run_folder import RunFolder
from pipelines.runtime.tracking.client import wait_until_reachable
from pipelines.runtime.training.driver import Watcher, launch_workers, run_training
from pipelines.runtime.training.worker import train_worker


@dataclass(frozen=True)
class Job:
    recipe: Recipe  # with absolute locations
    placement: Placement
    is_alone: bool  # starting Ray Train costs half a minute, so a single worker may be a child of the job's process
    code: Code = field(default_factory=dict, repr=False)  # for whoever sends the job to its process

    @property
    def run(self) -> RunFolder:
        return RunFolder(Location.of(str(self.recipe.storage)) / str(self.recipe.name))

    def train(self, watch: Watcher | None = None) -> dict[str, Any]:
        lease.wait_for_expiry(self.run.location)
        wait_until_reachable(str(self.recipe.mlflow.uri), self.recipe.ray.wait_minutes)
        placement = self.placement
        if self.is_alone:
            return run_training(self.recipe, functools.partial(launch_workers, placement, lone_worker()), watch)
        workers = {"ray.workers": placement.workers, "ray.cpus_per_worker": placement.cpus, "ray.gpu": placement.gpu}
        return run_training(changed(self.recipe, workers), None, watch)


@functools.cache
def lone_worker() -> LoneWorker:
    """Start this process's worker, which ends with it. It serves one trial after another, and imports PyTorch once."""
    return LoneWorker(train_worker.__module__)
