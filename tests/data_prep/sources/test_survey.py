"""Sources whose folders are not simply their classes."""

import json
import shutil

import pytest
from layouts import write
from making import class_folders, encoded, picture
from PIL import Image

from data_prep.errors import DataError
from data_prep.preparation import PrepareOptions, prepare, preview

MASK = encoded(Image.new("L", (8, 8), 1))
PHOTO = encoded(picture())
VOC = "<annotation><object><name>{}</name><bndbox></bndbox></object></annotation>"
FOLDERS = PrepareOptions(layout="folders")


def images(*folders, count=3):
    """Files that are images by name only, each with bytes of its own."""
    return {f"{folder}/{number}.jpg": f"{folder}{number}" for folder in folders for number in range(count)}


def each(pattern, content):
    return {pattern.format(number): content for number in range(3)}


@pytest.mark.parametrize(
    ("files", "seen"),
    [
        (images("shots") | each("shots/{}.json", '{"shapes": []}'), "3 LabelMe file"),
        (images("a", "b", count=9) | {"a/0_mask.png": MASK}, "are masks, such as a/0_mask.png: .*--layout masks"),
        (images("images") | {"labels.json": json.dumps({"0.jpg": "cat"})}, "labels.json: .*CSV table"),
        (images("images") | {"labels.xlsx": "PK"}, "1 spreadsheet.*labels.xlsx"),
        (images("images_part_1", "images_part_2"), "'images_part_1', 'images_part_2' do not look like classes"),
        (images("batch1/cat", "batch1/dog", "batch2/cat"), "'batch1', 'batch2' do not look like classes"),
        (images("train", "test", "new"), "'test', 'train' do not look like classes"),
        (images("cat"), "only one class, 'cat'"),
        (images("pets/cat", "pets/dog", "docs"), "beside 'docs' there would be only one class"),
        (images("cat/train", "cat/test", "dog"), "'cat' holds folders named as splits, but 'dog' does not"),
        (images("a/train/x", "a/train/y", "a/val/x", "b/train/z", "b/val/z"), "a data set of its own"),
    ],
)
def test_a_doubtful_source_is_refused_with_what_was_seen_and_the_option_settles_it(tmp_path, files, seen):
    with pytest.raises(DataError, match=f"(?s){seen}.*--layout folders"):
        preview(write(tmp_path, files))
    assert preview(tmp_path, FOLDERS).layout == "folders"


@pytest.mark.parametrize(
    ("files", "splits", "warning"),
    [
        (images("train/a", "train/b", "test/test"), {"train": 4, "val": 2}, "3 image(s) without a class"),
        (images("train/a", "train/b", "val/a", "val/unknown"), {"train": 6, "val": 3}, "'unknown' of the val split"),
        (images("train/a", "train/b", "test/todo"), {"train": 4, "val": 2}, "'todo' of the test split"),
        (images("a/train", "a/test", "b/train"), {"train": 6, "test": 3}, None),
        (images("seg_train/a", "seg_train/b", "seg_test/a", "seg_pred"), {"train": 6, "test": 3}, "seg_pred"),
        (
            images("seg_train/seg_train/a", "seg_train/seg_train/b", "seg_test/seg_test/a", "seg_pred/seg_pred"),
            {"train": 6, "test": 3},
            "seg_pred",
        ),
        (images("a/abbey", "a/alley", "b/bar", "b/beach"), {"train": 10, "val": 2}, "not the folders 'abbey'"),
        (
            images("a", "b")
            | each("a/{}.xml", VOC.format("a"))
            | each("b/{}.xml", VOC.format("b"))
            | {"a/0.xml": VOC.format("a") + VOC.format("person")},
            {"train": 4, "val": 2},
            "Did not use 6 Pascal VOC",
        ),
        (images("train/x/a", "train/x/b", "val/x/a"), {"train": 6, "val": 3}, None),
        (images("set/a", "set/b") | {"set/cover.png": "x"}, {"train": 4, "val": 2}, "outside any class folder"),
        (images("a/day", "a/night", "b/day", "b/night"), {"train": 10, "val": 2}, "not the folders 'day', 'night'"),
        (
            images("Images/a", "Images/b") | each("Xml/a/{}", VOC.format("A")) | each("Xml/b/{}", VOC.format("B")),
            {"train": 4, "val": 2},
            "Did not use 6 Pascal VOC",
        ),
        (images("a", "b") | each("a/{}.txt", "a caption"), {"train": 4, "val": 2}, "describe one image each"),
        (images("a", "b") | {"c.zip": "PK"}, {"train": 4, "val": 2}, "Did not unpack 1 archive"),
        (
            images("train/a", "train/b", "test/b") | each("ground_truth/b/{}_mask.png", MASK),
            {"train": 6, "test": 3},
            "ground_truth",
        ),
    ],
)
def test_class_folders_are_found_and_the_rest_is_reported(tmp_path, files, splits, warning):
    reading = preview(write(tmp_path, files), PrepareOptions(draw="stratified"))
    assert (reading.classes, reading.splits) == (["a", "b"], splits)
    assert warning in "".join(reading.warnings) if warning else not reading.warnings


