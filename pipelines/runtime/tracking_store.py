"""Opening an MLflow store: SQLite under `storage`, or any tracking server."""

import fcntl
import os
import re
from typing import TYPE_CHECKING
from urllib.parse import quote, unquote

from data_prep.files import Location
from pipelines.runtime.errors import UsageError

if TYPE_CHECKING:
    from mlflow import MlflowClient

DATABASE = "mlflow.db"
ARTIFACTS = "mlartifacts"
PROBE_SECONDS = 5


def tracking_uri(asked: str | None, storage: Location) -> str:
    uri = asked or os.environ.get("MLFLOW_TRACKING_URI")
    if uri and uri.startswith("sqlite:///") and not uri.startswith("sqlite:////"):
        return _sqlite(Location.of(uri.removeprefix("sqlite:///")))
    if uri and "://" not in uri and not uri.startswith("databricks"):
        raise UsageError(f"mlflow.uri={uri} is not a tracking address such as http://host:5000 or sqlite:///file.db")
    if not uri and not storage.is_local:
        raise UsageError(
            f"storage is remote ({storage}), where SQLite cannot live; set mlflow.uri to a tracking server"
        )
    return uri or _sqlite(storage / DATABASE)


def without_password(uri: str) -> str:
    return re.sub(r"(?<=://)([^/:@]*):[^/]*@", r"\1:***@", uri)


def check_reachable(uri: str) -> None:
    """MLflow itself would retry a wrong address for minutes."""
    if not uri.startswith(("http://", "https://")):
        return
    import requests

    try:
        requests.get(f"{uri.rstrip('/')}/health", timeout=PROBE_SECONDS)
    except requests.exceptions.SSLError:
        return  # something answers; whether to trust it is decided by MLflow's own settings
    except requests.RequestException as error:
        raise UsageError(f"no MLflow server answers at {without_password(uri)} ({type(error).__name__})") from None


def open_client(uri: str) -> "MlflowClient":
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")  # the sender tries again by itself
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "20")
    os.environ.setdefault("MLFLOW_SQLALCHEMYSTORE_MAX_RETRIES", "1")
    check_reachable(uri)
    from mlflow import MlflowClient

    try:
        if (database := database_file(uri)) is None:
            return MlflowClient(uri)
        database.path.parent.mkdir(parents=True, exist_ok=True)
        with open(database.path.with_name(f".{database.name}.lock"), "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # processes that create the schema at the same time crash
            return MlflowClient(uri)
    except Exception as error:
        raise UsageError(f"cannot open the MLflow store {without_password(uri)}: {str(error)[:300]}") from error


def experiment_id(client: "MlflowClient", name: str) -> str:
    from mlflow.exceptions import MlflowException

    database = database_file(client.tracking_uri)
    # Without a place of their own, a database's artifacts would go under the current folder.
    artifacts = database.path.with_name(ARTIFACTS).as_uri() if database else None
    try:
        experiment = client.get_experiment_by_name(name)
        if experiment is None:
            return client.create_experiment(name, artifacts)
    except MlflowException as error:
        if error.error_code == "RESOURCE_ALREADY_EXISTS":
            return experiment_id(client, name)
        raise UsageError(f"MLflow at {without_password(client.tracking_uri)} refused: {str(error)[:300]}") from error
    if experiment.lifecycle_stage != "active":
        raise UsageError(f"the MLflow experiment {name!r} was deleted; restore it or set mlflow.experiment")
    return experiment.experiment_id


def database_file(uri: str) -> Location | None:
    return Location.of(unquote(uri.removeprefix("sqlite:///"))) if uri.startswith("sqlite:///") else None


def _sqlite(file: Location) -> str:
    return "sqlite:///" + re.sub(r"[%?#]", lambda found: quote(found[0]), file.uri)
