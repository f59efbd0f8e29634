"""The second day: a folder that grows, more epochs, and new classes."""

import json
import logging
import shlex
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from making import COLOURS, class_folders, picture, small_recipe, train_here
from PIL import Image

import couplformer
from couplformer.preprocessing import Preprocessing
from couplformer.saved import ModelConfig, attach_config, build
from couplformer.transfer import starting_weights
from data_prep.dataset import PreparedSet
from data_prep.files import Location
from data_prep.preparation import PrepareOptions, prepare
from pipelines import train as train_command
from pipelines.runtime.config.loading import load_recipe
from pipelines.runtime.errors import UsageError
from pipelines.runtime.inputs.data import open_data
from pipelines.runtime.storage.run_folder import RunFolder
from pipelines.runtime.tasks.mask_classes import label_by_value
from pipelines.runtime.tasks.registry import task_named
from pipelines.runtime.training.plan import ANY_DATA, make_plan
from pipelines.runtime.training.stored_recipes import further_recipe, recipe_for


def grow(source, day, new_class=None):
    for name, colour in (COLOURS | (new_class or {})).items():
        (source / name).mkdir(exist_ok=True)
        for number in range(10):
            picture(colour, seed=[day, number, *colour]).save(source / name / f"day{day}-{number}.png")


def images_in(source, storage, split):
    return set(open_data(str(source), Location.of(storage)).split(split).crc32.tolist())


@pytest.fixture
def first(tmp_path):
    source = class_folders(tmp_path / "photos", per_class=20)
    train_here(small_recipe(source, tmp_path / "runs"))
    return source, tmp_path / "runs/run"


def test_a_folder_grows_three_times_and_nothing_scored_was_trained_on(first, caplog):
    source, run = first
    trained = images_in(source, run.parent, "train")
    caplog.set_level(logging.INFO)
    for day, new_class in enumerate([{"amber": (220, 160, 20)}, None, {"violet": (150, 30, 200)}], 1):
        old_files = sorted(source.glob("*/*"))
        before = couplformer.Predictor(run)
        grow(source, day, new_class)
        recipe = further_recipe(str(run), 1)
        plan = make_plan(recipe, Location.of(run.parent), open_data(str(source), Location.of(run.parent)))
        untrained = attach_config(build(plan.config), plan.config)
        untrained.load_state_dict(plan.starting_weights())
        at_the_start = couplformer.Predictor(untrained)
        assert [one.label for one in at_the_start(old_files)] == [one.label for one in before(old_files)]

        result = train_here(recipe)
        run = run.parent / recipe.name
        trained |= images_in(source, run.parent, "train")
        scored = images_in(source, run.parent, "val")
        assert len(scored) == result["count"] and not scored & trained and "seen_in_training" not in result
    assert run.name == "run-more1-more1-more1" and len(couplformer.load(run).config.classes) == 5
    assert "Classes kept: 3 (blue, green, red); new: 1 (amber)." in caplog.text and "trained on" not in caplog.text


def test_a_score_on_an_ancestors_images_leaves_them_out(first, tmp_path, cli, caplog):
    source, run = first
    other = tmp_path / "other"
    class_folders(other / "train", per_class=4, seed=5)
    shutil.copytree(source, other / "val")
    seen = len(images_in(source, run.parent, "train"))
    result = train_here(small_recipe(other, run.parent, "name=child", f"model.init={run}"))
    assert (result["left_out"], result["count"]) == (seen, 60 - seen) and f"{seen} image(s) that are" in caplog.text

    shutil.rmtree(run)
    _, out, error = cli("evaluate", run.parent / "child", "--data", source, "--split", "all", "--json")
    assert json.loads(out)["seen_in_training"] == seen and f"warning: {seen} of the 60" in error


def test_evaluate_scores_the_hold_out_of_a_models_own_folder_that_has_grown(first, cli):
    source, run = first
    grow(source, 1)
    scores = json.loads(cli("evaluate", run, "--data", source, "--json")[1])
    assert scores["split"] == "val" and "seen_in_training" not in scores


def test_each_refusal_names_the_command_that_goes_on(first, cli):
    source, run = first
    with pytest.raises(UsageError, match=f"couplformer train {run} --more EPOCHS"):
        train_here(small_recipe(source, run.parent, "train.epochs=5"))
    assert json.loads(cli("train", run, "--more", "3", "--dry-run", "--json")[1])["run"] == f"{run}-more3"

    finished = json.loads((run / "result.json").read_text())
    (run / "result.json").unlink()
    assert "has not finished" in cli("train", run, "--more", "3")[2]
    grow(source, 1)
    with pytest.raises(UsageError, match="To finish it on the prepared copy") as refusal:
        train_here(small_recipe(source, run.parent))
    folder, *words = shlex.split(str(refusal.value).split("couplformer train ")[1].splitlines()[0])
    assert train_here(recipe_for(folder, words))["eval_loss"] == finished["eval_loss"]
    assert further_recipe(str(run), 1).data.path == str(source)


def test_a_run_is_found_with_its_data_from_another_folder(tmp_path, monkeypatch):
    class_folders(tmp_path / "photos")
    monkeypatch.chdir(tmp_path)
    train_here(small_recipe("photos", "runs", "train.epochs=1", "mlflow.register=mine@best"))
    monkeypatch.chdir("runs")
    assert recipe_for("run").data.path == further_recipe("run", 1).data.path == str(tmp_path / "photos")
    assert further_recipe("run", 1).mlflow.register is None


