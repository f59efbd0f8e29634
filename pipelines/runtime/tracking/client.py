"""Opening an MLflow store: SQLite under `storage`, or any tracking server."""

import contextlib
import fcntl
import functools
import getpass
import logging
import os
import re
import socket
import sqlite3
import tempfile
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, unquote, urlsplit

from data_prep.files import Location
from data_prep.retries import backing_off
from pipelines.runtime.errors import HIDDEN, UsageError, brief, without_password
from pipelines.runtime.locations import ARTIFACTS, output_location
from pipelines.runtime.storage.records import read_record, record_name
from pipelines.runtime.storage.run_folder import RunFolder
from pipelines.runtime.tracking.databricks import experiment_name

if TYPE_CHECKING:
    from mlflow import MlflowClient

log = logging.getLogger(__name__)

DATABASE = "mlflow.db"
PROBE_SECONDS = 5
SEND_IMAGES = "COUPLFORMER_SEND_IMAGES"
CHARTS = (
    "confusion.png",
    "cost.png",
    "curves.png",
    "depth.png",
    "precision-recall.png",
    "resolution.png",
    "results.png",
    "test.png",
    "thresholds.png",
)
DATABASE_PORTS = {"postgresql": 5432, "mysql": 3306, "mssql": 1433}
PATH_COLUMNS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)


def tracking_uri(asked: str | None, storage: Location) -> str:
    """Choose the store: the one asked for, else $MLFLOW_TRACKING_URI, else a database in the storage."""
    uri = asked or os.environ.get("MLFLOW_TRACKING_URI")
    if uri and uri.startswith("sqlite:///") and not uri.startswith("sqlite:////"):
        return _sqlite(output_location(uri.removeprefix("sqlite:///")))
    if uri and "://" not in uri and not uri.startswith("databricks"):
        raise UsageError(f"mlflow.uri={uri} is not a tracking address such as http://host:5000 or sqlite:///file.db")
    if not uri and not storage.is_local:
        raise UsageError(
            f"storage is remote ({storage}), where SQLite cannot live; set mlflow.uri to a tracking server"
        )
    return uri or _sqlite(storage / DATABASE)


def store_of(folder: Location, kind: str, asked: str | None) -> str:
    """Choose the store for a run, a sweep or a workflow to go on in. Remote storage always has to name one."""
    return stored_in(folder, kind, asked) if folder.is_local else tracking_uri(asked, folder.parent)


def stored_in(folder: Location, kind: str, asked: str | None) -> str:
    """Return the store that is asked for, or else the one that the folder was last tracked in."""
    storage = folder.parent
    if not (asked or os.environ.get("MLFLOW_TRACKING_URI")) and (record := read_record(folder, kind)):
        asked = record.get("mlflow_uri")
        if "mlflow_uri" not in record and kind == "run":
            asked = RunFolder(folder).recipe().mlflow.uri
        if asked and (database := database_file(asked)) and not database.is_file():  # it has moved with the storage
            asked = None
            while any((storage / record_name(parent)).is_file() for parent in ("sweep", "workflow")):
                storage = storage.parent
    return tracking_uri(asked, storage)


def noted_store(uri: str, folder: Location) -> str | None:
    """Return what a folder's record says of its store. The storage's own needs no note, and may move with it."""
    return None if uri == _sqlite(folder.parent / DATABASE) else without_password(uri)


def is_server(uri: str) -> bool:
    return uri.startswith(("http://", "https://", "databricks"))


def run_id_in(model: str) -> str:
    """Extract the ID from `runs:/ID` or `runs:/ID/model`."""
    return model.removeprefix("runs:/").strip("/").split("/")[0]


def check_reachable(uri: str) -> None:
    """Refuse a wrong address at once. MLflow itself would retry it for minutes."""
    if HIDDEN in uri:
        raise UsageError(
            f"this is tracked at {uri}, whose secret is not stored. Give the whole address in MLFLOW_TRACKING_URI."
        )
    scheme = uri.partition("://")[0].partition("+")[0]
    if scheme in ("http", "https"):
        _probe_server(uri)
    elif scheme in DATABASE_PORTS:
        try:
            address = urlsplit(uri)
            if address.hostname:
                port = address.port or DATABASE_PORTS[scheme]
                socket.create_connection((address.hostname, port), PROBE_SECONDS).close()
        except (OSError, ValueError) as error:
            raise UsageError(f"no database answers at {without_password(uri)} ({error})") from None
    elif scheme != "sqlite":
        _client(uri)  # a plug-in's scheme, or a misspelt one


