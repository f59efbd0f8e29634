"""Adding later results, such as an analysis or a benchmark, to the MLflow run behind a MODEL argument."""

import logging
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from data_prep.files import Location
from pipelines.runtime.errors import brief
from pipelines.runtime.locations import input_text, storage_location
from pipelines.runtime.storage.run_folder import RunFolder
from pipelines.runtime.tracking.client import (
    check_reachable,
    create_run,
    experiment_id,
    log_files,
    log_metrics,
    open_client,
    run_id_in,
    stored_in,
    tracking_uri,
)
from pipelines.runtime.tracking.model_registry import REGISTERED, run_behind
from pipelines.runtime.tracking.statuses import PARENT_TAG

if TYPE_CHECKING:
    from mlflow import MlflowClient

log = logging.getLogger(__name__)

EXPERIMENT = "couplformer"
OWN_MEASURES = ("median_ms", "p95_ms", "images_per_second", "peak_memory_mib", "kept_mib_per_image")


@dataclass(frozen=True)
class Target:
    uri: str
    storage: Location
    run_id: str | None


def _target_in(storage: str | None, uri: str | None, run_id: str | None) -> Target:
    location = storage_location(storage)
    return Target(tracking_uri(uri, location), location, run_id)


def training_run(model: str, storage: str | None, uri: str | None = None) -> Target | None:
    """Find the run that trained a MODEL, and its store."""
    if model.startswith(REGISTERED):
        model = run_behind(model, tracking_uri(uri, storage_location(storage)))
    if model.startswith("runs:/"):
        return _target_in(storage, uri, run_id_in(model))
    run = RunFolder(Location.of(input_text(model)))
    if run.location.name in ("model", "last") and not run.exists():
        run = RunFolder(run.location.parent)
    if not run.exists():
        return None
    return Target(stored_in(run.location, "run", uri), run.location.parent, run.record().get("mlflow_run_id"))


def attach(
    model: str, storage: str | None, uri: str | None, files: Path, folder: str, metrics: dict[str, float]
) -> None:
    """Add files and metrics to a model's training run, if it has one. A store that fails costs only a warning."""
    try:
        if (target := training_run(model, storage, uri)) is None or target.run_id is None:
            return
        client = open_client(target.uri)
        log_files(client, target.run_id, Location.of(files), os.listdir(files), folder)
        log_metrics(client, target.run_id, metrics)
    except Exception as error:
        log.warning("The result was not logged to the MLflow run of %s: %s", model, brief(error))


def find_target(models: list[str], storage: str | None, uri: str | None) -> Target:
    """Find the store to record in, and the first training run among `models`."""
    target = next(filter(None, (training_run(model, storage, uri) for model in models)), None)
    target = target or _target_in(storage, uri, None)
    check_reachable(target.uri)
    return target


def record(target: Target, result: dict[str, Any], report: Path) -> str | None:
    """Record a benchmark as an MLflow run, and return its id. A store that fails now costs only a warning."""
    try:
        return _record(target, result, report)
    except Exception as error:
        log.warning("MLflow did not get the benchmark: %s", brief(error))
        return None


def _record(target: Target, result: dict[str, Any], report: Path) -> str:
    client = open_client(target.uri)
    from mlflow.exceptions import MlflowException

    tags = {f"hardware.{key}": str(value) for key, value in result["hardware"].items()}
    tags["baseline"] = result["baseline"]
    experiment = None
    if target.run_id:
        try:
            experiment = client.get_run(target.run_id).info.experiment_id
            tags[PARENT_TAG] = target.run_id
        except MlflowException:
            log.warning("The training run is not in this MLflow store, so the benchmark is recorded on its own")
    experiment = experiment or experiment_id(client, EXPERIMENT, target.storage)
    run_id = create_run(client, experiment, "benchmark", tags)
    status = "FAILED"
    try:
        log_metrics(client, run_id, benchmark_metrics(result))
        client.log_artifacts(run_id, str(report))
        show_on_training_runs(client, run_id, result, Location.of(report), target.storage)
        status = "FINISHED"
    finally:
        client.set_terminated(run_id, status)
    return run_id


def show_on_training_runs(
    client: "MlflowClient", run_id: str, result: dict[str, Any], report: Location, storage: Location
) -> None:
    """Copy each model's speed to its training run, beside its accuracy. `run_id` is the benchmark's own run."""
    from mlflow.exceptions import MlflowException

    for model in dict.fromkeys(row["model"] for row in result["rows"]):
        if (trained := training_run(model, storage.uri, client.tracking_uri)) is None or trained.run_id is None:
            continue
        own = [row for row in result["rows"] if row["model"] == model]
        # A speed-up means nothing away from its baseline.
        metrics = {f"speed/{name}": value for row in own for name, value in _measures(row, OWN_MEASURES).items()}
        try:
            client.set_tag(trained.run_id, "benchmark.latest", run_id)
        except MlflowException as error:
            if error.error_code not in ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE"):
                raise
            continue  # it is in another store, or was deleted
        log_metrics(client, trained.run_id, metrics)
        log_files(client, trained.run_id, report, report.children(), f"benchmark-{run_id[:8]}")


def benchmark_metrics(result: dict[str, Any]) -> dict[str, float]:
    labels = _labels([row["model"] for row in result["rows"]])
    return {
        f"{labels[row['model']]}/{name}": value
        for row in result["rows"]
        for name, value in _measures(row, (*OWN_MEASURES, "speedup")).items()
    }


def _measures(row: dict[str, Any], keys: tuple[str, ...]) -> dict[str, float]:
    return {
        "{mode}-{precision}/{batch}x{height}x{width}/{}".format(key, **row): row[key] for key in keys if row.get(key)
    }


def _labels(models: list[str]) -> dict[str, str]:
    """Name each model for a metric: by its folder and not its path, in the few characters that MLflow allows."""
    labels: dict[str, str] = {}
    for number, model in enumerate(dict.fromkeys(models), 1):
        name = re.sub(r"/(model|last)$", "", model.rstrip("/"))
        name = name.removeprefix(REGISTERED) if name.startswith(REGISTERED) else name.rpartition("/")[2]
        label = re.sub(r"[^\w-]+", "_", name, flags=re.ASCII).strip("_")[-120:] or "model"
        labels[model] = f"{label}-{number}" if label in labels.values() else label
    return labels
