"""Which store a run is tracked in, and what that store and the run's folder are told."""

import json

import pytest
from clusters import TrackingServer
from making import SMALL, files_in
from mlflow import MlflowClient
from servers import web_server

from pipelines.runtime.errors import without_password
from pipelines.runtime.storage.checkpoints import Checkpoints
from pipelines.runtime.training import driver
from pipelines.runtime.training.worker import train_worker


@pytest.fixture
def train(cli, shards, monkeypatch):
    """`couplformer train`, with its worker in this process."""
    run_training = driver.run_training

    def here(recipe, **_):
        return run_training(recipe, lambda plan, step: train_worker(plan, step, "cpu", 1))

    monkeypatch.setattr(driver, "run_training", here)
    return lambda *words: cli("train", f"data.path={shards}", *SMALL, *words)


@pytest.fixture
def interrupted(train, monkeypatch):
    def save_and_fail(self, *arguments, save=Checkpoints.save):
        save(self, *arguments)
        raise PermissionError("stopped")

    def run(*words):
        with monkeypatch.context() as patch:
            patch.setattr(Checkpoints, "save", save_and_fail)
            assert "stopped" in train(*words)[2]

    return run


@pytest.mark.parametrize(
    ("address", "shown"),
    [
        ("https://TOKEN@host/x", "https://***@host/x"),
        ("http://TOKEN:x-oauth-basic@host", "http://***@host"),
        ("postgresql://me:p@ss@host:5432/db", "postgresql://me:***@host:5432/db"),
        ("postgresql://me:a/b@host/db", "postgresql://me:***@host/db"),
        ("mysql://host/db?user=me&password=secret&charset=utf8", "mysql://host/db?user=me&password=***&charset=utf8"),
        ("mssql+pyodbc:///?odbc_connect=PWD%3Dsecret", "mssql+pyodbc:///?odbc_connect=***"),
        ("postgresql://me@host/db?sslmode=require", None),
        ("http://host:8000/photos/cat@2x.png", None),
        ("http://127.0.0.1:5000/#/experiments/1/runs?workflowType=machine_learning&viewStateShareKey=ours", None),
    ],
)
def test_only_the_secrets_of_an_address_are_hidden(address, shown):
    assert without_password(f"at {address} now") == f"at {shown or address} now"


def test_a_run_continues_in_its_store_when_the_address_is_left_out(train, interrupted, tmp_path, monkeypatch):
    uri = f"sqlite:///{tmp_path}/elsewhere/store.db"
    with monkeypatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", uri)
        interrupted("name=a")
    status, out, _ = train("name=a", "--json")
    [only] = MlflowClient(uri).search_runs(["1"])
    assert status == 0 and (only.info.run_id, only.info.status) == (json.loads(out)["mlflow_run_id"], "FINISHED")
    assert not (tmp_path / "runs/mlflow.db").exists()


def test_a_failed_registration_fails_the_command_and_a_repeat_only_registers(train, monkeypatch):
    def refuse(*_):
        raise PermissionError("not yours")

    with monkeypatch.context() as patch:
        patch.setattr(MlflowClient, "create_registered_model", refuse)
        status, _, error = train("name=a", "mlflow.register=mine")
    assert status == 1 and "was not registered as mine: not yours" in error
    status, out, error = train("name=a", "mlflow.register=mine")
    assert status == 0 and "already finished" in error and "Registered: models:/mine/1" in out


@pytest.mark.parametrize("path", ["/", "/train-{000000..000003}.tar"])
def test_the_password_of_the_data_is_used_and_never_stored(train, shards, tmp_path, monkeypatch, path):
    monkeypatch.setenv("COUPLFORMER_LOGINS", "{}")
    with web_server(shards, login="ada:open-sesame") as server:
        address = server.url.replace("://", "://ada:open-sesame@") + path
        status, out, error = train(f"data.path={address}", "--json")
        assert status == 0, error
    written = files_in(tmp_path) | {"output": (out + error).encode()}
    assert [name for name, content in written.items() if "sesame" in name or b"sesame" in content] == []


def test_a_sweep_or_a_workflow_shows_no_password_of_its_data(cli, shards, tmp_path, monkeypatch):
    monkeypatch.setenv("COUPLFORMER_LOGINS", "{}")
    with web_server(shards, login="ada:open-sesame") as server:
        address = server.url.replace("://", "://ada:open-sesame@")
        (tmp_path / "s.yaml").write_text(json.dumps({"recipe": "quickstart", "grid": {"data.path": [address]}}))
        for words in (
            ["sweep", "s.yaml"],
            ["sweep", "s.yaml", f"data.path={address}"],
            ["workflow", "quickstart", f"data.path={address}"],
        ):
            status, out, error = cli(*words, "--dry-run", "--json")
            assert status == 0 and "sesame" not in out + error, error


@pytest.mark.slow
def test_a_server_gets_no_images_unasked_and_its_token_is_not_stored(train, interrupted, tmp_path, monkeypatch):
    def pictures(out):
        files = MlflowClient(server.uri).list_artifacts(json.loads(out)["mlflow_run_id"], "review")
        return [file.path for file in files if file.path.endswith(".png")]

    (folder := tmp_path / "server").mkdir()
    server = TrackingServer(folder)
    server.start()
    try:
        address = f"mlflow.uri={server.uri.replace('://', '://open-sesame@')}"
        interrupted("name=a", address)
        status, _, error = train("name=a")
        assert status == 2 and "whose secret is not stored" in error
        _, out, error = train("name=a", address, "--json")
        assert pictures(out) == ["review/confusion.png"] and "sesame" not in error
        assert [name for name, content in files_in(tmp_path).items() if b"sesame" in content] == []

        monkeypatch.setenv("COUPLFORMER_SEND_IMAGES", "1")
        assert "review/augmented.png" in pictures(train("name=b", address, "--json")[1])
    finally:
        server.stop()
