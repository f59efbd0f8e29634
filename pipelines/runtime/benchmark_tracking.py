"""A benchmark as an MLflow run; under the training run, if it measured one."""

import logging
import re
from pathlib import Path
from typing import Any

from pipelines.runtime import tracking_store
from pipelines.runtime.attachments import Target, training_run
from pipelines.runtime.errors import brief
from pipelines.runtime.parent_run import PARENT_TAG
from pipelines.runtime.places import storage_location

log = logging.getLogger(__name__)

EXPERIMENT = "couplformer"
MEASURES = ("median_ms", "p95_ms", "images_per_second", "speedup", "peak_memory_mib", "kept_mib_per_image")


def find_target(models: list[str], storage: str | None, uri: str | None) -> Target:
    """The store to record in, and the first training run among `models`."""
    place = storage_location(storage)
    target = next(filter(None, (training_run(model, storage, uri) for model in models)), None)
    target = target or Target(tracking_store.tracking_uri(uri, place), place, None)
    tracking_store.check_reachable(target.uri)
    return target


def record(target: Target, result: dict[str, Any], report: Path) -> str | None:
    """Returns the MLflow run's id. A store that fails now does not cost the user the measurements."""
    try:
        return _record(target, result, report)
    except Exception as error:
        log.warning("MLflow did not get the benchmark: %s", brief(error))
        return None


def _record(target: Target, result: dict[str, Any], report: Path) -> str:
    client = tracking_store.open_client(target.uri)
    from mlflow.exceptions import MlflowException

    tags = {f"hardware.{key}": str(value) for key, value in result["hardware"].items()} | {
        "baseline": result["baseline"]
    }
    experiment = None
    if target.run_id:
        try:
            experiment = client.get_run(target.run_id).info.experiment_id
            tags[PARENT_TAG] = target.run_id
        except MlflowException:
            log.warning("The training run is not in this MLflow store, so the benchmark is recorded on its own")
    experiment = experiment or tracking_store.experiment_id(client, EXPERIMENT, target.storage)
    run_id = client.create_run(experiment, tags=tags, run_name="benchmark").info.run_id
    status = "FAILED"
    try:
        tracking_store.log_metrics(client, run_id, benchmark_metrics(result))
        client.log_artifacts(run_id, str(report))
        if PARENT_TAG in tags:
            client.set_tag(tags[PARENT_TAG], "benchmark.latest", run_id)
        status = "FINISHED"
    finally:
        client.set_terminated(run_id, status)
    return run_id


def benchmark_metrics(result: dict[str, Any]) -> dict[str, float]:
    return {_name(row, key): row[key] for row in result["rows"] for key in MEASURES if row.get(key)}


def _name(row: dict[str, Any], measure: str) -> str:
    """MLflow allows few characters in a metric's name, and reads it as a path."""
    model = re.sub(r"[^\w-]+", "_", row["model"], flags=re.ASCII).strip("_")[-120:] or "model"
    return "{}/{mode}-{precision}/{batch}x{height}x{width}/{}".format(model, measure, **row)