def _probe_server(uri: str) -> None:
    import requests

    try:
        answer = requests.get(
            f"{uri.rstrip('/')}/api/2.0/mlflow/experiments/get?experiment_id=0", timeout=PROBE_SECONDS
        )
    except requests.exceptions.SSLError:
        return  # something answers; whether to trust it is decided by MLflow's own settings
    except requests.RequestException as error:
        raise UsageError(f"no MLflow server answers at {without_password(uri)} ({type(error).__name__})") from None
    if answer.status_code == 403 and "Host header" in answer.text:
        raise UsageError(f"{without_password(uri)} refuses that host name; start the server with --allowed-hosts")
    if answer.status_code in (404, 502, 503, 504) and "error_code" not in answer.text:
        raise UsageError(f"no MLflow server answers at {without_password(uri)} (HTTP {answer.status_code})")


def wait_until_reachable(uri: str, minutes: float) -> None:
    """Wait for a store that has answered before, and so is probably only down for a while."""

    def may_pass(error: Exception, attempts: int) -> bool:
        if attempts == 1:
            log.warning("%s; waiting for it for up to %g minutes", error, minutes)
        return isinstance(error, UsageError)

    backing_off(lambda: check_reachable(uri), may_pass, 60 * minutes)


def open_client(uri: str) -> "MlflowClient":
    check_reachable(uri)
    return _client(uri)


def open_existing(uri: str) -> "MlflowClient":
    """Open a store to read a model from, without creating a database."""
    if (database := database_file(uri)) and not database.is_file():
        raise UsageError(
            f"there is no MLflow store at {uri}; pass --storage or --mlflow-uri, or in a recipe mlflow.uri"
        )
    return open_client(uri)


