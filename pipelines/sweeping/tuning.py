"""Trials on Ray Tune. Whether a trial is done is a matter of its run folder, so Tune's own state is thrown away."""

import contextlib
import functools
import logging
import os
import tempfile
import time
from typing import Any

import ray
from ray import tune
from ray.tune.search import Searcher

from data_prep.files import Location
from pipelines.runtime.cluster import connection
from pipelines.runtime.cluster.faults import WorkerLostError, for_the_driver
from pipelines.runtime.cluster.heartbeat import collecting_warnings
from pipelines.runtime.cluster.shared_paths import not_shared
from pipelines.runtime.cluster.watchdog import WarningsOnce
from pipelines.runtime.errors import describe, no_room_for
from pipelines.runtime.storage.journal import Entry
from pipelines.runtime.tasks.registry import task_named
from pipelines.runtime.training.job import Job, lone_worker
from pipelines.runtime.training.worker_setup import for_worker
from pipelines.sweeping.asha import GentleAsha
from pipelines.sweeping.definition import RECORD, Sweep
from pipelines.sweeping.final_scores import lacks_test_scores, score_on_test
from pipelines.sweeping.supply import Supply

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


def run_jobs(supply: Supply, sweep: Sweep, at_once: int, on_gpus: bool) -> dict[str, str]:
    """Run the trials, `at_once` at a time, and return the cause of each failure by its trial's name."""
    for name, value in (SETTINGS | {"TUNE_MAX_PENDING_TRIALS_PG": str(at_once)}).items():
        os.environ.setdefault(name, value)
    logging.getLogger("ray.tune").setLevel(logging.CRITICAL)
    search = supply.search
    settings = search.listed[0].recipe.ray
    follower = _Follower(supply, settings.wait_minutes)
    # Lambdas are pickled by value, so a trial's process imports nothing of ours before it has its variables.
    trainable = tune.with_resources(lambda config: ray.get(config["work"])(), lambda config: config["resources"])
    names = [trial.name for trial in search.trials()]
    scheduler = GentleAsha(sweep.asha, search.folder, names) if sweep.asha else None
    with tempfile.TemporaryDirectory(prefix="couplformer-", ignore_cleanup_errors=True) as scratch:
        tune.Tuner(
            trainable,
            tune_config=tune.TuneConfig(
                search_alg=_Suggester(supply, sweep),
                num_samples=supply.total,
                max_concurrent_trials=at_once,
                scheduler=scheduler,
                # A new process imports torch and MLflow again. But an idle worker would keep its GPU's memory.
                reuse_actors=not on_gpus,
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


class _Suggester(Searcher):
    """Gives Tune the supply's jobs."""

    def __init__(self, supply: Supply, sweep: Sweep) -> None:
        super().__init__()
        self.supply = supply
        self.sweep = sweep
        self.names: dict[str, str] = {}

    def suggest(self, trial_id: str) -> Any:
        if (job := self.supply.next_job()) is None:
            return Searcher.FINISHED
        name = self.names[trial_id] = str(job.recipe.name)
        work = for_worker(functools.partial(_run_trial, job, self.sweep.report.test), 1, job.code)
        # Tune writes a trial's configuration to disk, so the work and its secrets are there only by reference.
        return {"trial": name, "work": ray.put(work), "resources": _resources(job, self.sweep.gpus_per_trial)}

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        self.supply.end(self.names[trial_id])

    def save(self, checkpoint_path: str) -> None:
        """Save nothing. The sweep's folder has it all."""


def _resources(job: Job, gpu_share: float) -> tune.PlacementGroupFactory:
    if job.is_alone:
        return tune.PlacementGroupFactory([{"CPU": job.placement.cpus, "GPU": gpu_share if job.placement.gpu else 0}])
    # Such a trial only drives its workers. If it held a core itself they might never fit, and Tune refuses zero.
    return tune.PlacementGroupFactory([{"memory": 1 << 20}], bundle_label_selector=[connection.on_node()])


def _run_trial(job: Job, with_test: bool) -> None:
    reported_at = time.monotonic()

    def report_warnings() -> None:
        if said := collector.take():
            tune.report({"warnings": said})

    def report(entry: Entry) -> None:
        nonlocal reported_at
        report_warnings()
        is_scored = task_named(job.recipe.task).main_metric in entry["metrics"]
        if is_scored or time.monotonic() - reported_at >= REMINDER_SECONDS:
            reported_at = time.monotonic()
            tune.report(entry["metrics"])

    with collecting_warnings() as collector:
        try:
            sweep_folder = job.run.location.parent
            if not (sweep_folder / RECORD).is_file():
                raise not_shared(os.uname().nodename, sweep_folder, "storage")
            job.train(report)
            report_warnings()
        except Exception as error:  # reported, not raised: Tune is to repeat only what a new process may get past
            fault = for_the_driver(error)
            report_warnings()
            tune.report({"error": describe(fault).partition("\nTraceback")[0]})  # it goes into tables
            if isinstance(fault, WorkerLostError):
                raise
            return
    data = Location.of(job.recipe.data.path)
    if with_test and job.is_alone:  # its worker still has the trial's cores or GPU
        with contextlib.suppress(Exception):  # the end of the sweep tries again, and says why it failed
            if lacks_test_scores(job.run, data):
                cpus = job.placement.cpus
                score = for_worker(functools.partial(score_on_test, job.run, data, cpus=cpus), cpus, job.code)
                lone_worker().call(score, job.placement.device, job.recipe.ray.hang_minutes)


class _Follower(tune.Callback):
    """Logs the trials' progress, collects their failures, and gives up if none finds room."""

    def __init__(self, supply: Supply, wait_minutes: float) -> None:
        self.supply = supply
        self.ended = 0
        self.wait_minutes = wait_minutes
        self.spoke_at = self.ran_at = time.monotonic()
        self.failures: dict[str, str] = {}
        self.warnings = WarningsOnce()

    def on_trial_start(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        self._say(trial, "started")

    def on_trial_result(
        self, iteration: int, trials: list[Any], trial: Any, result: dict[str, Any], **info: Any
    ) -> None:
        if "error" in result:
            self.failures[trial.config["trial"]] = result["error"]
        elif "warnings" in result:
            self.warnings.show(trial.config["trial"], result["warnings"])
        elif time.monotonic() - self.spoke_at >= REMINDER_SECONDS / 2:
            self._say(trial, "epoch {epoch:.1f}, loss {loss:.4f}, {images_per_second:.0f} images/s".format(**result))

    def on_trial_complete(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        self.ended += 1
        cause = self.failures.get(trial.config["trial"])
        self._say(trial, f"failed: {cause}" if cause else "ended")

    def on_trial_recover(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        cause = self.failures.pop(trial.config["trial"], None)
        self._say(trial, f"will continue in a new process: {cause}" if cause else "lost its process, and will continue")

    def on_trial_error(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        self.ended += 1
        lost = "its process was lost more often than ray.max_failures allows"
        cause = self.failures.setdefault(trial.config["trial"], lost)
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
        log.info("[%d/%d] %s %s", self.ended, self.supply.total, trial.config["trial"], text)
