"""`train.image_scales` in whole runs and sweeps."""

import json

import numpy as np
import pytest
from deep_images import deep_set
from making import small_recipe, train_here
from masks import label_table

from data_prep.preparation import prepare
from pipelines.runtime.config.loading import load_recipe
from pipelines.runtime.errors import UsageError
from pipelines.runtime.training.plan import check_model

BRIEF = "train.max_steps=1"


def test_small_images_go_with_a_teacher_five_bands_and_several_labels(shards, finished_run, tmp_path):
    prepare(label_table(tmp_path), tmp_path / "labels")
    cases = {
        "taught": (shards, f"distill.teacher={finished_run}", "augment.cutmix=1"),
        "bands": (deep_set(tmp_path, 5),),
        "several": (tmp_path / "labels",),
    }
    for name, (data, *words) in cases.items():
        small, whole = (
            train_here(small_recipe(data, tmp_path, BRIEF, *words, f"name={name}{s}", f"train.image_scales=[{s}]"))
            for s in (0.75, 1)
        )
        assert np.isfinite(small["eval_loss"]) and small["eval_loss"] != whole["eval_loss"]


@pytest.mark.parametrize(
    ("recipe", "words", "message"),
    [
        ("finetune", ["model.init=null", "model.name=vit_tiny_patch16_224"], "not take 0.5 of train.image_scales"),
        ("coco-small", [], "train.image_scales does not apply to task=detection"),
        ("segment", ["model.init=null"], "train.image_scales does not apply to task=segmentation"),
    ],
)
def test_small_images_are_refused_before_any_data_is_read(recipe, words, message):
    with pytest.raises(UsageError, match=message):
        check_model(load_recipe(recipe, [*words, "data.path=nowhere", "train.image_scales=[0.5, 1]"]))


def test_small_images_are_refused_with_a_teachers_features(shards, finished_run, tmp_path):
    words = [f"distill.teacher={finished_run}", "distill.features=1", "train.image_scales=[0.5, 1]"]
    with pytest.raises(UsageError, match="needs images of one size"):
        check_model(small_recipe(shards, tmp_path, *words))


def test_a_sweep_checks_its_model_at_every_trials_scales(shards, cli, tmp_path):
    fixed = {"model.name": "vit_tiny_patch16_224", "data.image_size": 32, "data.path": str(shards)}
    sweep = {"recipe": {}, "set": fixed, "grid": {"train.image_scales": [[1], [0.5, 1]]}}
    (tmp_path / "sweep.yaml").write_text(json.dumps(sweep))
    status, _, error = cli("sweep", tmp_path / "sweep.yaml", "--dry-run")
    assert status == 2 and "does not take 0.5 of train.image_scales" in error
