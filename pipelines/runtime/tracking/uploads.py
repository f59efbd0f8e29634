"""Sending large files to MLflow, with more patience than its other requests get."""

import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from data_prep import retries
from pipelines.runtime.cluster.environment import with_variables
from pipelines.runtime.errors import brief
from pipelines.runtime.tracking.client import check_reachable, is_server

if TYPE_CHECKING:
    from mlflow import MlflowClient

log = logging.getLogger(__name__)

TIMEOUT_VARIABLE = "MLFLOW_HTTP_REQUEST_TIMEOUT"  # MLflow's client takes its timeout only from the environment
TIMEOUT_SECONDS = 600  # a server answers only after it has passed the file on to its own store

Sender = Callable[[str, str | None], None]  # takes a file, and the folder to put it under


def upload_folder(client: "MlflowClient", send: Sender, folder: Path) -> None:
    """Upload a folder's files. One that a server fails to take for a passing reason is tried for some minutes."""
    files = sorted(file for file in folder.rglob("*") if file.is_file())
    places = {file: None if file.parent == folder else file.parent.relative_to(folder).as_posix() for file in files}
    if not is_server(client.tracking_uri):
        for file, under in places.items():
            send(str(file), under)
        return
    check_reachable(client.tracking_uri)  # the caller has already waited for a server that is down
    timeout = max(int(os.environ.get(TIMEOUT_VARIABLE) or 0), TIMEOUT_SECONDS)
    with with_variables({TIMEOUT_VARIABLE: str(timeout)}):
        for file, under in places.items():
            _upload_file(send, file, under)


def _upload_file(send: Sender, file: Path, under: str | None) -> None:
    def may_pass(error: Exception, attempts: int) -> bool:
        if (is_passing := _is_passing(error)) and attempts == 1:
            log.warning("MLflow did not take %s (%s); trying again", file.name, brief(error))
        return is_passing

    retries.backing_off(lambda: send(str(file), under), may_pass, retries.PATIENCE_SECONDS)


def _is_passing(error: Exception) -> bool:
    """Tell a lost connection or a busy server from a refusal, such as that of a file that is too large."""
    import requests
    from mlflow.exceptions import MlflowException

    if isinstance(error, MlflowException):  # a lost connection has the status 500
        return retries.is_busy(error.get_http_status_code())
    if isinstance(error, requests.HTTPError) and error.response is not None:
        return retries.is_busy(error.response.status_code)
    return isinstance(error, requests.RequestException | ConnectionError | TimeoutError)
