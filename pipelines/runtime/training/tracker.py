"""One MLflow run per run folder. A background thread ships the journal, so training never waits for the server."""

import contextlib
import functools
import json
import logging
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mlflow.entities import Dataset, DatasetInput, InputTag, Metric, Param, RunTag

from couplformer import user_code
from data_prep.files import Location
from data_prep.manifest import Manifest
from pipelines.runtime.config.keys import as_text
from pipelines.runtime.config.recipe import is_operational
from pipelines.runtime.console.output import printable
from pipelines.runtime.errors import UsageError, brief, without_password
from pipelines.runtime.storage import journal
from pipelines.runtime.storage.prepared_sources import source_of
from pipelines.runtime.storage.records import RECIPE, RESULT
from pipelines.runtime.storage.run_folder import RunFolder
from pipelines.runtime.tasks.review import AUGMENTED
from pipelines.runtime.tracking.checkpoint_tags import send_checkpoint_tags
from pipelines.runtime.tracking.client import (
    experiment_id,
    log_files,
    log_metrics,
    noted_store,
    open_client,
    reattach,
    wait_until_reachable,
)
from pipelines.runtime.tracking.code_version import code_version
from pipelines.runtime.tracking.links import BEST, run_link
from pipelines.runtime.tracking.logged_model import link_weights, log_model, log_model_metrics, on_split
from pipelines.runtime.tracking.packaging import write_mlflow_model
from pipelines.runtime.tracking.statuses import correct_statuses
from pipelines.runtime.training.plan import Plan

log = logging.getLogger(__name__)

SEND_SECONDS = 5
OUTAGE_MINUTES = 2
# MLflow would split a longer list by itself, but within a step. After a failed request the step would look sent.
BATCH_METRICS = 900
# MLflow's charts are in sections, sorted by the part of a name before its slash, and names without one come last.
# So the main curves are sent again under this prefix, whose capital puts them before the classes' charts.
OVERVIEW = "Overview/"


