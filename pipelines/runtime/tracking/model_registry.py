"""MLflow's model registry: putting a run's model there, and finding the run behind `models:/NAME@alias`."""

import logging
import re
from typing import TYPE_CHECKING

from pipelines.runtime.errors import RunFailedError, UsageError, brief, without_password
from pipelines.runtime.storage.run_folder import RunFolder
from pipelines.runtime.tracking.client import open_client, open_existing
from pipelines.runtime.tracking.logged_model import files_of, model_id_of

if TYPE_CHECKING:
    from mlflow import MlflowClient

log = logging.getLogger(__name__)

REGISTERED = "models:/"
ADDRESS = re.compile(r"models:/(?P<name>[^/@]+)(?:@(?P<alias>[\w-]+)|/(?P<version>\d+)|/latest)")


def run_behind(model: str, uri: str) -> str:
    """Turn the address of a registered model into `runs:/ID`, which means the same model after an alias has moved."""
    if not (address := ADDRESS.fullmatch(model)):
        raise UsageError(f"{model} is not models:/NAME@ALIAS, models:/NAME/VERSION or models:/NAME/latest")
    client = open_existing(uri)
    from mlflow.exceptions import MlflowException

    name = address["name"]
    try:
        if address["version"]:
            version = client.get_model_version(name, address["version"])
        else:
            version = client.get_model_version_by_alias(name, address["alias"] or "latest")
        files = client.get_model_version_download_uri(name, version.version).rstrip("/")
        is_a_runs_model = version.run_id and (files.endswith("/model") or files == files_of(client, version.run_id))
    except MlflowException as error:
        raise UsageError(f"{model} is not in the registry of {without_password(uri)}: {brief(error)}") from error
    if not is_a_runs_model:
        raise UsageError(f"{model} was not registered from the `model` folder of a training run")
    return f"runs:/{version.run_id}"


def registered_as(run: RunFolder, asked: str) -> str | None:
    """Return the `models:/NAME/VERSION` that the run's model got for this value of `mlflow.register`, if any."""
    return run.record().get("registered", {}).get(asked)


def register_run(run: RunFolder, asked: str, uri: str) -> str:
    """Register a finished run's model as `NAME` or `NAME@alias`.

    It happens once, so that repeating an old command does not take the alias back from a newer model.
    """
    if address := registered_as(run, asked):
        return address
    name, _, alias = asked.partition("@")
    record = run.record()
    try:
        if not run.is_done():
            raise RunFailedError("MLflow does not have its files")
        client = open_client(uri)
        version = _version_of(client, name, record["mlflow_run_id"])
        if alias:
            client.set_registered_model_alias(name, alias, version)
    except Exception as error:
        raise RunFailedError(
            f"the model is saved in {run.model}, but was not registered as {asked}: {brief(error)}\n"
            "Repeat the command to try again; it does not train again."
        ) from None
    address = f"{REGISTERED}{name}/{version}"
    run.update_record(registered=record.get("registered", {}) | {asked: address})
    log.info("Registered the model as %s%s", address, f" and {REGISTERED}{asked}" if alias else "")
    return address


def _version_of(client: "MlflowClient", name: str, run_id: str) -> str:
    """Find the version of `name` that is this run's model, or create it."""
    from mlflow.exceptions import MlflowException

    run = client.get_run(run_id)  # the registry would accept a run that is in another store
    try:
        client.create_registered_model(name)
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise
    for version in client.search_model_versions(f"run_id = '{run_id}'"):
        if version.name == name:
            return str(version.version)
    # MLflow cannot load a logged model from a version whose source is `runs:/ID/model`.
    model_id = model_id_of(run)
    source = files_of(client, run_id) if model_id else f"runs:/{run_id}/model"
    return str(client.create_model_version(name, source, run_id, model_id=model_id).version)
