"""Sources that a command prepares for itself, under `<storage>/.data`."""

import pytest
import torch
from making import class_folders, small_recipe, train_here, weights

from data_prep import sources
from data_prep.errors import DataError
from data_prep.files import Location
from data_prep.preparation import PrepareOptions, prepare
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
    monkeypatch.delattr(data, "preview")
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
    assert (opened.folder, opened.manifest.classes) == (folder, ["blue", "red"])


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
