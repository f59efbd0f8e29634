"""Sources that a command prepares for itself, under `<storage>/.data`."""

import pytest
from making import class_folders

from data_prep import sources
from data_prep.errors import DataError
from data_prep.files import Location
from data_prep.preparation import PrepareOptions, prepare
from pipelines.runtime.inputs import data
from pipelines.runtime.inputs.data import open_data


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
