"""The recipe `few-shot`, and fine-tuning that starts from its head."""

import json
import shutil

import numpy as np
import pytest
import timm
import torch
from making import COLOURS, class_folders, picture, train_here, weights
from mlflow import MlflowClient

from couplformer.preprocessing import Preprocessing
from couplformer.saved import ModelConfig
from data_prep.files import Location
from data_prep.loader import EvaluationBatches
from pipelines.runtime.config.loading import load_recipe
from pipelines.runtime.inputs.data import open_data
from pipelines.runtime.storage.model_folders import write_model
from pipelines.runtime.storage.run_folder import RunFolder
from pipelines.runtime.training.plan import make_plan
from pipelines.runtime.training.stored_recipes import further_recipe


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("backbone")
    torch.manual_seed(0)
    arguments = {"dim": 16, "depths": 1, "num_classes": 2}
    config = ModelConfig("couplformer_micro", arguments, Preprocessing((16, 16), (0.5,) * 3, (0.25,) * 3), ["x", "y"])
    write_model(Location.of(folder), timm.create_model(config.name, **arguments), config)
    return folder


@pytest.fixture
def train(cli, backbone):
    def run(*words, recipe="few-shot", text=False):
        usual = "data.path=photos", f"model.init={backbone}", "name=run"
        status, out, err = cli("train", recipe, *usual, *words, *([] if text else ["--json"]))
        assert status == 0, err
        return out if text else json.loads(out)

    return run


def test_a_head_is_fitted_on_all_images_and_again_when_they_change(train, backbone, cli, tmp_path):
    class_folders(tmp_path / "photos", per_class=5)
    result = train()
    run = tmp_path / "runs/run"
    assert (result["top1"], result["count"], result["folds"], result["steps"]) == (100, 15, 5, 0)
    assert 70 < result["intervals"]["top1"][0] < 90 and "seen_in_training" not in result
    assert "on 15 images (5-fold cross-validation)" in train(text=True)
    changed = {key for key, value in weights(backbone, ".").items() if not torch.equal(value, weights(run)[key])}
    assert ModelConfig.read(run / "model/config.json").preprocessing.size == (16, 16)  # the backbone's own
    assert changed == {"head.weight", "head.bias"} and not (run / "checkpoints").exists()
    assert (run / "model/model.safetensors").stat().st_nlink == 2  # MLflow's copy takes no space
    tracked = MlflowClient(f"sqlite:///{run.parent}/mlflow.db").get_run(result["mlflow_run_id"])
    assert (tracked.info.status, tracked.data.metrics["val/top1"]) == ("FINISHED", 100)

    assert "trained on every image" in cli("evaluate", run, "--data", "photos")[2]
    assert (
        json.loads(cli("evaluate", run, "--data", class_folders(tmp_path / "new", seed=1), "--json")[1])["top1"] == 100
    )

    class_folders(tmp_path / "photos", per_class=5, classes=["grey"])
    again = json.loads(cli("train", run, "--more", 0, "--json")[1])
    assert (again["top1"], again["count"]) == (100, 20) and not {"seen_in_training", "left_out"} & again.keys()


def test_epochs_that_do_not_beat_a_few_shot_head_cost_it_no_image(train, tmp_path, monkeypatch):
    monkeypatch.setattr("pipelines.runtime.training.open_keys.MOST_IMAGES_FOR_A_HEAD", 1)  # however many there are
    class_folders(tmp_path / "photos", per_class=6)
    train()
    result = train_here(further_recipe(str(tmp_path / "runs/run"), 1, ["seed=0", "name=more"]))
    assert (result["best_step"], result["count"], result["folds"]) == (0, 18, 5) and result["steps"]
    torch.testing.assert_close(weights(tmp_path / "runs/more"), weights(tmp_path / "runs/run"))


def test_siblings_stay_in_one_fold(train, tmp_path):
    """A group's colour says nothing about its class, so only its siblings could give it away."""
    colours = np.random.default_rng(0).integers(40, 215, (12, 3))
    for group, colour in enumerate(colours):
        (tmp_path / f"photos/{group % 6}").mkdir(parents=True, exist_ok=True)
        for shot in range(3):
            picture(colour, seed=[group, shot]).save(tmp_path / f"photos/{group % 6}/part{group}-{shot}.png")
    result = train(r"data.group_pattern=part\d+")
    assert (result["count"], result["groups"], result["folds"]) == (36, 12, 2) and result["top1"] < 50


