"""Open the MLflow UI on a storage's runs.

examples:
  couplformer ui
  couplformer ui --storage /data/runs --port 5001
"""

import contextlib
import logging
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time

from pydantic import PositiveInt

from pipelines.runtime.console.options import TrackingOptions, flag
from pipelines.runtime.console.output import Output
from pipelines.runtime.errors import RunFailedError, UsageError, without_password

log = logging.getLogger("pipelines.ui")


class Options(TrackingOptions):
    host: str = flag("127.0.0.1", "the UI has no login (default: this machine only)")
    port: PositiveInt = flag(5000, "where it listens")


def run(options: Options) -> Output:
    from pipelines.runtime.locations import storage_location
    from pipelines.runtime.storage.records import runs_under
    from pipelines.runtime.tracking.checkpoint_tags import correct_checkpoint_tags
    from pipelines.runtime.tracking.client import database_file, is_server, open_client, tracking_uri
    from pipelines.runtime.tracking.links import FOR_TRAINING, runs_page
    from pipelines.runtime.tracking.statuses import correct_statuses

    storage = storage_location(options.storage)
    uri = tracking_uri(options.mlflow_uri, storage)
    if is_server(uri):
        url = without_password(uri)
        page = f"{url.rstrip('/')}/#/experiments?{FOR_TRAINING}" if "://" in url else url
        return Output({"url": url}, f"Runs are tracked by a server, which has the UI: {page}")
    if (database := database_file(uri)) and not database.is_file():
        raise UsageError(f"there are no runs yet: {database} does not exist. Train one, or pass --storage.")
    try:
        socket.create_server((options.host, options.port)).close()
    except (OSError, OverflowError) as error:
        raise UsageError(f"cannot listen on {options.host}:{options.port} ({error}); pass another --port") from error

    log.info("Starting the MLflow UI")
    client = open_client(uri)
    correct_statuses(client, storage)
    correct_checkpoint_tags(uri, runs_under(storage), storage)
    url = f"http://{options.host}:{options.port}/{runs_page(client)}"
    _serve(uri, options.host, options.port, url)
    return Output({"url": url}, "The MLflow UI has stopped.")


def _serve(uri: str, host: str, port: int, url: str) -> None:
    command = [sys.executable, "-m", "mlflow", "server", "--host", host, "--port", str(port), "--workers", "1"]
    # One worker and no job runner need a sixth of the memory. The URI may hold a password, so it is not an argument.
    variables = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "MLFLOW_BACKEND_STORE_URI": uri}
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("w+") as output:
        server = subprocess.Popen(
            command, cwd=scratch, env=os.environ | variables, stdout=output, stderr=output, start_new_session=True
        )
        try:
            while server.poll() is None and not _answers(host, port):
                time.sleep(0.2)
            if server.poll() is None:
                log.info("The training runs are at %s (Ctrl-C stops the UI)", url)
            server.wait()
            output.seek(0)
            raise RunFailedError(f"the MLflow server stopped:\n{output.read()[-2000:]}")
        except KeyboardInterrupt:
            pass
        finally:
            for number in (signal.SIGTERM, signal.SIGKILL):
                with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                    os.killpg(server.pid, number)
                    server.wait(5)


def _answers(host: str, port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((host, port)) == 0


if __name__ == "__main__":
    from pipelines.cli import run_as_script

    run_as_script(__file__)
