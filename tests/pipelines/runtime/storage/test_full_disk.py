"""A full disk is named, and leaves nothing half made."""

import errno
import os

import pytest

from data_prep.files import Location
from pipelines.runtime.errors import UsageError
from pipelines.runtime.tracking import client


def fill_the_disk(*arguments, **named):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def test_a_database_that_was_cut_short_does_no_harm(tmp_path, monkeypatch):
    monkeypatch.setattr(client, "_create_database", client._create_database.__wrapped__)
    uri = client.tracking_uri(None, Location.of(tmp_path))
    with monkeypatch.context() as patch, pytest.raises(UsageError, match="No space left"):
        patch.setattr("alembic.operations.Operations.create_index", fill_the_disk)  # halfway through the schema
        client.open_client(uri)
    assert not (tmp_path / "mlflow.db").exists()
    assert client.experiment_id(client.open_client(uri), "mine", Location.of(tmp_path)) == "1"


def test_a_full_disk_names_the_path(cli, photos, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", fill_the_disk)
    status, _, error = cli("prepare", photos, "--out", "out")
    assert status == 2 and f"No space left on device: '{tmp_path}/out/" in error