def test_a_class_of_one_image_is_learned_and_not_scored(train, cli, tmp_path):
    class_folders(tmp_path / "photos", per_class=1)
    class_folders(tmp_path / "photos", per_class=30, classes=["grey"], seed=2)
    assert "There is no score" in train(text=True)  # one class alone would give a perfect one
    plan = train("--dry-run")
    assert (plan["splits"], plan["warnings"], plan["steps"]) == ({"train": 33}, [], 0)
    picture(COLOURS["red"], seed=5).save(tmp_path / "photos/red/second.png")
    result = train("name=uneven")
    assert result["class_counts"] == {"blue": 0, "green": 0, "grey": 30, "red": 2} and result["never_held_out"] == 2
    new = class_folders(tmp_path / "new", seed=1)
    for run in ("runs/run", "runs/uneven"):
        assert json.loads(cli("evaluate", run, "--data", new, "--json")[1])["top1"] == 100


@pytest.mark.parametrize("own", ["val", "test"])
def test_a_sources_own_split_is_scored_and_not_learned(train, tmp_path, own):
    class_folders(tmp_path / "photos/train", per_class=3)
    class_folders(tmp_path / "photos" / own, per_class=2, seed=1)
    (tmp_path / "photos" / own / "red/0.png").rename(tmp_path / "photos" / own / "blue/red.png")
    result = train()
    assert (result["split"], result.get("folds")) == ("val", 3 if own == "test" else None)
    assert (result.get("test", result)["count"], result.get("test", result)["top1"]) == (6, pytest.approx(500 / 6))


def test_images_that_the_backbone_learned_from_are_not_scored(train, finished_run, photos, tmp_path):
    shutil.copytree(photos / "train", tmp_path / "photos")
    for name, colour in COLOURS.items():
        picture(colour, seed=77).save(tmp_path / f"photos/{name}/new.png")
    result = train(f"model.init={finished_run}")
    assert (result["count"], result["left_out"]) == (3, 48)


def test_several_labels(train, backbone, cli, tmp_path):
    (tmp_path / "photos").mkdir()
    rows = ["file,red,blue"]
    for number in range(16):
        red, blue = number % 2, number // 2 % 2
        picture((40 + 170 * red, 99, 40 + 170 * blue), seed=number).save(tmp_path / f"photos/{number}.png")
        rows.append(f"{number}.png,{red},{blue}")
    (tmp_path / "photos/labels.csv").write_text("\n".join(rows))
    result = train("train.target_recall=1")
    assert (result["map"], result["micro_f1"], result["count"], result["chosen_on_val"]) == (1, 1, 16, True)
    assert json.loads(cli("evaluate", "runs/run", "--data", "photos", "--split", "all", "--json")[1])["micro_f1"] == 1

    # A classifier's rows are not kept for labels of the same names, so fine-tuning has a head to fit.
    (tmp_path / "photos/labels.csv").write_text("\n".join(["file,x,z", *rows[1:]]))
    fine_tuned(backbone, tmp_path / "photos", "name=tuned", "train.epochs=1", "data.holdout=0.3")
    assert RunFolder(Location.of(tmp_path / "runs/tuned")).recipe().train.fit_head


def fine_tuned(backbone, data, *words):
    usual = [f"data.path={data}", f"model.init={backbone}", f"storage={data.parent / 'runs'}", "train.batch_size=8"]
    return train_here(load_recipe("finetune", [*usual, *words]))


def test_fine_tuning_that_goes_wrong_ends_with_the_head_even_after_an_interruption(backbone, tmp_path):
    class_folders(tmp_path / "photos/train", per_class=6)
    class_folders(tmp_path / "photos/val", per_class=3, seed=1)
    fine_tuned(backbone, tmp_path / "photos", "name=head", "train.epochs=0")
    for _ in range(2):
        result = fine_tuned(backbone, tmp_path / "photos", "name=run", "train.epochs=2", "train.lr=3")
        assert (result["best_step"], result["top1"]) == (0, 100) and result["last_macro_f1"] < 1
        torch.testing.assert_close(weights(tmp_path / "runs/run"), weights(tmp_path / "runs/head"))
        (tmp_path / "runs/run/result.json").unlink()