@pytest.mark.parametrize(
    ("files", "layout"),
    [
        (
            images("day", "night") | each("day/{}.txt", "0 .5 .5 .1 .1\n1 .2 .2 .1 .1") | each("night/{}.txt", ""),
            "yolo",
        ),
        (images("benign", "malignant") | each("benign/{}_mask.png", MASK), "masks"),
        (images("street") | each("street_gt/{}.png", MASK), "masks"),
    ],
)
def test_folders_with_boxes_or_masks_are_classes_only_on_request(tmp_path, files, layout):
    assert preview(write(tmp_path, files)).layout == layout
    assert preview(tmp_path, FOLDERS).layout == "folders"


def test_photographs_of_masks_are_a_class(tmp_path):
    assert preview(write(tmp_path, images("face") | each("mask/{}.png", PHOTO))).classes == ["face", "mask"]


def test_masks_are_no_samples_when_the_folders_are_asked_for(tmp_path):
    reading = preview(write(tmp_path, images("a", "b") | each("a/{}_mask.png", MASK)), FOLDERS)
    assert sum(reading.splits.values()) == 6 and "Left out 3 image(s)" in reading.warnings[0]


def test_one_image_in_two_classes_is_counted_under_any_name(tmp_path, caplog):
    source = class_folders(tmp_path / "source")
    shutil.copy(source / "red/0.png", source / "blue/renamed.png")
    shutil.copy(source / "red/1.png", source / "red/twice.png")
    prepare(source, tmp_path / "out")
    assert "1 image(s) are in more than one class, such as blue/renamed.png and red/0.png" in caplog.text


def test_a_class_that_is_a_copy_of_another_is_refused(tmp_path):
    source = class_folders(tmp_path / "source", classes=["red"])
    shutil.copytree(source / "red", source / "pink")
    for read in (preview, lambda source: prepare(source, tmp_path / "out")):
        with pytest.raises(DataError, match="4 image.* in more than one class.*--layout folders"):
            read(source)
    assert prepare(source, tmp_path / "out", FOLDERS).classes == ["pink", "red"]


def test_a_table_beside_an_archive_is_not_passed_over(tmp_path):
    shutil.make_archive(tmp_path / "set/images", "zip", write(tmp_path / "packed", images("a", "b")))
    assert "Did not use 'labels.csv'" in preview(write(tmp_path / "set", {"labels.csv": "id,label"})).warnings[0]


def test_a_preview_agrees_with_prepare_and_leaves_nothing(tmp_path):
    archive = shutil.make_archive(tmp_path / "set", "zip", class_folders(tmp_path / "source", 10))
    before = sorted(tmp_path.rglob("*"))
    reading = preview(archive, PrepareOptions(holdout=0.3))
    assert sorted(tmp_path.rglob("*")) == before
    manifest = prepare(archive, tmp_path / "out", PrepareOptions(holdout=0.3))
    for name in ("task", "classes", "splits", "holdout"):
        assert getattr(reading, name) == getattr(manifest, name)


@pytest.mark.parametrize("classes", [["figures", "tables"], ["bottles", "labels"], ["image", "text"]])
def test_one_class_with_a_name_like_storage_gets_only_a_warning(tmp_path, classes):
    reading = preview(write(tmp_path, images(*classes)))
    assert reading.classes == classes and "were taken as classes" in reading.warnings[0]
