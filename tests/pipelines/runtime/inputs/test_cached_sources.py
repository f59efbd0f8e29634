"""Sources that a command prepares for itself, under `<storage>/.data`."""

import hashlib
import json
from dataclasses import replace

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from making import class_folders, encoded, picture, small_recipe, train_here, weights
from PIL import Image
from source_files import labels_of, tar_bytes

from data_prep import sources
from data_prep.errors import DataError
from data_prep.files import Location
from data_prep.manifest import Manifest
from data_prep.preparation import PrepareOptions, prepare, preview
from data_prep.writer import parquet_bytes
from pipelines.runtime.inputs import data
from pipelines.runtime.inputs.data import open_data
from pipelines.runtime.storage.run_folder import Checkpoints


@pytest.fixture
def storage(tmp_path):
    return Location.of(tmp_path / "runs")


def cached_by_folders(source, storage):
    """Leave a set as version 0.1.0 did, which took any folders as the classes."""
    folder = storage / ".data" / f"{source.name}-{sources.signature(str(source), storage)}"
    prepare(source, folder, PrepareOptions(layout="folders"))
    return folder


def test_one_class_folder_can_be_scored_and_never_trained_on(tmp_path, storage):
    source = str(class_folders(tmp_path / "set", classes=["red"]))
    for _ in range(2):
        with pytest.raises(DataError, match="only one class"):
            open_data(source, storage)
        assert open_data(source, storage, allow_one_class=True).manifest.classes == ["red"]


def test_a_rightly_read_set_is_checked_once_and_not_written_again(tmp_path, storage, monkeypatch):
    source = class_folders(tmp_path / "set")
    manifest = (cached_by_folders(source, storage) / "manifest.json").path
    written = manifest.stat().st_mtime_ns
    open_data(str(source), storage)
    monkeypatch.delattr(data, "is_read_the_same")
    assert open_data(str(source), storage).folder.path == manifest.parent
    assert manifest.stat().st_mtime_ns == written


def test_a_misread_set_is_refused_or_prepared_again(tmp_path, storage):
    source = class_folders(tmp_path / "set", classes=["red", "blue"])
    parts = {"red": "images_part_1", "blue": "images_part_2"}
    for name, part in parts.items():
        (source / name).rename(source / part)
    cached_by_folders(source, storage)
    with pytest.raises(DataError, match="do not look like classes"):
        open_data(str(source), storage)

    rows = [f"{part}/{image.name},{name}\n" for name, part in parts.items() for image in (source / part).iterdir()]
    (source / "labels.csv").write_text("image_id,dx\n" + "".join(rows))
    folder = cached_by_folders(source, storage)
    opened = open_data(str(source), storage)
    assert opened.manifest.classes == ["blue", "red"]
    earlier = Manifest.read(folder)
    assert open_data(str(source), storage, fingerprint=earlier.fingerprint).manifest == earlier


@pytest.mark.parametrize("deep_files", ["*/*.png", "red/7.png"])
def test_deep_images_that_the_first_release_cached_get_their_own_scale(tmp_path, storage, deep_files):
    source = class_folders(tmp_path / "set", per_class=20, classes=["red", "blue"])
    for number, file in enumerate(source.glob(deep_files)):
        Image.fromarray(np.full((16, 16), 4000 - number, np.uint16)).save(file)
    folder = storage / ".data" / f"set-{sources.signature(str(source), storage)}"
    old = prepare(source, folder, PrepareOptions(pixel_range=(0, 65535), draw="stratified"))
    index = pq.read_table((folder / "index.parquet").path).drop_columns("adler32")
    (folder / "index.parquet").write(content := parquet_bytes(index))
    plan = preview(source, PrepareOptions(draw="stratified")).plan
    replace(old, pixel_range=None, plan=plan, index_sha256=hashlib.sha256(content).hexdigest()).write(folder)
    (folder / "reading-checked").write(b"")  # as 0.2.0 left it

    assert open_data(str(source), storage).manifest.pixel_range == [0, 4095]
    assert open_data(str(source), storage, fingerprint=old.fingerprint).folder == folder


def test_training_on_part_of_a_source_leaves_its_picture_and_is_scored_on_that_part(cli, tmp_path):
    source = class_folders(tmp_path / "set", per_class=8, classes=["red", "green", "blue"])
    train_here(small_recipe(source, tmp_path / "runs", "data.exclude=green", "train.max_steps=1"))
    [sheet] = tmp_path.glob("runs/.data/*/samples.png")
    assert Manifest.read(Location.of(sheet.parent)).classes == ["blue", "red"] and Image.open(sheet).width > 100
    status, out, _ = cli("evaluate", tmp_path / "runs/run", "--data", source, "--split", "all", "--json")
    assert (status, json.loads(out)["count"]) == (0, 16)

    patterns = ("data.include=[red, green]", "data.exclude=*0.png")
    status, out, _ = cli("train", "--dry-run", "--json", f"data.path={source}", "train.batch_size=4", *patterns)
    assert json.loads(out)["classes"] == ["green", "red"]
    assert cli("prepare", source, "--out", "shards")[0] == 0
    status, _, error = cli("train", "--dry-run", "data.path=shards", "data.exclude=green")
    assert status == 2 and "already a prepared set" in error


@pytest.mark.slow
def test_corrected_labels_on_s3_are_read(bucket, storage):
    def upload(labels, classes):
        members = {}
        for number, label in enumerate(labels):
            members |= {f"{number}.png": encoded(picture(seed=number)), f"{number}.cls": label.encode()}
        Location(f"{bucket}/set/train-0.tar").write(tar_bytes(members))
        Location(f"{bucket}/set/classes.txt").write(classes)
        return sorted(labels_of(open_data(f"{bucket}/set", storage).folder).items())

    assert upload("0101", b"cat\ndog")[0] == ("train-0.tar:0.png", "cat")
    assert upload("1001", b"cat\ndog")[0] == ("train-0.tar:0.png", "dog")
    assert upload("1001", b"cat\nfox")[0] == ("train-0.tar:0.png", "fox")


def test_evaluate_takes_one_class_folder_that_the_model_knows(cli, finished_run, tmp_path):
    source = class_folders(tmp_path / "set", classes=["red"])
    assert cli("evaluate", finished_run, "--data", source)[0] == 0
    (source / "red").rename(source / "owl")
    status, _, error = cli("evaluate", finished_run, "--data", source)
    assert status == 2 and "'owl'" in error


def test_a_shard_that_is_deleted_during_a_run_is_prepared_again(photos, tmp_path, monkeypatch):
    train_here(small_recipe(photos, tmp_path, "name=straight"))
    [shard] = tmp_path.glob(".data/*/train-*.tar")
    save = Checkpoints.save
    with monkeypatch.context() as patch, pytest.raises(DataError, match="train-000000.tar is missing"):
        patch.setattr(Checkpoints, "save", lambda *given: save(*given) or shard.unlink())
        train_here(small_recipe(photos, tmp_path))
    train_here(small_recipe(photos, tmp_path))
    torch.testing.assert_close(weights(tmp_path / "run"), weights(tmp_path / "straight"), rtol=0, atol=0)