def test_a_few_known_images_do_not_make_new_data_the_models_own(first, tmp_path, cli):
    source, run = first
    new = class_folders(tmp_path / "new", per_class=10, seed=8)
    for number in range(3):
        shutil.copy(source / f"red/{number}.png", new / f"red/known-{number}.png")
    scores = json.loads(cli("evaluate", run, "--data", new, "--json")[1])
    assert scores["count"] + scores["left_out"] == 33 and scores["count"] >= 30


def as_the_first_release_left_it(run):
    """Take out what version 0.1.0 did not write, and the prepared copy, as `clean` does."""
    for file, keys in [("run.json", "source draw pixel_range"), ("model/config.json", "trained_on data_draw")]:
        stored = json.loads((run / file).read_text())
        stored.get("preprocessing", {}).pop("pixel_range", None)
        (run / file).write_text(json.dumps({key: stored[key] for key in stored if key not in keys.split()}))
    shutil.rmtree(run.parent / ".data")


def deep_folders(root, day, peak=0):
    for label, name in enumerate(("dark", "light")):
        (root / name).mkdir(parents=True, exist_ok=True)
        for number in range(12):
            pixels = np.random.default_rng([day, label, number]).integers(900, size=(16, 16)) + 1000 + 1500 * label
            pixels[0, 0] = max(pixels[0, 0], peak)
            Image.fromarray(pixels.astype(np.uint16)).save(root / name / f"{day}-{number}.png")
    return root


@pytest.mark.parametrize("is_old", [False, True])
def test_new_deep_images_do_not_change_what_the_model_sees_of_the_old(tmp_path, cli, is_old):
    source = deep_folders(tmp_path / "scans", 0)
    run = tmp_path / "runs/run"
    if is_old:
        prepare(source, tmp_path / "set", PrepareOptions(pixel_range=(0, 65535), draw="stratified"))
        finished = train_here(small_recipe(tmp_path / "set", run.parent))
        (run / "recipe.yaml").write_text((run / "recipe.yaml").read_text().replace(str(tmp_path / "set"), str(source)))
        (run.parent / ".data").mkdir()
        as_the_first_release_left_it(run)
        assert train_here(small_recipe(source, run.parent)) == finished
        scores = json.loads(cli("evaluate", run, "--data", source, "--json")[1])
        assert scores["eval_loss"] == pytest.approx(finished["eval_loss"], abs=1e-5)
    else:
        train_here(small_recipe(source, run.parent))
    old_files = sorted(source.glob("*/*"))
    deep_folders(source, 1, peak=0 if is_old else 65535)
    train_here(further_recipe(str(run), 1, ["train.lr=1e-12", "name=more"]))
    before, after = (couplformer.Predictor(one).embed(old_files) for one in (run, run.parent / "more"))
    np.testing.assert_allclose(after, before, atol=1e-3)


def test_the_ignored_colour_stays_ignored_when_a_new_one_renumbers_it():
    segmenter = {"ignore": 2, "ignored_class": "yellow"}
    old = ModelConfig("", {}, None, ["black", "green"], "segmentation", segmenter=segmenter)
    grown = replace(ANY_DATA, classes=["black", "blue", "green", "yellow"])
    recipe = load_recipe("segment", ["data.ignore=2"])
    assert task_named("segmentation").renumbered_keys(recipe, old, grown) == {"data.ignore": 3}
    with pytest.raises(UsageError, match="such as 'cyan'"):
        label_by_value(old, replace(grown, classes=["black", "green", "cyan", "yellow"]))


@pytest.mark.parametrize("holdout", ["auto", "0.25"])
def test_a_run_of_the_first_release_keeps_its_draw_when_its_source_is_prepared_again(tmp_path, cli, holdout):
    source = class_folders(tmp_path / "photos", per_class=20)
    storage = tmp_path / "runs"
    finished = train_here(small_recipe(source, storage, "data.draw=stratified", f"data.holdout={holdout}"))
    as_the_first_release_left_it(storage / "run")
    (storage / "run/result.json").unlink()
    assert PreparedSet(open_data(str(source), Location.of(storage)).folder).draw == "siblings"

    assert train_here(small_recipe(source, storage, f"data.holdout={holdout}"))["eval_loss"] == finished["eval_loss"]
    scores = json.loads(cli("evaluate", storage / "run", "--data", source, "--json")[1])
    assert scores["eval_loss"] == pytest.approx(finished["eval_loss"], abs=1e-5)
    assert recipe_for(str(storage / "run"), ["seed=3"]).data.draw == "stratified"


def test_a_detector_keeps_its_background_and_the_boxes_of_each_class():
    def detector(classes):
        preprocessing = Preprocessing((32, 32), (0.5,) * 3, (0.5,) * 3)
        config = ModelConfig("couplformer_micro", {}, preprocessing, classes, "detection", detector={"channels": 8})
        return attach_config(build(config), config)

    old, new = detector(["cat", "dog"]), detector(["ant", "dog", "eel"])
    new.load_state_dict(starting_weights(old, new, new.config))
    layers = {"box_predictor.cls_score": 1, "box_predictor.bbox_pred": 4, "mask_predictor.mask_fcn_logits": 1}
    for layer, rows in layers.items():
        was, now = (model.roi_heads.get_submodule(layer).weight.unflatten(0, (-1, rows)) for model in (old, new))
        assert torch.equal(now[[0, 2]], was[[0, 2]]) and len(now) == 4


def test_a_finished_run_says_how_to_get_its_space_back(finished_run, monkeypatch):
    monkeypatch.setattr(train_command, "NOTABLE_BYTES", 1)
    line = train_command._space_line(RunFolder(Location.of(finished_run)), "my runs")
    assert line.endswith("couplformer clean --storage 'my runs'")