class Tracker:
    def __init__(self, uri: str, plan: Plan) -> None:
        self.plan = plan
        self.run = RunFolder(plan.run)
        self.client = open_client(uri)
        self.run_id = self._attach()
        self._sent_step: int | None = None
        self._sent_tags: dict[str, str] = {}
        self._has_sent_sheet = False
        self._stop = threading.Event()
        self._sender = threading.Thread(target=self._keep_sending, daemon=True)

    def start(self) -> None:
        recipe = self.plan.recipe.flat()
        # A logged parameter cannot change, so the keys that may change on resume are tags.
        params = {key: value for key, value in recipe.items() if not is_operational(key) and key != "data.path"}
        params |= {"data.fingerprint": self.plan.fingerprint, "model.parameters": self.plan.parameters}
        tags = {key: value for key, value in recipe.items() if key not in params and not key.startswith("mlflow.")}
        tags |= {"run_folder": self.plan.run.uri, "data.prepared": self.plan.data.uri} | code_version()
        tags |= {"code.fingerprint": user_code.fingerprint(self.plan.code)} if self.plan.code else {}
        if commit := self.run.record().get("commit"):  # where Ray has copied our own checkout, this is also ours
            tags = {"mlflow.source.git.commit": commit.removesuffix("-dirty")} | tags | {"code.commit": commit}
        tags |= {"scored_split": self.plan.scored_split} | self.plan.recipe.mlflow.tags
        stored = self.client.get_run(self.run_id)
        self._sent_tags = dict(stored.data.tags)
        log.info("MLflow run: %s", run_link(self.client.tracking_uri, stored.info.experiment_id, self.run_id))
        # `model.init` may have moved since, and an earlier release may have worded or counted a value differently.
        params = {key: value for key, value in params.items() if key not in stored.data.params}
        try:
            self.client.log_batch(self.run_id, params=[Param(key, as_text(value)) for key, value in params.items()])
            self._send_tags(tags)
            self.client.log_inputs(self.run_id, [_dataset(self.plan)])
            self.client.log_text(self.run_id, (self.plan.run / RECIPE).read().decode(), RECIPE)
            for path, source in self.plan.code.items():
                self.client.log_text(self.run_id, source, f"{self.run.code.name}/{path}")
        except Exception as error:  # artifact stores raise their own clients' errors
            raise UsageError(f"MLflow refused the run's settings: {brief(error)}") from error
        self.client.update_run(self.run_id, status="RUNNING")
        correct_statuses(self.client, self.plan.run.parent)
        self._sender.start()

    def mark_killed(self) -> None:
        """Set the status at once. `ray job stop` leaves three seconds, too few to wait for a checkpoint."""
        with contextlib.suppress(Exception):  # `end` tries again, and says so
            self.client.set_terminated(self.run_id, "KILLED")

    def end(self, status: str) -> bool:
        """Send what is left. If that fails, all of it is still in the run folder, and the same command sends it."""
        self._stop.set()
        if status == "FINISHED":
            with contextlib.suppress(UsageError):
                wait_until_reachable(self.client.tracking_uri, OUTAGE_MINUTES)
        set_status: Callable[[], None] = functools.partial(self.client.set_terminated, self.run_id, status)
        steps: list[Callable[[], None]] = [self._send_rest]
        if status == "FINISHED":
            steps.append(self._send_outcome)
        failures = []
        for step in [set_status, *steps] if status == "KILLED" else [*steps, set_status]:
            try:
                step()
            except Exception as error:  # the status is set even if an upload fails
                failures.append(brief(error))
        if failures:
            log.warning("MLflow did not get the end of the run (%s); repeat the command to send it", failures[0])
        return not failures

    def _send_rest(self) -> None:
        if self._sender.is_alive():
            self._sender.join()
        self._send()

    def _attach(self) -> str:
        experiment = experiment_id(
            self.client, self.plan.recipe.mlflow.experiment, Location.of(str(self.plan.recipe.storage))
        )
        known = self.run.record().get("mlflow_run_id")
        run_id = reattach(self.client, known, experiment, str(self.plan.recipe.name))
        self.run.update_record(mlflow_run_id=run_id, mlflow_uri=noted_store(self.client.tracking_uri, self.plan.run))
        return run_id

    def _keep_sending(self) -> None:
        failing = False
        while not self._stop.wait(SEND_SECONDS):
            try:
                self._send()
                failing = False
            except Exception as error:  # whatever the store does, training goes on
                if not failing:
                    log.warning("MLflow is not answering (%s); metrics are kept and sent later", brief(error))
                failing = True

    def _send(self) -> None:
        if (step := self._sent_step) is None:
            # The store knows best what arrived: a request can fail after it has been carried out.
            latest = self.client.get_run(self.run_id).data._metric_objs
            step = max((metric.step for metric in latest if metric.key == "loss"), default=0)
        self._sent_step = None
        entries = journal.entries_after(self.plan.run, step)
        batch = []
        for entry in entries:
            step = entry["step"]
            stamp = int(1000 * entry["time"])
            batch += [Metric(key, value, stamp, step) for key, value in self._with_overview(entry["metrics"]).items()]
            if len(batch) >= BATCH_METRICS or entry is entries[-1]:
                self.client.log_batch(self.run_id, batch)
                batch = []
        self._sent_step = step

        send_checkpoint_tags(self.client, self.run_id, self.run, self._sent_tags)
        if entries and (hardware := self.plan.run / "hardware.json").is_file():
            self._send_tags({f"hardware.{key}": value for key, value in hardware.read_json().items()})
        if entries and not self._has_sent_sheet:  # early, while a wrong augmentation has cost little
            self._send_review([AUGMENTED])
            self._has_sent_sheet = True

    def _with_overview(self, metrics: dict[str, float]) -> dict[str, float]:
        main = ("loss", self.plan.task.main_metric)
        return metrics | {OVERVIEW + name: metrics[name] for name in main if name in metrics}

    def _send_review(self, names: list[str]) -> None:
        log_files(self.client, self.run_id, self.run.review, names, self.run.review.name)

    def _send_tags(self, tags: dict[str, Any]) -> None:
        new = {key: as_text(value) for key, value in tags.items() if self._sent_tags.get(key) != as_text(value)}
        if new:
            self.client.log_batch(self.run_id, tags=[RunTag(key, value) for key, value in new.items()])
            self._sent_tags |= new

    def _send_outcome(self) -> None:
        log.info("Logging the model to MLflow")
        result = self.run.result() or {}
        with tempfile.TemporaryDirectory() as scratch:
            write_mlflow_model(self.run.model, Path(scratch) / "model")
            log_model(self.client, self.run_id, Path(scratch) / "model", result.get("best_step", result["steps"]))
        if self.plan.recipe.train.freeze_backbone or not self.plan.steps:
            link_weights(self.client, self.run_id, self.run.model)
        log_files(self.client, self.run_id, self.plan.run, [RESULT])
        scores = on_split(result["split"], result) | on_split("test", result.get("test"))
        log_model_metrics(self.client, self.client.get_run(self.run_id), scores | {"parameters": self.plan.parameters})
        self._send_review(self.run.review.children())
        # MLflow's tables show a metric's latest value, which is the last model's and not that of `model/`.
        if "best_step" in result and (last := journal.last_entry(self.plan.run)):
            best = {f"{BEST}/{key}": result[key] for key in last["metrics"] if key in result}
            log_metrics(self.client, self.run_id, best, result["best_step"])
        if self.run.last_model.children():
            self._send_tags({"last_model": self.run.last_model.uri})


def _dataset(plan: Plan) -> DatasetInput:
    """Describe the run's data for the Dataset column of MLflow's list of runs."""
    name = Location.of(source_of(plan.data) or plan.data).name
    kind = "local" if plan.data.is_local else plan.data.uri.partition("://")[0]
    source = json.dumps({"uri": without_password(plan.data.uri)})
    profile = json.dumps(Manifest.read(plan.data).splits)
    dataset = Dataset(printable(name)[:200] or "data", plan.fingerprint, kind, source, profile=profile)
    return DatasetInput(dataset, [InputTag("mlflow.data.context", "training")])
