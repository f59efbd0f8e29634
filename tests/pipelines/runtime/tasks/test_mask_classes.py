"""A model reads other masks as its own were read."""

import json

import numpy as np
import pytest
from making import train_here
from masks import mask_folders
from PIL import Image

from data_prep.preparation import PrepareOptions, prepare
from pipelines.runtime.config.loading import load_recipe
from pipelines.runtime.tasks.mask_classes import IGNORED, label_by_value
from pipelines.runtime.training.plan import outline

SMALL = ["model.init=null", "model.name=couplformer_micro", "model.dim=16", "model.depths=[1,1]", "data.image_size=32"]
SMALL += ["segmentation.channels=16", "train.layer_decay=1", "train.lr=1e-2", "train.warmup_steps=2", "train.epochs=8"]
SMALL += ["data.repeats=1"]
BLACK, RED, WHITE = (0, 0, 0), (200, 0, 0), (255, 255, 255)


def prepared(root, values, names):
    """Prepare one mask of stripes."""
    for folder in ("images", "masks"):
        (root / "source" / folder).mkdir(parents=True)
    mask = Image.fromarray(np.repeat(np.array([values] * 8, np.uint8), 4, axis=1))
    mask.save(root / "source/masks/0.png")
    Image.new("RGB", mask.size).save(root / "source/images/0.png")
    if names:
        (root / "source/classes.txt").write_text("\n".join(names))
    layout = None if names else "mask-values"
    return prepare(root / "source", root / "set", PrepareOptions(layout=layout))


@pytest.mark.parametrize(
    ("trained", "keys", "scored", "expected"),
    [
        (((0, 128, 255), ""), [], ((0, 255), ""), ["0", "255"]),
        (((0, 1, 2, 255), ""), [], ((0, 255), ""), ["0", None]),
        (((0, 1, 2), ""), [], ((0, 255), ""), ["0", None]),
        (((0, 1, 2, 255), "abc"), [], ((0, 255), "abc"), ["a", None]),
        (((0, 1), ""), [], ((0, 255), ""), ["0", "1"]),
        (((0, 255), "ab"), [], ((0, 255), ""), ["a", "b"]),
        (((0, 60, 128, 255), "abcd"), [], ((0, 128), ""), ["a", "c"]),
        (((0, 0, 0, 1, 2), "ab"), [], ((0, 1), "ab"), ["background", "a"]),
        (((0, 1, 2), "abc"), [], ((0, 1, 2), "acb"), ["a", "c", "b"]),
        (((BLACK, RED, WHITE), ""), [], ((0, 255), ""), ["#000000", "#ffffff"]),
        (((0, 128, 255), ""), ["data.ignore=128"], ((0, 128, 255), ""), ["0", None, "255"]),
    ],
    ids=range(11),
)
def test_a_value_means_what_it_meant_in_training(tmp_path, trained, keys, scored, expected):
    recipe = load_recipe("segment", [*SMALL, *keys])
    config, _ = outline(recipe, prepared(tmp_path / "trained", *trained))
    manifest = prepared(tmp_path / "scored", *scored)
    labels = label_by_value(config, manifest)[manifest.category_ids]
    names = [None if label == IGNORED else config.classes[label] for label in labels]
    assert [name for name, share in zip(names, manifest.class_shares, strict=True) if share] == expected


def without(root, value):
    """Leave out the pixels of one class, as a later batch of masks may."""
    for file in root.glob("*/masks/*"):
        Image.open(file).point(lambda found: 0 if found == value else found).save(file)
    return root


def test_evaluate_reads_a_source_that_lacks_a_shade(tmp_path, cli):
    source = mask_folders(tmp_path / "source", values=(0, 100, 200), void=0)
    later = without(mask_folders(tmp_path / "later", (("val", 5),), values=(0, 100, 200), void=0), 100)
    for folder in (source, later):
        (folder / "classes.txt").write_text("background\nred\ngreen")
    train_here(load_recipe("segment", [*SMALL, f"data.path={source}", f"storage={tmp_path}/runs", "name=run"]))
    assert cli("prepare", later, "--out", "out")[0] == 2
    scores = json.loads(cli("evaluate", "runs/run", "--data", later, "--json")[1])
    assert scores["iou/green"] > 0.7 and scores["iou/red"] == 0
    status, _, message = cli("train", "segment", *SMALL, f"data.path={later}", "storage=runs", "--dry-run")
    assert status == 2 and "has 3 names" in message


def test_evaluate_takes_the_classes_from_the_folders_if_training_did(tmp_path, cli):
    for name, other in (("red", 2), ("green", 1)):
        without(mask_folders(tmp_path / "source" / name, (("train", 4), ("val", 2)), void=0), other)
    assert cli("prepare", "source", "--out", "set", "--layout", "mask-folders")[0] == 0
    train_here(load_recipe("segment", [*SMALL, "train.epochs=1", "data.path=set", "storage=runs", "name=run"]))
    of_source, of_set = (cli("evaluate", "runs/run", "--data", data, "--json")[1] for data in ("source", "set"))
    assert json.loads(of_source)["iou/red"] == json.loads(of_set)["iou/red"]
