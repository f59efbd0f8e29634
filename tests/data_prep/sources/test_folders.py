"""One folder per class, with or without splits."""

import pytest
from layouts import write
from making import class_folders
from source_files import labels_of

from data_prep.dataset import PreparedSet
from data_prep.errors import DataError
from data_prep.preparation import PrepareOptions, prepare


@pytest.mark.parametrize("val", ["val", "Valid", "VALIDATION"])
def test_a_class_missing_from_one_split_does_not_shift_the_labels(tmp_path, val):
    class_folders(tmp_path / "source/Train", 2)
    class_folders(tmp_path / "source" / val, 1, classes=["red"])
    class_folders(tmp_path / "source/TEST", 1, classes=["green", "red"])
    assert prepare(tmp_path / "source", tmp_path / "out").splits == {"train": 6, "val": 1, "test": 2}
    assert PreparedSet(tmp_path / "out").split("val").label.tolist() == [2]


def test_folders_without_splits_get_a_seeded_stratified_holdout(tmp_path):
    source, held = class_folders(tmp_path / "source", 20, classes=["control", "test"]), []
    for number, seed in enumerate((0, 0, 1)):
        prepare(source, tmp_path / str(number), PrepareOptions(seed=seed))
        held.append(labels_of(tmp_path / str(number), "val"))
    assert sorted(held[0].values()) == ["control"] * 2 + ["test"] * 2 and held[0] == held[1] != held[2]


def test_the_layout_option_overrides_detection(tmp_path, caplog):
    source = write(class_folders(tmp_path / "source", 1), {"labels.csv": b"path,label\nred/0.png,a\nblue/0.png,b\n"})
    assert prepare(source, tmp_path / "one").classes == ["blue", "green", "red"] and "labels.csv" in caplog.text
    assert prepare(source, tmp_path / "two", PrepareOptions(layout="csv")).classes == ["a", "b"]
    with pytest.raises(DataError, match="holds no CIFAR batches"):
        prepare(source, tmp_path / "three", PrepareOptions(layout="cifar"))


@pytest.mark.parametrize(
    ("train", "test"),
    [("training_set", "test_set"), ("seg_train/seg_train", "seg_test/seg_test"), ("x/train", "x/test")],
)
def test_splits_under_other_names_never_become_the_classes(tmp_path, train, test):
    class_folders(tmp_path / "source" / train, 2)
    class_folders(tmp_path / "source" / test, 1)
    write(tmp_path / "source", {"meta/notes.txt": b"", f"{train}/red/manifest.json": b"{}"})
    manifest = prepare(tmp_path / "source", tmp_path / "out")
    assert manifest.classes == ["blue", "green", "red"] and manifest.splits == {"train": 6, "test": 3}


def test_classes_that_only_sound_like_splits_and_splits_without_classes(tmp_path):
    classes = ["bullet train", "goods train"]
    assert prepare(class_folders(tmp_path / "trains", 1, classes), tmp_path / "out").classes == classes
    with pytest.raises(DataError, match="splits but no class folders"):
        prepare(class_folders(tmp_path / "flat", 1, ["train_images", "test_images"]), tmp_path / "none")
