"""A run's model as one of MLflow's logged models, and the scores and costs that describe it.

MLflow looks there for `runs:/ID/model`, so the run's own artifacts need no copy.
"""

import functools
import time
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from data_prep.files import Location
from pipelines.runtime.tracking.uploads import upload_folder

if TYPE_CHECKING:
    from mlflow import MlflowClient

NAME = "model"
SPLITS = ("val", "test")
INFERENCE_SPEED = "inference/images_per_second"
COSTS = (INFERENCE_SPEED, "gmac", "parameters")
NOT_SCORES = ("steps", "best_step")


def model_id_of(run: Any) -> str | None:
    """A run of version 0.2.0 or earlier has none, and keeps its model among its artifacts."""
    outputs = run.outputs.model_outputs if run.outputs else []
    return outputs[0].model_id if outputs else None


def files_of(client: "MlflowClient", run_id: str) -> str:
    """Locate a run's model. MLflow would look `runs:/ID/model` up in the process's default store, not the client's."""
    run = client.get_run(run_id)
    model_id = model_id_of(run)
    return client.get_logged_model(model_id).artifact_location if model_id else f"{run.info.artifact_uri}/{NAME}"


def log_model(client: "MlflowClient", run_id: str, folder: Path, step: int) -> None:
    """Upload the model. After a failed attempt, the same logged model is completed."""
    from mlflow.entities import LoggedModelOutput

    run = client.get_run(run_id)
    if not (model_id := model_id_of(run)):
        tags = {key: value for key, value in run.data.tags.items() if key in ("mlflow.user", "condition")}
        model_id = client.create_logged_model(run.info.experiment_id, NAME, run_id, tags, run.data.params).model_id
        client.log_outputs(run_id, [LoggedModelOutput(model_id, step)])
    upload_folder(client, functools.partial(client.log_model_artifact, model_id), folder)
    client.finalize_logged_model(model_id, "READY")


def link_weights(client: "MlflowClient", run_id: str, model: Location) -> None:
    """Where MLflow's copy of the weights is on the run's own disk, make it a hard link. Either may then be deleted."""
    from couplformer.saved import WEIGHTS  # late, since it imports PyTorch

    files = files_of(client, run_id)
    if model.is_local and files.startswith(("/", "file://")) and (copy := Location.of(files) / WEIGHTS).is_file():
        (model / WEIGHTS).copy_to(copy)


def on_split(split: str | None, scores: Mapping[str, Any] | None) -> dict[str, float]:
    """Name scores after their split, so that MLflow's tables never mix those on `val` and on `test` in one column."""
    return {
        f"{split}/{name}": value
        for name, value in (scores or {}).items()
        if split and type(value) in (int, float) and name not in NOT_SCORES and "/" not in name
    }


def log_model_metrics(client: "MlflowClient", run: Any, metrics: Mapping[str, float | None]) -> None:
    """Log metrics of a run and of its model. One that it already has is not repeated, or it would become a curve."""
    from mlflow.entities import Metric

    now = int(1000 * time.time())
    new = {key: value for key, value in metrics.items() if value is not None and run.data.metrics.get(key) != value}
    if new:
        model_id = model_id_of(run)
        client.log_batch(run.info.run_id, [Metric(key, value, now, 0, model_id) for key, value in new.items()])
