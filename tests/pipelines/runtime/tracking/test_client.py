"""A tracking server that does not answer as MLflow does."""

import socket

import pytest
from mlflow import MlflowClient
from servers import web_server

from pipelines.runtime.errors import UsageError, brief, describe
from pipelines.runtime.tracking.client import check_reachable


def test_the_servers_password_is_not_shown_when_it_stops_answering(monkeypatch):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    with pytest.raises(Exception, match="secret") as failure:
        MlflowClient("http://me:secret@127.0.0.1:1").get_run("x")
    assert "http://***@" in brief(failure.value) and "secret" not in describe(failure.value)


def test_an_address_that_is_silent_or_is_not_mlflow_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("pipelines.runtime.tracking.client.PROBE_SECONDS", 0.5)
    with web_server(tmp_path) as other, socket.create_server(("127.0.0.1", 0)) as silent:
        for uri, cause in [(other.url, "HTTP 404"), (f"http://127.0.0.1:{silent.getsockname()[1]}", "ReadTimeout")]:
            with pytest.raises(UsageError, match=cause):
                check_reachable(uri)