def _client(uri: str) -> "MlflowClient":
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")  # the sender tries again by itself
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "20")
    os.environ.setdefault("MLFLOW_SQLALCHEMYSTORE_MAX_RETRIES", "1")
    from mlflow import MlflowClient

    try:
        if (database := database_file(uri)) is None:
            return MlflowClient(uri)
        database.path.parent.mkdir(parents=True, exist_ok=True)
        with open(database.path.with_name(f".{database.name}.lock"), "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # processes that create the schema at the same time crash
            if not database.size():
                _create_database(database)
            client = MlflowClient(uri)
            follow_a_move(database.path)
            return client
    except Exception as error:
        raise UsageError(f"cannot open the MLflow store {without_password(uri)}: {brief(error)}") from error


def _create_database(database: Location) -> None:
    """Make the schema under another name first. MLflow can never open one that a full disk or a kill cut short."""
    from mlflow import MlflowClient

    prefix = f".{database.name}.new-"
    for left in database.parent.children():
        if left.startswith(prefix):
            (database.parent / left).remove()
    with tempfile.TemporaryDirectory(prefix=prefix, dir=database.path.parent) as scratch:
        new = Location(scratch) / DATABASE
        MlflowClient(_sqlite(new))
        new.path.replace(database.path)


def experiment_id(client: "MlflowClient", name: str, storage: Location) -> str:
    """Find the experiment, or create it."""
    from mlflow.exceptions import MlflowException

    name = experiment_name(name, client.tracking_uri)
    artifacts = _artifact_root(client.tracking_uri, storage)
    if name == "Default" and artifacts:
        raise UsageError("MLflow's Default experiment keeps its files under the current folder; set mlflow.experiment")
    try:
        experiment = client.get_experiment_by_name(name)
        if experiment is None:
            return client.create_experiment(name, artifacts, {"mlflow.experimentKind": "custom_model_development"})
    except MlflowException as error:
        if error.error_code == "RESOURCE_ALREADY_EXISTS":
            return experiment_id(client, name, storage)
        raise UsageError(f"MLflow at {without_password(client.tracking_uri)} refused: {brief(error)}") from error
    if experiment.lifecycle_stage != "active":
        raise UsageError(f"the MLflow experiment {name!r} was deleted; restore it or set mlflow.experiment")
    return experiment.experiment_id


def _artifact_root(uri: str, storage: Location) -> str | None:
    """Choose where a database's files go, or MLflow would use the current folder. A server chooses for itself."""
    if is_server(uri):
        return None
    database = database_file(uri)
    root = (database.parent if database else storage) / ARTIFACTS
    return root.path.as_uri() if root.is_local else root.uri


def find_run(client: "MlflowClient", run_id: str | None) -> Any:
    """Return the run, unless this store lacks it or it was deleted."""
    from mlflow.exceptions import MlflowException

    try:
        if run_id and (run := client.get_run(run_id)).info.lifecycle_stage == "active":
            return run
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
    return None


def reattach(client: "MlflowClient", run_id: str | None, experiment: str, name: str) -> str:
    """Return `run_id` if this store still has that run, and otherwise the id of a new one."""
    if run_id and find_run(client, run_id):
        return run_id
    if run_id:
        store = without_password(client.tracking_uri)
        log.warning("%s does not have the MLflow run that %s had before, so it gets a new one", store, name)
    return create_run(client, experiment, name, {})


def create_run(client: "MlflowClient", experiment: str, name: str, tags: dict[str, str]) -> str:
    with contextlib.suppress(KeyError, OSError):  # a container's user may have no name
        tags = {"mlflow.user": os.environ.get("MLFLOW_TRACKING_USERNAME") or getpass.getuser()} | tags
    return client.create_run(experiment, tags=tags, run_name=name).info.run_id


def log_metrics(client: "MlflowClient", run_id: str, metrics: dict[str, float], step: int = 0) -> None:
    from mlflow.entities import Metric

    now = int(1000 * time.time())
    client.log_batch(run_id, [Metric(key, value, now, step) for key, value in metrics.items()])


def log_files(
    client: "MlflowClient", run_id: str, folder: Location, names: list[str], under: str | None = None
) -> None:
    """Upload those of `names` that are files in `folder`, which may be remote. A server gets no picture of the data."""
    names = [name for name in names if name[0] != "." and (folder / name).is_file()]
    if any(map(shows_images, names)) and not takes_images(client.tracking_uri):
        names = [name for name in names if not shows_images(name)]
    with tempfile.TemporaryDirectory() as scratch:
        for name in names:
            Path(scratch, name).write_bytes((folder / name).read())
        client.log_artifacts(run_id, scratch, under)


def shows_images(name: str) -> bool:
    """Tell whether a file may show the user's images. Any picture does, unless it is known to be a chart."""
    return name.endswith((".png", ".jpg")) and name not in CHARTS


def takes_images(uri: str) -> bool:
    """Tell whether a store may be sent the user's images. A database keeps its files in the user's own storage."""
    if not is_server(uri) or os.environ.get(SEND_IMAGES) == "1":
        return True
    _say_that_images_stay()
    return False


@functools.cache
def _say_that_images_stay() -> None:
    log.info("Pictures of your images are not sent to the tracking server; %s=1 sends them", SEND_IMAGES)


def database_file(uri: str) -> Location | None:
    return Location.of(unquote(uri.removeprefix("sqlite:///"))) if uri.startswith("sqlite:///") else None


def _sqlite(file: Location) -> str:
    return "sqlite:///" + re.sub(r"[%?#]", lambda found: quote(found[0]), file.uri)


def follow_a_move(database: Path) -> None:
    """After a storage is moved or copied, point MLflow's absolute paths at the files that came along.

    This takes SQL: neither MLflow's client nor `mlflow db` can change where an existing run's files are.
    """
    if not (folder := database.with_name(ARTIFACTS)).is_dir():
        return
    with contextlib.closing(sqlite3.connect(database, timeout=30)) as connection, connection:
        query = "SELECT DISTINCT artifact_location AS root FROM experiments WHERE root LIKE ? AND root != ?"
        for (old,) in connection.execute(query, [f"file://%/{ARTIFACTS}", folder.as_uri()]).fetchall():
            runs = connection.execute("SELECT run_uuid FROM runs WHERE instr(artifact_uri, ?) = 1", [f"{old}/"])
            if not any((folder / run_id).is_dir() for (run_id,) in runs.fetchall()):
                continue  # a user's own experiment, whose files are elsewhere
            for table, column in PATH_COLUMNS:
                connection.execute(f"UPDATE {table} SET {column} = replace({column}, ?, ?)", [old, folder.as_uri()])
