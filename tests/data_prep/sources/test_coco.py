import io
import json
import shutil
import tarfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from making import class_folders, picture
from PIL import Image
from pycocotools import mask as rle
from shapes import coco_layout, shapes

from data_prep import order
from data_prep.annotations import clean_object
from data_prep.dataset import PreparedSet
from data_prep.errors import DataError
from data_prep.images import decode
from data_prep.preparation import PrepareOptions, prepare
from data_prep.reader import ShardReader


def stored(folder):
    """Each image's id -> its annotation and its picture."""
    reader = ShardReader(PreparedSet(folder).split("all"))
    rows = list(range(len(reader.samples)))
    pairs = zip(reader.labels(rows), map(decode, reader.read(rows)), strict=True)
    return {truth["image_id"]: (truth, image) for truth, image in pairs}


@pytest.fixture
def prepared(tmp_path):
    """Prepares three images, after `edit` has changed their JSON."""

    def prepared(edit, **options):
        content = shapes(tmp_path / "source", 3)
        edit(content)
        (tmp_path / "source/labels.json").write_text(json.dumps(content))
        return prepare(tmp_path / "source", tmp_path / "out", PrepareOptions(holdout=0, **options))

    return prepared


def test_cocos_layout_keeps_its_ids_and_is_plain_webdataset(tmp_path):
    manifest = prepare(coco_layout(tmp_path / "coco"), tmp_path / "out")
    assert (manifest.task, manifest.splits, manifest.masks) == ("detection", {"train": 8, "val": 5}, True)
    assert (manifest.classes, manifest.category_ids) == (["square", "disc", "unused"], [0, 7, 90])
    with tarfile.open(tmp_path / "out/val-000000.tar") as tar:
        assert tar.getnames()[:2] == ["000000008.png", "000000008.json"]
        assert [one["label"] for one in json.load(tar.extractfile("000000008.json"))["objects"]] == [0, 1]


@pytest.mark.parametrize(
    ("images", "file", "name"),
    [
        ("{split}", "{split}/_annotations.coco.json", "{}"),
        ("images/{split}", "annotations/instances_{split}.json", "{}"),
        ("{split}", "annotations/{split}_coco.json", "{}"),
        ("{split}/data", "{split}/labels.json", "{}"),
        ("{split}/images", "{split}/result.json", "C:\\elsewhere\\{}"),
    ],
)
def test_labelling_tools_layouts(tmp_path, images, file, name):
    for split in ("train", "valid"):
        content = shapes(tmp_path / "export" / images.format(split=split), 2, masks=False)
        for image in content["images"]:
            image["file_name"] = name.format(image["file_name"])
        (target := tmp_path / "export" / file.format(split=split)).parent.mkdir(exist_ok=True)
        target.write_text(json.dumps(content), "utf-8-sig")
    manifest = prepare(tmp_path / "export", tmp_path / "out")
    assert (manifest.splits, manifest.masks) == ({"train": 2, "val": 2}, False)


def test_one_file_gets_a_holdout_and_a_changed_box_changes_the_fingerprint(tmp_path):
    content, found = shapes(tmp_path / "images", 10), []
    for out in ("one", "other"):
        (tmp_path / "result.json").write_text(json.dumps(content))
        found.append(prepare(tmp_path / "result.json", tmp_path / out))
        content["annotations"][0]["bbox"][0] += 1
    assert found[0].splits == {"train": 9, "val": 1} and found[0].fingerprint != found[1].fingerprint


def test_crowds_empty_images_and_degenerate_boxes(prepared, tmp_path, caplog):
    def edit(content):
        first, *_ = content["annotations"] = content["annotations"][:4]
        crowd = {"iscrowd": 1, "segmentation": {"size": [81, 59], "counts": [81, 162, 81 * 56]}}
        wrong = ([5, 5, 0, 9], [5, 5, 9, -1], [70, 5, 9, 9], [5, 5, float("nan"), 9])
        content["annotations"] += [first | crowd, first | {"segmentation": [[1, 2, 3, 4]]}, first | {"image_id": 99}]
        content["annotations"] += [first | {"bbox": box} for box in wrong]

    assert prepared(edit).dropped_boxes == 4
    assert all(note in caplog.text for note in ("Dropped 4 box", "1 object(s) have no mask", "Left out 1 annotation"))
    truths = {number: truth for number, (truth, _) in stored(tmp_path / "out").items()}
    assert [len(truths[number]["objects"]) for number in (0, 10, 20)] == [4, 2, 0]
    crowd = truths[0]["objects"][2]
    mask = rle.decode({"size": [81, 59], "counts": crowd["mask"]})
    assert crowd["crowd"] and mask[:, 1:3].all() and mask.sum() == 162


