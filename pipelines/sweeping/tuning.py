"""Trials on Ray Tune. Whether a trial is done is a matter of its run folder, so Tune's own state is thrown away."""

import contextlib
import functools
import logging
import os
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ray.cloudpickle
from ray import tune
from ray.tune.schedulers import ASHAScheduler, TrialScheduler

from data_prep.files import Location
from pipelines.runtime import cluster
from pipelines.runtime.errors import is_users_mistake
from pipelines.runtime.journal import Entry
from pipelines.runtime.placement import Placement
from pipelines.runtime.recipe import Recipe
from pipelines.runtime.run_folder import RunFolder
from pipelines.runtime.user_code import UserCode
from pipelines.sweeping.definition import RECORD, Sweep

log = logging.getLogger(__name__)

REMINDER_SECONDS = 60
SETTINGS = {
    "TUNE_DISABLE_SIGINT_HANDLER": "1",  # Ctrl-C is ours to handle
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
    "TUNE_WARN_INSUFFICENT_RESOURCE_THRESHOLD_S": "1e9",
    "RAY_AIR_NEW_OUTPUT": "0",  # the new one prints a banner whatever the verbosity
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
}


@dataclass(frozen=True)
class Job:
    recipe: Recipe  # with absolute places
    placement: Placement
    code: UserCode
    environment: dict[str, str] = field(repr=False)  # MLflow's settings; a cluster's processes lack the driver's

    @property
    def run(self) -> RunFolder:
        return RunFolder(Location.of(str(self.recipe.storage)) / str(self.recipe.name))


def run_jobs(jobs: dict[str, Job], sweep: Sweep, at_once: int) -> dict[str, str]:
    """Returns the failed trials' causes."""
    for name, value in (SETTINGS | {"TUNE_MAX_PENDING_TRIALS_PG": str(at_once)}).items():
        os.environ.setdefault(name, value)
    logging.getLogger("ray.tune").setLevel(logging.CRITICAL)
    follower = _Follower(len(jobs))
    needs = {name: _resources(job.placement, sweep.gpus_per_trial) for name, job in jobs.items()}
    trainable = tune.with_resources(tune.with_parameters(_run_trial, jobs=jobs), lambda config: needs[config["trial"]])
    scheduler = _GentleAsha(sweep, jobs) if sweep.asha else None
    with tempfile.TemporaryDirectory(prefix="couplformer-", ignore_cleanup_errors=True) as scratch:
        tune.Tuner(
            trainable,
            param_space={"trial": tune.grid_search(list(jobs))},
            tune_config=tune.TuneConfig(
                max_concurrent_trials=at_once,
                scheduler=scheduler,
                reuse_actors=True,  # a new process would import torch and MLflow again
                trial_dirname_creator=lambda trial: trial.trial_id,
            ),
            run_config=tune.RunConfig(name="sweep", storage_path=scratch, verbose=0, callbacks=[follower]),
        ).fit()
    return follower.failures


def _resources(placement: Placement, gpu_share: float) -> tune.PlacementGroupFactory:
    if placement.workers > 1:
        # Such a trial only drives its workers. If it held a core itself they might never fit, and Tune refuses zero.
        return tune.PlacementGroupFactory([{"memory": 1 << 20}])
    return tune.PlacementGroupFactory([{"CPU": placement.cpus, "GPU": gpu_share if placement.gpu else 0}])


def _run_trial(config: dict[str, str], jobs: dict[str, Job]) -> None:
    from pipelines.runtime.training import run_training
    from pipelines.runtime.worker import train_worker

    job = jobs[config["trial"]]
    cluster.restore_home()
    os.environ.update(job.environment)
    job.code.install()
    if not (job.run.location.parent / RECORD).is_file():
        raise RuntimeError(f"{os.uname().nodename} cannot see {job.run.location.parent}; set storage to a shared place")
    # Starting Ray Train costs half a minute, so a lone worker runs in the trial's own process.
    alone: Callable[..., Any] = functools.partial(
        train_worker, device="cuda" if job.placement.gpu else "cpu", cpus=job.placement.cpus
    )

    reported_at = time.monotonic()

    def report(entry: Entry) -> None:
        nonlocal reported_at
        if "top1" in entry["metrics"] or time.monotonic() - reported_at >= REMINDER_SECONDS:
            reported_at = time.monotonic()
            tune.report(entry["metrics"])

    try:
        run_training(job.recipe, alone if job.placement.workers == 1 else None, report)
    except Exception as error:
        raise RuntimeError(str(error) if is_users_mistake(error) else f"{type(error).__name__}: {error}") from error


class _GentleAsha(ASHAScheduler):
    """Asks a losing trial to end at its next report. Killed, it would leave no model and leak its workers."""

    def __init__(self, sweep: Sweep, jobs: dict[str, Job]) -> None:
        assert sweep.asha is not None
        self.stop_requests = {name: job.run.stop_request for name, job in jobs.items()}
        longest = max(sweep.asha.grace_epochs, *(job.recipe.train.epochs for job in jobs.values()))
        rungs = {"grace_period": sweep.asha.grace_epochs, "reduction_factor": sweep.asha.reduction_factor}
        super().__init__(time_attr="epoch", metric=sweep.asha.metric, mode=sweep.asha.mode, max_t=longest, **rungs)

    def on_trial_result(self, controller: Any, trial: Any, result: dict[str, Any]) -> str:
        request = self.stop_requests[trial.config["trial"]]
        if not request.is_file() and super().on_trial_result(controller, trial, result) == TrialScheduler.STOP:
            request.write(b"")
        return TrialScheduler.CONTINUE


class _Follower(tune.Callback):
    def __init__(self, total: int) -> None:
        self.total, self.ended, self.spoke_at = total, 0, time.monotonic()
        self.failures: dict[str, str] = {}

    def on_trial_start(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        self._say(trial, "started")

    def on_trial_result(
        self, iteration: int, trials: list[Any], trial: Any, result: dict[str, Any], **info: Any
    ) -> None:
        if time.monotonic() - self.spoke_at >= REMINDER_SECONDS / 2:
            self._say(trial, "epoch {epoch:.1f}, loss {loss:.4f}, {images_per_second:.0f} images/s".format(**result))

    def on_trial_complete(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        self.ended += 1
        self._say(trial, "ended")

    def on_trial_error(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        self.ended += 1
        cause = "its process was lost"
        with contextlib.suppress(Exception):
            cause = str(ray.cloudpickle.loads(Path(trial.pickled_error_file).read_bytes()).cause)
        self.failures[trial.config["trial"]] = cause
        self._say(trial, f"failed: {cause}")

    def on_step_end(self, iteration: int, trials: list[Any], **info: Any) -> None:
        if time.monotonic() - self.spoke_at >= REMINDER_SECONDS and not any(
            trial.status == "RUNNING" for trial in trials
        ):
            self.spoke_at = time.monotonic()
            log.info("Waiting for the cluster to have room for a trial")

    def _say(self, trial: Any, text: str) -> None:
        self.spoke_at = time.monotonic()
        log.info("[%d/%d] %s %s", self.ended, self.total, trial.config["trial"], text)
