"""Recipes past a limit, and storage that breaks, end with status 2 and their cause."""

import errno
import json
import os

import pytest
import torch
from making import small_recipe, train_here, weights

from data_prep.errors import DataError
from data_prep.files import Location
from pipelines.runtime.config.yaml_files import parse_yaml
from pipelines.runtime.errors import UsageError
from pipelines.runtime.storage.run_folder import Checkpoints
from pipelines.runtime.tracking import client

DOUBLING = "a0: &a0 [1, 1]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}, *a{n - 1}]\n" for n in range(1, 30))
MERGING = "a0: &a0 {x: 1}\n" + "".join(f"a{n}: &a{n} {{<<: [*a{n - 1}, *a{n - 1}]}}\n" for n in range(1, 40))
CHAIN = "a0: &a0 []\n" + "".join(f"a{n}: &a{n} [*a{n - 1}]\n" for n in range(1, 2000))
FILES = {
    "doubling": (DOUBLING.encode(), "100,000 values"),
    "merging": (MERGING.encode(), "100,000 values"),
    "chain": (CHAIN.encode(), "32 levels"),
    "itself": (b"model: &m {x: *m}", "alias stands inside what it names"),
    "nested": (b"a: " + b"[" * 2000 + b"]" * 2000, "32 levels"),
    "long": (b"#" * 300_000, "256 KiB"),
    "windows": ("extends: quickstart  # na\u00efve".encode("cp1252"), "save it as UTF-8"),
}


@pytest.mark.parametrize("command", ["train", "sweep", "workflow"])
@pytest.mark.parametrize("name", FILES)
def test_a_file_past_a_limit_is_refused(cli, tmp_path, command, name):
    content, cause = FILES[name]
    (tmp_path / "file.yaml").write_bytes(content)
    status, _, error = cli(command, "file.yaml")
    assert status == 2 and cause in error


def test_ordinary_aliases_still_work():
    assert parse_yaml("a: &a {x: [1]}\nb: {<<: *a, y: 2}", "") == {"a": {"x": [1]}, "b": {"x": [1], "y": 2}}


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("train model.dim=1000000", "limit of 65,536"),
        ("train model.dim=65536", "the limit is 4,000,000,000"),
        ("train model.depths=1000000", "512 blocks"),
        ("train model.name=vit_tiny_patch16_224 model.depth=1000000", "512 blocks"),
        ("train data.image_size=1000000", "8192"),
        ("train data.loader_workers=1000000", "256"),
        ("train " + "a." * 2000 + "b=1", "32 levels"),
        ("train name=my\u00a0run", "U+00A0 (no-break space)"),
        ("train train.lr\u00a0=1", "U+00A0 (no-break space)"),
        ("sweep heads-small name=my\u00a0run", "U+00A0 (no-break space)"),
        ("workflow quickstart name=my\u00a0run", "U+00A0 (no-break space)"),
        ("sweep heads-small samples=1e20", "10,000 trials"),
    ],
    ids=lambda text: text[:40],
)
def test_a_value_past_a_limit_is_refused(cli, words, cause):
    status, _, error = cli(*words.split(" "))
    assert status == 2 and cause in error


def test_a_dry_run_shows_what_the_run_then_does_and_writes_nothing(cli, photos, shards, tmp_path):
    for data in (shards, photos):
        words = ["train", f"data.path={data}", "model.depths=1", "train.batch_size=8", "train.epochs=3", "--dry-run"]
        plan = json.loads(cli(*words, "--json")[1])
        assert (plan["classes"], plan["splits"]) == (["blue", "green", "red"], {"train": 48, "test": 15})
        assert plan["steps"] == 18 and f"{plan['parameters']:,} parameters" in cli(*words)[1]
    assert list(tmp_path.iterdir()) == []


def test_a_shard_that_is_deleted_during_a_run_is_prepared_again(photos, tmp_path, monkeypatch):
    train_here(small_recipe(photos, tmp_path, "name=straight"))
    [shard] = tmp_path.glob(".data/*/train-*.tar")
    save = Checkpoints.save
    with monkeypatch.context() as patch, pytest.raises(DataError, match="train-000000.tar is missing"):
        patch.setattr(Checkpoints, "save", lambda *given: save(*given) or shard.unlink())
        train_here(small_recipe(photos, tmp_path))
    train_here(small_recipe(photos, tmp_path))
    torch.testing.assert_close(weights(tmp_path / "run"), weights(tmp_path / "straight"), rtol=0, atol=0)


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