def test_balanced_sampling_balances_the_head(backbone, tmp_path):
    class_folders(tmp_path / "photos/train", per_class=2)
    class_folders(tmp_path / "photos/train", per_class=12, classes=["grey"], seed=2)
    class_folders(tmp_path / "photos/val", per_class=2, seed=1)
    for name, key in {"drawn": "data.balanced=true", "weighed": "train.class_weights=balanced"}.items():
        result = fine_tuned(backbone, tmp_path / "photos", f"name={name}", key, "train.epochs=1", "train.lr=1e-9")
        assert result["best_step"] == 0
    torch.testing.assert_close(weights(tmp_path / "runs/drawn"), weights(tmp_path / "runs/weighed"))


def test_an_epoch_that_clearly_beats_the_head_is_kept(backbone, tmp_path, monkeypatch):
    monkeypatch.setattr("couplformer.training.linear_head._minimise", lambda *_: None)  # the head stays at zero
    class_folders(tmp_path / "photos/train", per_class=8)
    class_folders(tmp_path / "photos/val", per_class=5, seed=1)
    result = fine_tuned(backbone, tmp_path / "photos", "train.epochs=4", "train.lr=1e-2")
    assert result["best_step"] > 0 and result["top1"] == 100


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("train.lr=0.1", "only the head is fitted"),
        ("augment.flip=true", "only the head is fitted"),
        ("train.fit_head=false", "trains nothing"),
        ("task=segmentation", "trains nothing"),
        ("model.init=null", "need model.init"),
    ],
)
def test_what_a_head_cannot_use_is_refused(cli, words, cause):
    status, _, err = cli("train", "few-shot", *words.split())
    assert status == 2 and cause in err


def test_a_head_is_fitted_again_only_with_images_that_were_held_out(train, backbone, cli, tmp_path):
    class_folders(tmp_path / "photos/train", per_class=4)
    class_folders(tmp_path / "photos/val", per_class=2, seed=1)
    words = ["data.path=photos", f"model.init={backbone}", "train.batch_size=4", "train.refit_head=true"]
    status, _, error = cli("train", "finetune", *words)
    assert status == 2 and "it needs a val that is held out of train" in error
    train()
    status, _, error = cli("train", "runs/run", "--more", 1)  # which asks for that fit only where it can take place
    assert status == 0, error
    assert not RunFolder(Location.of(tmp_path / "runs/run-more1")).recipe().train.refit_head


def test_a_model_without_a_linear_last_layer_gets_no_fitted_head(cli, tmp_path):
    arguments = {"num_classes": 2}
    config = ModelConfig("dpn48b", arguments, Preprocessing((32, 32), (0.5,) * 3, (0.25,) * 3), ["x", "y"])
    write_model(Location.of(tmp_path / "start"), timm.create_model(config.name, **arguments), config)
    class_folders(tmp_path / "photos", per_class=4)
    words = ["data.path=photos", "model.init=start", "train.batch_size=4"]
    status, _, error = cli("train", "finetune", *words, "train.fit_head=true")
    assert status == 2 and "needs a last layer that is linear" in error
    data = open_data("photos", storage := Location.of(tmp_path / "runs"))
    assert not make_plan(load_recipe("finetune", words), storage, data).recipe.train.fit_head


def test_the_features_are_loaded_as_the_recipe_says(backbone, cli, tmp_path, monkeypatch):
    loaders = []

    def noted(samples, transform, size, options):
        loaders.append((options.processes, options.cache_bytes))
        return EvaluationBatches(samples, transform, size, options)

    monkeypatch.setattr("pipelines.runtime.scoring.evaluation.EvaluationBatches", noted)
    class_folders(tmp_path / "photos", per_class=4)
    words = ["data.path=photos", f"model.init={backbone}", "data.loader_workers=1", "data.cache_gb=2"]
    status, _, error = cli("train", "few-shot", *words)
    assert status == 0 and loaders == [(1, 2 << 30)]
    assert "all 12 images are trained on" in error and "held out" not in error
    assert "1 of its 12 images are held out as val" in cli("prepare", "photos", "--out", "shards")[2]
