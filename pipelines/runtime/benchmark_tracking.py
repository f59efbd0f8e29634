"""A benchmark as an MLflow run; under the training run, if it measured one."""

import logging
import re
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from data_prep.files import Location
from pipelines.runtime import tracking_store
from pipelines.runtime.places import input_text, storage_location
from pipelines.runtime.run_folder import RunFolder

log = logging.getLogger(__name__)

EXPERIMENT = "couplformer"
MEASURES = ("median_ms", "p95_ms", "images_per_second", "speedup", "peak_memory_mib", "kept_mib_per_image")


@dataclass(frozen=True)
class Target:
    uri: str
    storage: Location
    parent: str | None


def find_target(models: list[str], storage: str | None, uri: str | None) -> Target:
    """The store to record in, and the first training run among `models`."""
    place, parent = storage_location(storage), None
    for text in models:
        if text.startswith("runs:/"):
            parent = tracking_store.run_id_in(text)
            break
        location = Location.of(input_text(text))
        run = RunFolder(location.parent if location.name == "model" else location)
        if run.exists():
            place, parent = run.location.parent, run.record().get("mlflow_run_id")
            uri = uri or run.recipe().mlflow.uri
            break
    uri = tracking_store.tracking_uri(uri, place)
    tracking_store.check_reachable(uri)
    return Target(uri, place, parent)


def record(target: Target, result: dict[str, Any], report: Path) -> str | None:
    """Returns the MLflow run's id. A store that fails now does not cost the user the measurements."""
    try:
        return _record(target, result, report)
    except Exception as error:
        log.warning("MLflow did not get the benchmark: %s", str(error)[:200])
        return None


def _record(target: Target, result: dict[str, Any], report: Path) -> str:
    client = tracking_store.open_client(target.uri)
    from mlflow.entities import Metric
    from mlflow.exceptions import MlflowException

    tags = {f"hardware.{key}": str(value) for key, value in result["hardware"].items()} | {
        "baseline": result["baseline"]
    }
    experiment = None
    if target.parent:
        try:
            experiment = client.get_run(target.parent).info.experiment_id
            tags["mlflow.parentRunId"] = target.parent
        except MlflowException:
            log.warning("The training run is not in this MLflow store, so the benchmark is recorded on its own")
    experiment = experiment or tracking_store.experiment_id(client, EXPERIMENT, target.storage)
    run_id = client.create_run(experiment, tags=tags, run_name="benchmark").info.run_id
    status, now = "FAILED", int(1000 * time.time())
    try:
        rows = result["rows"]
        client.log_batch(
            run_id, [Metric(_name(row, key), row[key], now, 0) for row in rows for key in MEASURES if row.get(key)]
        )
        client.log_artifacts(run_id, str(report))
        if "mlflow.parentRunId" in tags:
            client.set_tag(tags["mlflow.parentRunId"], "benchmark.latest", run_id)
        status = "FINISHED"
    finally:
        client.set_terminated(run_id, status)
    return run_id


def _name(row: dict[str, Any], measure: str) -> str:
    """MLflow allows few characters in a metric's name, and reads it as a path."""
    model = re.sub(r"[^\w-]+", "_", row["model"], flags=re.ASCII).strip("_")[-120:] or "model"
    return "{}/{mode}-{precision}/{batch}x{height}x{width}/{}".format(model, measure, **row)
