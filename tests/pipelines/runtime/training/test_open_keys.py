"""What a run gets for the keys that its recipe leaves open."""

import json

import pytest
from making import picture
from PIL import Image

from data_prep.dataset import PreparedSet
from data_prep.files import Location
from data_prep.preparation import PrepareOptions, prepare
from pipelines.runtime.config.loading import load_recipe, validate
from pipelines.runtime.config.yaml_files import SHIPPED
from pipelines.runtime.storage.run_folder import RunFolder
from pipelines.runtime.training.plan import make_plan

FOR_ANY_DATA = ["segment", "detect", "coco", "coco-3x", "coco-small", "finetune"]


def planned(data, storage, **sections):
    recipe = validate(
        {"name": "run", "data": {"path": str(data), "image_size": 16}, "train": {"batch_size": 8}, **sections}
    )
    return make_plan(recipe, Location.of(storage), PreparedSet(data))


@pytest.mark.parametrize("name", FOR_ANY_DATA)
def test_a_recipe_for_any_data_neither_mirrors_nor_crops(name):
    augment = load_recipe(name).augment
    assert not augment.flip and not augment.crop


def test_the_recipes_for_public_sets_ask_for_their_crops_and_flips():
    names = [file.stem for file in SHIPPED.glob("*.yaml") if file.stem.startswith(("cifar", "imagenet", "tiny"))]
    assert names and all(load_recipe(name).augment.flip and load_recipe(name).augment.crop for name in names)


def test_a_new_run_sees_whole_images_and_a_stored_one_goes_on_as_it_began(shards, tmp_path):
    new = planned(shards, tmp_path).recipe
    assert not new.augment.flip and not new.augment.crop
    assert planned(shards, tmp_path, augment={"crop_padding": 2}).recipe.augment.crop

    old = planned(shards, tmp_path, augment={"crop": True, "flip": True})
    RunFolder(old.run).start(old.recipe, old.fingerprint)
    assert planned(shards, tmp_path).recipe == old.recipe


@pytest.mark.parametrize("is_old", [True, False])
def test_a_new_trial_has_the_defaults_that_its_sweep_began_with(shards, tmp_path, is_old):
    (tmp_path / "sweep.json").write_text(
        json.dumps({"format_version": 1} | ({} if is_old else {"safe_defaults": True}))
    )
    assert planned(shards, tmp_path).recipe.augment.flip == is_old


@pytest.mark.parametrize(("side", "words", "repeats"), [(40, [], 100), (960, [], 225), (960, ["data.repeats=3"], 3)])
def test_a_segmenter_takes_many_crops_of_few_or_large_images(tmp_path, cli, side, words, repeats):
    for part in ("images", "masks"):
        (tmp_path / "source" / part).mkdir(parents=True)
    for number in range(2):  # fewer than a batch
        picture(size=(side, side), seed=number).save(tmp_path / f"source/images/{number}.jpg")
        Image.linear_gradient("L").resize((side, side)).point(lambda value: value // 128).save(
            tmp_path / f"source/masks/{number}.png"
        )
    prepare(tmp_path / "source", tmp_path / "shards", PrepareOptions(holdout=0))
    words = [*words, "data.path=shards", "model.init=null", "model.name=couplformer_micro", "data.image_size=32"]
    words += ["data.holdout=0", "name=run"]

    def plan_of(*more):
        return make_plan(load_recipe("segment", [*words, *more]), Location.of(tmp_path), PreparedSet("shards"))

    plan = plan_of()
    assert (plan.recipe.data.repeats, plan.steps) == (repeats, 4 * (2 * repeats // 4))
    assert 0 < json.loads(cli("train", "segment", *words, "--dry-run", "--json")[1])["steps"] <= plan.steps

    stored = plan_of("data.repeats=2")
    RunFolder(stored.run).start(stored.recipe, stored.fingerprint)
    assert plan_of().recipe.data.repeats == (3 if repeats == 3 else 2)


def test_a_detector_reports_as_many_objects_as_its_data_has(tmp_path):
    for part in ("images", "labels"):
        (tmp_path / "yolo" / part).mkdir(parents=True)
    (tmp_path / "yolo/classes.txt").write_text("cell\n")
    for number in range(4):
        picture(size=(64, 64), seed=number).save(tmp_path / f"yolo/images/{number}.png")
        lines = (f"0 {(place % 20 + 0.5) / 20} {(place // 20 + 0.5) / 20} 0.04 0.04\n" for place in range(300))
        (tmp_path / f"yolo/labels/{number}.txt").write_text("".join(lines))
    prepare(tmp_path / "yolo", tmp_path / "shards")

    def heads(*words):
        recipe = load_recipe("coco-small", words)
        return make_plan(recipe, Location.of(tmp_path), PreparedSet(tmp_path / "shards")).config.detector

    assert (heads()["max_objects"], heads()["proposals"]) == (600, 1200)
    assert heads("detection.max_objects=100")["max_objects"] == 100