def test_a_tool_that_marks_every_mask_as_a_crowd(prepared, tmp_path, caplog):
    prepared(lambda content: [annotation.update(iscrowd=1) for annotation in content["annotations"]])
    assert "marked as crowds" in caplog.text and not stored(tmp_path / "out")[0][0]["objects"][0]["crowd"]


def test_a_split_whose_images_were_not_downloaded_is_left_out(tmp_path, caplog):
    shutil.rmtree(coco_layout(tmp_path / "coco") / "train2017")
    assert prepare(tmp_path / "coco", tmp_path / "out").splits == {"val": 5} and "none of its 8 images" in caplog.text


def test_class_folders_beside_a_json_without_boxes_stay_class_folders(tmp_path):
    (class_folders(tmp_path / "source") / "a.json").write_text('{"images": [{"file_name": "a"}], "annotations": []}')
    assert prepare(tmp_path / "source", tmp_path / "out").task == "classification"


@given(arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=70)))
def test_a_compressed_mask_is_stored_as_it_came(mask):
    text = rle.encode(np.asfortranarray(mask, np.uint8))["counts"].decode()
    annotation = {"bbox": [0, 0, 1, 1], "segmentation": {"size": list(mask.shape), "counts": text}}
    assert clean_object(annotation, 0, *mask.shape[::-1])["mask"] == text


@pytest.mark.parametrize(
    ("part", "change", "cause"),
    [
        ("annotations", {"category_id": 5}, "annotation 0 of 0.png: its category 5 is not listed"),
        ("annotations", {"bbox": [1, 2, 3]}, "a box is"),
        ("annotations", {"segmentation": {"size": [5, 5], "counts": [25]}}, "its mask is"),
        ("annotations", {"segmentation": {"size": [81, 59], "counts": [9999]}}, "do not add up"),
        ("images", {"id": 10}, "the same id"),
        ("images", {"file_name": "gone.png"}, "gone.png: no such file"),
        ("images", {"width": 100}, "59 x 81 pixels, but annotated as 100 x 81"),
        ("categories", {"id": "x"}, "whole number"),
    ],
)
def test_mistakes_are_named(prepared, part, change, cause):
    with pytest.raises(DataError, match=cause):
        prepared(lambda content: content[part][0].update(change))


@pytest.mark.parametrize("annotated", [(59, 81), (81, 59)])
def test_exif_rotation_follows_the_annotated_size(prepared, tmp_path, annotated):
    def edit(content):
        (exif := Image.Exif())[274] = 6
        picture(size=(81, 59)).save(file := io.BytesIO(), "JPEG", exif=exif)
        (tmp_path / "source/0.png").write_bytes(file.getvalue())
        content["images"][0] |= {"width": annotated[0], "height": annotated[1]}

    prepared(edit)
    assert stored(tmp_path / "out")[0][1].size == annotated


@given(st.integers(0, 99), st.sampled_from([2, 5, 16]), st.floats(0, 1))
def test_grouped_batches_use_the_same_samples_and_mix_few_pairs(seed, batch_size, tall_share):
    shard_of, tall = np.arange(400) // 50, np.random.default_rng(seed).random(400) < tall_share
    plain, grouped = (
        order.epoch_order(shard_of, seed, 0, batch_size, sampler)
        for sampler in (order.lane_sampler, order.GroupedSampler(tall))
    )
    for first in range(0, batch_size, 2):
        pairs = grouped[:, first : first + 2]
        assert sorted(pairs.ravel()) == sorted(plain[:, first : first + 2].ravel())
        assert (tall[pairs[:, 0]] != tall[pairs[:, -1]]).sum() <= 1
