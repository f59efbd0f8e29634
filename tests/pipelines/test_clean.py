"""`couplformer clean`."""

import json
import os
import shutil
import sys

import pytest
import torch
from making import files_in, small_recipe, train_here, weights
from mlflow import MlflowClient
from run_variants import variant
from servers import free_port

import couplformer
from data_prep.files import Location
from pipelines.runtime.inputs.data import open_data
from pipelines.runtime.storage import lease


def test_clean_frees_space_and_loses_nothing(cli, finished_run, shards, tmp_path):
    storage = tmp_path / "runs"
    done, unfinished, live = (
        variant(finished_run, storage / name, top1) for name, top1 in [("a", 1), ("b", 0), ("c", 0)]
    )
    shutil.rmtree(unfinished / "model")
    *_, sound, newest = sorted((unfinished / "checkpoints").iterdir())
    (newest / "state.safetensors").write_bytes(b"damaged")
    (done / "checkpoints" / newest.name / "notes.txt").write_text("mine")
    linked = variant(finished_run, tmp_path / "elsewhere", 1)
    (storage / "link").symlink_to(linked)

    with lease.hold(Location.of(live)):
        before = files_in(tmp_path)
        planned = json.loads(cli("clean", "--dry-run", "--json")[1])
        status, _, error = cli("clean")
        assert status == 2 and "pass --yes" in error and files_in(tmp_path) == before
        status, out, listing = cli("clean", "--yes", "--json")
        gone = before.keys() - files_in(tmp_path).keys()
    assert status == 0 and "a/checkpoints" in listing
    assert json.loads(out)["freed"] == planned["bytes"] == sum(len(before[name]) for name in gone) > 0
    assert all(name.startswith(("runs/a/checkpoints/", "runs/b/checkpoints/")) for name in gone)
    assert list(files_in(done / "checkpoints")) == [f"{newest.name}/notes.txt"]
    assert list((unfinished / "checkpoints").iterdir()) == [sound]

    assert couplformer.load(done).config.classes == ["blue", "green", "red"]
    train_here(small_recipe(shards, storage, "name=b", "train.epochs=4"))
    torch.testing.assert_close(weights(unfinished), weights(finished_run), rtol=0, atol=0)


def test_clean_removes_a_prepared_source_only_if_it_is_idle_and_can_be_made_again(cli, finished_run, photos, tmp_path):
    def freed():
        return json.loads(cli("clean", "--yes", "--json")[1])["freed"]

    source, storage = shutil.copytree(photos, tmp_path / "photos"), Location.of("runs")
    data = open_data("photos", storage)
    folder, fingerprint = data.folder.path, data.manifest.fingerprint
    assert freed() == 0
    del data
    source.rename("moved")
    assert freed() == 0
    os.rename("moved", source)
    (storage / "unfinished/run.json").write_json({"format_version": 1, "data_fingerprint": fingerprint})
    assert freed() == 0
    (storage / "unfinished").remove()
    assert freed() > 0 and not folder.exists()
    assert open_data(str(folder), storage).manifest.fingerprint == fingerprint  # as a sweep's trial names it


def test_clean_and_ui_leave_no_tag_that_names_a_removed_checkpoint(cli, finished_run, tmp_path, monkeypatch):
    run = shutil.copytree(finished_run.parent, tmp_path / "runs") / "done"
    client = MlflowClient(f"sqlite:///{tmp_path}/runs/mlflow.db")

    def tags():
        found = client.get_run(json.loads((run / "run.json").read_text())["mlflow_run_id"]).data.tags
        return {key: value for key, value in found.items() if key.startswith("checkpoint.")}

    shutil.rmtree(run / "checkpoints/step-000000024")
    monkeypatch.setattr("pipelines.ui._serve", lambda *_: None)
    assert cli("ui", "--port", free_port())[0] == 0
    left = [f"{run}/checkpoints/step-0000000{step}" for step in (12, 18)]
    assert (json.loads(tags()["checkpoint.kept"]), tags()["checkpoint.latest"]) == (left, left[-1])
    assert cli("clean", "--yes")[0] == 0 and tags() == {}


def test_clean_asks_on_a_terminal(cli, finished_run, tmp_path, monkeypatch):
    run, (keyboard, terminal) = variant(finished_run, tmp_path / "runs/a", 1), os.openpty()
    with open(terminal) as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        for answer, is_kept in ((b"\n", True), (b"y\n", False)):
            os.write(keyboard, answer)
            assert "[y/N]" in cli("clean")[2] and (run / "checkpoints").exists() == is_kept
    os.close(keyboard)


def test_clean_drops_only_blocks_that_have_long_been_idle(cli):
    blocks = Location.of(os.environ["COUPLFORMER_CACHE"]) / "blocks"
    for name in (old := f"{'a' * 24}-0.block", new := f"{'a' * 24}-1.block", "mine.block"):
        (blocks / name).write(b"1234")
    for name in (old, "mine.block"):
        os.utime(blocks.path / name, (0, 0))
    assert json.loads(cli("clean", "--yes", "--json")[1])["freed"] == 4 and blocks.children() == [new, "mine.block"]


@pytest.mark.slow
def test_both_work_on_s3(cli, finished_run, bucket):
    for name, content in (files := files_in(finished_run)).items():
        (Location.of(bucket) / "run" / name).write(content)
    sizes = []
    for _ in range(2):
        sizes.append(json.loads(cli("runs", "--storage", bucket, "--json")[1])[0]["bytes"])
        assert cli("clean", "--yes", "--storage", bucket)[0] == 0
    kept = sum(len(content) for name, content in files.items() if not name.startswith("checkpoints"))
    assert sizes == [sum(map(len, files.values())), kept]
