"""A model on data of another depth or pixel range works, or is refused with the cause."""

import numpy as np
import pyarrow.parquet as pq
import pytest
from deep_images import deep_set
from making import small_recipe, train_here
from PIL import Image

from data_prep.preparation import PrepareOptions, prepare
from pipelines.runtime.errors import UsageError
from pipelines.runtime.scoring import locality
from pipelines.runtime.training.plan import check_model

BRIEF = "train.max_steps=1"


@pytest.fixture(scope="module")
def grey(tmp_path_factory):
    """A folder with a deep grey set, a run at `full` depth, and one on its images in `eight` bits."""
    root = tmp_path_factory.mktemp("grey")
    train_here(small_recipe(deep_set(root, 1), root, BRIEF, "name=full", "model.stem=whitened"))
    prepare(root / "source", root / "pictures", PrepareOptions(pixel_range=(0, 5000)))
    train_here(small_recipe(root / "pictures", root, BRIEF, "name=eight", "data.fit=pad"))
    return root


@pytest.mark.parametrize("dtype", ["uint16", "float32"])
def test_an_8_bit_model_refuses_a_set_of_deep_colours(finished_run, cli, tmp_path, dtype):
    data = deep_set(tmp_path, 3, dtype)
    for words in (["evaluate", finished_run, "--data", data], ["predict", finished_run, data, "--out", "a.parquet"]):
        status, _, error = cli(*words)
        assert status == 2 and "the model takes 8-bit RGB" in error and "--depth 8" in error


def test_an_8_bit_model_gives_a_deep_grey_set_the_answers_of_its_own(grey, cli):
    scores = []
    for name in ("set", "pictures"):
        status, _, error = cli("predict", grey / "eight", grey / name, "--out", f"{name}.parquet")
        assert status == 0, error
        scores.append({row["image"]: row["score"] for row in pq.read_table(f"{name}.parquet").to_pylist()})
    assert scores[0] == pytest.approx(scores[1], abs=1e-6)


def test_a_model_of_photographs_is_not_shown_a_12_bit_set_as_nearly_black(grey, finished_run, cli):
    status, _, error = cli("predict", finished_run, grey / "set", "--out", "a.parquet")
    assert status == 2 and "no pixel range" in error and "--depth 8" in error


def test_analyze_reads_the_picture_for_each_model(grey, cli, monkeypatch):
    given = []
    usual = locality.analyse
    monkeypatch.setattr(locality, "analyse", lambda *arguments: given.append(arguments[-1]) or usual(*arguments))
    picture = ["--picture", grey / "source/val/red/9.tif", "--no-mlflow"]
    status, _, error = cli("analyze", grey / "full", grey / "eight", "--data", grey / "set", "--out", "out", *picture)
    assert status == 0, error
    assert given[0].dtype == np.uint16 and isinstance(given[1], Image.Image)


def test_a_whitened_stem_starts_from_a_run_on_the_same_deep_data(grey, tmp_path):
    recipe = small_recipe(grey / "set", tmp_path, BRIEF, f"model.init={grey / 'full'}")
    check_model(recipe)
    assert train_here(recipe)["steps"] == 1


def test_a_teacher_of_five_bands_is_refused_before_its_features_are_tried(shards, tmp_path):
    train_here(small_recipe(deep_set(tmp_path, 5), tmp_path, BRIEF))
    with pytest.raises(UsageError, match="the teacher was trained at full depth"):
        check_model(small_recipe(shards, tmp_path, "name=b", f"distill.teacher={tmp_path}/run", "distill.features=1"))


def test_a_teacher_needs_images_that_were_scaled_as_its_own_were(grey, tmp_path):
    prepare(grey / "source", tmp_path / "brighter", PrepareOptions(pixel_range=(0, 2000)))
    teacher = f"distill.teacher={grey / 'eight'}"
    with pytest.raises(UsageError, match=r"from 0 to 2000, unlike the teacher's data.*--pixel-range 0(\.0)? 5000"):
        train_here(small_recipe(tmp_path / "brighter", tmp_path, BRIEF, teacher))
    with pytest.raises(UsageError, match=r"only 8-bit RGB images.*--pixel-range 0(\.0)? 5000"):
        train_here(small_recipe(grey / "set", tmp_path, BRIEF, teacher))
    assert train_here(small_recipe(grey / "pictures", tmp_path, BRIEF, teacher))["steps"] == 1
