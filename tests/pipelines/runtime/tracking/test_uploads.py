"""MLflow's real client against a server on loopback that is slow, busy or Databricks."""

import functools
import http.server
import json
import threading
import time

import pytest
from mlflow import MlflowClient

from data_prep import retries
from data_prep.files import Location
from pipelines.runtime.tracking import uploads
from pipelines.runtime.tracking.client import experiment_id


@pytest.fixture
def server(monkeypatch):
    """`troubles` lists what the next uploads of the weights meet with."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            if self.path.endswith("/Me"):
                return self.answer(200, {"userName": "ada@lab.test"})
            if "runs/get" in self.path:
                info = {"run_id": "7", "artifact_uri": f"{server.url}/api/2.0/mlflow-artifacts/artifacts/7"}
                return self.answer(200, {"run": {"info": info}})
            self.answer(404, {"error_code": "RESOURCE_DOES_NOT_EXIST"})

        def do_POST(self):
            server.experiments.append(json.loads(self.body())["name"])
            self.answer(200, {"experiment_id": "1"})

        def do_PUT(self):
            content = self.body()
            trouble = server.troubles.pop(0) if server.troubles and self.path.endswith("weights") else None
            if trouble == "slow":
                time.sleep(1.5)
            elif trouble:
                return None if trouble == "hang up" else self.answer(trouble, {})
            server.files.append((self.path.partition("/7/")[2], content))
            self.answer(200, {})

        def body(self):
            return self.rfile.read(int(self.headers["Content-Length"]))

        def answer(self, status, value):
            self.send_response(status)
            self.send_header("Content-Length", str(len(content := json.dumps(value).encode())))
            self.end_headers()
            self.wfile.write(content)

        def log_message(self, *_):
            pass

    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "1")
    monkeypatch.setattr(retries, "FIRST_PAUSE", 0)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.troubles, server.files, server.experiments = [], [], []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_an_upload_outlasts_a_busy_or_slow_server_and_not_a_refusal(server, tmp_path, monkeypatch):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/weights").write_bytes(weights := bytes(range(256)) * 999)
    (tmp_path / "a.json").write_text("{}")
    client = MlflowClient(server.url)
    send = functools.partial(client.log_artifact, "7")
    server.troubles = [503, "hang up", 429, 502, "slow"]
    uploads.upload_folder(client, send, tmp_path)
    assert server.files == [("a.json", b"{}"), ("model/weights", weights)]
    assert uploads.os.environ["MLFLOW_HTTP_REQUEST_TIMEOUT"] == "1"

    server.troubles = [413]
    with pytest.raises(Exception, match="413"):
        uploads.upload_folder(client, send, tmp_path)
    monkeypatch.setattr(retries, "PATIENCE_SECONDS", 0)
    server.troubles = [503, 503]
    with pytest.raises(Exception, match="503"):
        uploads.upload_folder(client, send, tmp_path)


def test_on_databricks_an_experiment_is_a_path(server, tmp_path, monkeypatch):
    variables = {"DATABRICKS_HOST": server.url, "DATABRICKS_TOKEN": "token", "MLFLOW_ENABLE_DB_SDK": "false"}
    for name, value in (variables | {"DATABRICKS_CONFIG_FILE": str(tmp_path / "none")}).items():
        monkeypatch.setenv(name, value)
    for uri, name in [("databricks", "couplformer"), ("databricks", "/Shared/ours"), (server.url, "couplformer")]:
        experiment_id(MlflowClient(uri), name, Location.of(tmp_path))
    assert server.experiments == ["/Users/ada@lab.test/couplformer", "/Shared/ours", "couplformer"]
