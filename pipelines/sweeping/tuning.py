"""Trials on Ray Tune. Whether a trial is done is a matter of its run folder, so Tune's own state is thrown away."""

import logging
import os
import tempfile
import time
from typing import Any

import torch
from ray import tune
from ray.tune.schedulers import ASHAScheduler, TrialScheduler

from data_prep.files import Location
from pipelines.runtime.cluster import connection
from pipelines.runtime.cluster.shared_paths import not_shared
from pipelines.runtime.config.metrics import best_mode
from pipelines.runtime.errors import describe, no_room_for
from pipelines.runtime.storage.journal import Entry
from pipelines.runtime.training.job import Job
from pipelines.sweeping.definition import RECORD, Sweep
from pipelines.sweeping.final_scores import scores_on_test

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


def run_jobs(jobs: dict[str, Job], sweep: Sweep, at_once: int) -> dict[str, str]:
    """Run the trials, `at_once` at a time, and return the cause of each failure by its trial's name."""
    for name, value in (SETTINGS | {"TUNE_MAX_PENDING_TRIALS_PG": str(at_once)}).items():
        os.environ.setdefault(name, value)
    logging.getLogger("ray.tune").setLevel(logging.CRITICAL)
    settings = next(iter(jobs.values())).recipe.ray
    follower = _Follower(len(jobs), settings.wait_minutes)
    needs = {name: _resources(job, sweep.gpus_per_trial) for name, job in jobs.items()}
    environment = connection.carried_environment()
    function = tune.with_parameters(_run_trial, jobs=jobs, environment=environment, with_test=sweep.report.test)
    trainable = tune.with_resources(function, lambda config: needs[config["trial"]])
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
            run_config=tune.RunConfig(
                name="sweep",
                storage_path=scratch,
                verbose=0,
                callbacks=[follower],
                failure_config=tune.FailureConfig(settings.max_failures),
            ),
        ).fit()
    return follower.failures


def _resources(job: Job, gpu_share: float) -> tune.PlacementGroupFactory:
    if job.in_process:
        return tune.PlacementGroupFactory([{"CPU": job.placement.cpus, "GPU": gpu_share if job.placement.gpu else 0}])
    # Such a trial only drives its workers. If it held a core itself they might never fit, and Tune refuses zero.
    return tune.PlacementGroupFactory([{"memory": 1 << 20}], bundle_label_selector=[connection.on_node()])


def _run_trial(config: dict[str, str], jobs: dict[str, Job], environment: dict[str, str], with_test: bool) -> None:
    job = jobs[config["trial"]]
    reported_at = time.monotonic()
    connection.enter_task(environment)

    def report(entry: Entry) -> None:
        nonlocal reported_at
        is_scored = job.task.main_metric in entry["metrics"]
        if is_scored or time.monotonic() - reported_at >= REMINDER_SECONDS:
            reported_at = time.monotonic()
            tune.report(entry["metrics"])

    try:
        sweep_folder = job.run.location.parent
        if not (sweep_folder / RECORD).is_file():
            raise not_shared(os.uname().nodename, sweep_folder, "storage")
        job.train(report)
        if with_test and job.in_process:  # this process has the trial's cores or GPU; the driver scores the others
            device = torch.device("cuda" if job.placement.gpu else "cpu")
            scores_on_test(job.run, Location.of(job.recipe.data.path), device, job.placement.cpus)
    except Exception as error:  # reported, not raised: Tune is to repeat only the trials whose process was lost
        tune.report({"error": describe(error)})


class _GentleAsha(ASHAScheduler):
    """Asks a losing trial to end at its next report. Killed, it would leave no model and leak its workers."""

    def __init__(self, sweep: Sweep, jobs: dict[str, Job]) -> None:
        assert sweep.asha is not None
        self.stop_requests = {name: job.run.stop_request for name, job in jobs.items()}
        longest = max(sweep.asha.grace_epochs, *(job.recipe.train.epochs for job in jobs.values()))
        rungs = {"grace_period": sweep.asha.grace_epochs, "reduction_factor": sweep.asha.reduction_factor}
        mode = best_mode(sweep.asha.metric, sweep.asha.mode)
        super().__init__(time_attr="epoch", metric=sweep.asha.metric, mode=mode, max_t=longest, **rungs)

    def on_trial_result(self, controller: Any, trial: Any, result: dict[str, Any]) -> str:
        request = self.stop_requests[trial.config["trial"]]
        if not request.is_file() and super().on_trial_result(controller, trial, result) == TrialScheduler.STOP:
            request.write(b"")
        return TrialScheduler.CONTINUE


class _Follower(tune.Callback):
    """Logs the trials' progress, collects their failures, and gives up if none finds room."""

    def __init__(self, total: int, wait_minutes: float) -> None:
        self.total = total
        self.ended = 0
        self.wait_minutes = wait_minutes
        self.spoke_at = self.ran_at = time.monotonic()
        self.failures: dict[str, str] = {}

    def on_trial_start(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        self._say(trial, "started")

    def on_trial_result(
        self, iteration: int, trials: list[Any], trial: Any, result: dict[str, Any], **info: Any
    ) -> None:
        if "error" in result:
            self.failures[trial.config["trial"]] = result["error"]
        elif time.monotonic() - self.spoke_at >= REMINDER_SECONDS / 2:
            self._say(trial, "epoch {epoch:.1f}, loss {loss:.4f}, {images_per_second:.0f} images/s".format(**result))

    def on_trial_complete(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        self.ended += 1
        cause = self.failures.get(trial.config["trial"])
        self._say(trial, f"failed: {cause}" if cause else "ended")

    def on_trial_recover(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        self._say(trial, "lost its process, and will continue")

    def on_trial_error(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        self.ended += 1
        cause = self.failures[trial.config["trial"]] = "its process was lost more often than ray.max_failures allows"
        self._say(trial, f"failed: {cause}")

    def on_step_end(self, iteration: int, trials: list[Any], **info: Any) -> None:
        now = time.monotonic()
        if any(trial.status == "RUNNING" for trial in trials):
            self.ran_at = now
        elif now - self.ran_at >= max(60 * self.wait_minutes, REMINDER_SECONDS):  # a trial's process takes a while
            raise no_room_for("a trial", self.wait_minutes)
        elif now - self.spoke_at >= REMINDER_SECONDS:
            self.spoke_at = now
            log.info("Waiting for the cluster to have room for a trial")

    def _say(self, trial: Any, text: str) -> None:
        self.spoke_at = time.monotonic()
        log.info("[%d/%d] %s %s", self.ended, self.total, trial.config["trial"], text)
