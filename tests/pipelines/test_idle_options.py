"""A key or a flag that would change nothing is refused, with the reason."""

import pytest
from making import picture
from small_models import CONFIGS, saved

from pipelines.runtime.config.yaml_files import SHIPPED
from pipelines.runtime.training.stored_recipes import recipe_for


@pytest.mark.parametrize(
    ("words", "hint"),
    [
        ("model.name=resnet18.a1_in1k", "model.init=resnet18.a1_in1k"),
        ("model.attention=full model.merge=concat", "coupled attention"),
        ("augment.crop_padding=2", "augment.crop=pad"),
        ("augment.crop=pad augment.crop_min_area=0.5", "augment.crop=resized"),
        ("augment.mix_probability=0.5", "augment.mixup"),
        ("train.warmup_steps=5 train.warmup_epochs=2", "train.warmup_steps replaces"),
        ("train.lr_drops=[0.5] train.schedule=linear", "train.lr_drops replaces"),
        ("train.best_mode=min", "train.keep_best"),
        ("analysis.images=8", "analysis.track"),
    ],
)
def test_an_idle_key_is_refused(cli, words, hint):
    status, _, error = cli("train", "quickstart", *words.split())
    assert status == 2 and "has no effect" in error and hint in error


def test_a_files_own_idle_key_is_refused_but_not_one_that_is_turned_off_later(cli, tmp_path):
    (tmp_path / "idle.yaml").write_text("{extends: quickstart, model: {name: resnet18.a1_in1k}}")
    assert "random weights" in cli("train", tmp_path / "idle.yaml")[2]
    (mixed := tmp_path / "mixed.yaml").write_text("{extends: quickstart, augment: {mixup: 1, mix_probability: 0.5}}")
    (tmp_path / "plain.yaml").write_text("{extends: mixed.yaml, augment: {mixup: 0}}")
    assert recipe_for(str(mixed), ["augment.mixup=0"]).augment == recipe_for(str(tmp_path / "plain.yaml")).augment
    assert all(recipe_for(file.stem).name for file in SHIPPED.glob("*.yaml"))


def test_weights_are_named_by_model_init_alone(cli, finished_run):
    status, _, error = cli("train", "quickstart", f"model.init={finished_run}", "model.name=couplformer_micro.other")
    assert status == 2 and "write model.init=couplformer_micro.other" in error


@pytest.mark.parametrize(
    ("task", "words"),
    [
        ("classification", "--min-score 0.5"),
        ("classification", "--tile 128"),
        ("classification", "--draw drawn"),
        ("multilabel", "--top 2"),
        ("detection", "--top 5"),
        ("segmentation", "--min-score 0.1"),
    ],
)
def test_predict_refuses_a_flag_that_the_task_ignores(cli, tmp_path, task, words):
    picture((9, 9, 9), (32, 32)).save(tmp_path / "a.png")
    status, _, error = cli("predict", saved(CONFIGS[task], tmp_path / "model"), tmp_path / "a.png", *words.split())
    assert status == 2 and f"{words.split()[0]} does not apply" in error


def test_evaluate_refuses_a_file_of_results_that_it_would_not_write(cli, finished_run, shards):
    status, _, error = cli("evaluate", finished_run, "--data", shards, "--out", "results.json")
    assert status == 2 and "--out does not apply" in error
