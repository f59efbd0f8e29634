"""Sending large files to MLflow, with more patience than its other requests get."""

import contextlib
import logging
import os
import random
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from pipelines.runtime.errors import brief
from pipelines.runtime.tracking.client import check_reachable, is_server

if TYPE_CHECKING:
    from mlflow import MlflowClient

log = logging.getLogger(__name__)

TIMEOUT_VARIABLE = "MLFLOW_HTTP_REQUEST_TIMEOUT"
TIMEOUT_SECONDS = 600  # a server answers only after it has passed the file on to its own store
PATIENCE_SECONDS = 300
LONGEST_PAUSE_SECONDS = 30


def upload_folder(client: "MlflowClient", run_id: str, folder: Path) -> None:
    """Upload a folder as the run's artifacts. A file that fails for a passing reason is tried for some minutes."""
    if not is_server(client.tracking_uri):
        return client.log_artifacts(run_id, str(folder))
    check_reachable(client.tracking_uri)  # the caller has already waited for a server that is down
    with _long_timeout():
        for file in sorted(file for file in folder.rglob("*") if file.is_file()):
            under = None if file.parent == folder else file.parent.relative_to(folder).as_posix()
            _upload_file(client, run_id, file, under)


def _upload_file(client: "MlflowClient", run_id: str, file: Path, under: str | None) -> None:
    deadline = None
    pause = 1.0
    while True:
        try:
            return client.log_artifact(run_id, str(file), under)
        except Exception as error:
            if not _may_pass(error) or (deadline and time.monotonic() >= deadline):
                raise
            if deadline is None:
                deadline = time.monotonic() + PATIENCE_SECONDS
                log.warning("MLflow did not take %s (%s); trying again", file.name, brief(error))
        time.sleep(pause * random.uniform(0.5, 1))  # a sweep's trials should not all come back at once
        pause = min(2 * pause, LONGEST_PAUSE_SECONDS)


def _may_pass(error: Exception) -> bool:
    """Tell a lost connection or a busy server from a refusal, such as that of a file that is too large."""
    import requests
    from mlflow.exceptions import MlflowException

    if isinstance(error, MlflowException):  # a lost connection has the status 500
        status = error.get_http_status_code()
    elif isinstance(error, requests.HTTPError) and error.response is not None:
        status = error.response.status_code
    else:
        return isinstance(error, requests.RequestException | ConnectionError | TimeoutError)
    return status in (408, 429) or status >= 500


@contextlib.contextmanager
def _long_timeout() -> Iterator[None]:
    """MLflow's client takes its timeout only from the environment."""
    before = os.environ.get(TIMEOUT_VARIABLE)
    os.environ[TIMEOUT_VARIABLE] = str(max(int(before or 0), TIMEOUT_SECONDS))
    try:
        yield
    finally:
        if before is None:
            del os.environ[TIMEOUT_VARIABLE]
        else:
            os.environ[TIMEOUT_VARIABLE] = before
