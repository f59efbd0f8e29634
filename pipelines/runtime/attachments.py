"""Finding the MLflow run behind a MODEL argument, and adding later results to it."""

import logging
from dataclasses import dataclass
from pathlib import Path

from data_prep.files import Location
from pipelines.runtime import tracking_store
from pipelines.runtime.errors import brief
from pipelines.runtime.places import input_text, storage_location
from pipelines.runtime.run_folder import RunFolder

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Target:
    uri: str
    storage: Location
    run_id: str | None


def training_run(model: str, storage: str | None, uri: str | None = None) -> Target | None:
    if model.startswith("runs:/"):
        place = storage_location(storage)
        return Target(tracking_store.tracking_uri(uri, place), place, tracking_store.run_id_in(model))
    location = Location.of(input_text(model))
    run = RunFolder(
        location.parent if location.name in ("model", "last") and not RunFolder(location).exists() else location
    )
    if not run.exists():
        return None
    uri = tracking_store.tracking_uri(uri or run.recipe().mlflow.uri, run.location.parent)
    return Target(uri, run.location.parent, run.record().get("mlflow_run_id"))


def attach(
    model: str, storage: str | None, uri: str | None, files: Path, folder: str, metrics: dict[str, float]
) -> None:
    """Does nothing for a model without a run. A store that fails does not cost the user the result."""
    try:
        if (target := training_run(model, storage, uri)) is None or target.run_id is None:
            return
        client = tracking_store.open_client(target.uri)
        client.log_artifacts(target.run_id, str(files), folder)
        tracking_store.log_metrics(client, target.run_id, metrics)
    except Exception as error:
        log.warning("The result was not logged to the MLflow run of %s: %s", model, brief(error))
