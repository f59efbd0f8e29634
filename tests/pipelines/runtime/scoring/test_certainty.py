"""Intervals, the score on test, and operating points, through the commands."""

import csv
import json

import numpy as np
import pytest
import torch
from making import class_folders, picture, small_recipe, train_here

import couplformer
from data_prep.dataset import PreparedSet
from data_prep.files import Location
from pipelines.runtime.errors import UsageError
from pipelines.runtime.training.plan import make_plan

SHADES = {"crack": (120, 100, 100), "dent": (100, 100, 120), "good": (100, 100, 100)}


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    """Three classes that overlap, so that a threshold matters."""
    root = tmp_path_factory.mktemp("parts")
    random = np.random.default_rng(0)
    for split in ("train", "val", "test"):
        for name, colour in SHADES.items():
            (root / split / name).mkdir(parents=True)
            for number in range(16):
                image = picture(colour + random.normal(0, 9, 3), seed=random.integers(1 << 30))
                image.save(root / split / name / f"{number}.png")
    return root


@pytest.fixture(scope="module")
def flagger(parts, tmp_path_factory):
    storage = tmp_path_factory.mktemp("storage")
    train_here(small_recipe(parts, storage, "train.epochs=4", "train.negative_class=good", "train.target_recall=0.95"))
    return storage / "run"


def test_a_target_recall_is_reached_on_val_and_the_summary_leads_with_test(flagger, cli):
    status, out, error = cli("train", flagger)
    assert status == 0, error
    first, second = out.splitlines()[:2]
    assert "(test)" in first and "% [" in first and second.startswith("Flagging any class but good: recall")
    result = json.loads((flagger / "result.json").read_text())
    assert result["split"] == "val" and result["recall"] >= 0.95
    for scores in (result, result["test"]):
        assert scores["threshold"] == result["threshold"] and scores["class_counts"] == dict.fromkeys(SHADES, 16)
        assert all(low <= scores[name] <= high for name, (low, high) in scores["intervals"].items())
        assert {"top1", "macro_f1", "recall", "false_positive_rate"} <= scores["intervals"].keys()
    rows = {row["target"]: row for row in csv.DictReader((flagger / "review/thresholds.csv").read_text().splitlines())}
    assert float(rows["recall 0.95"]["threshold"]) == result["threshold"]
    assert (flagger / "review/thresholds.png").is_file()


def test_predict_flags_the_images_that_the_score_counted(flagger, parts, cli):
    test = json.loads((flagger / "result.json").read_text())["test"]
    answers = json.loads(cli("predict", flagger, parts / "test/good", "--json")[1])
    assert np.mean([row["label"] != "good" for row in answers]) == test["false_positive_rate"]


def test_a_student_keeps_its_teachers_threshold(flagger, tmp_path):
    [shards] = (flagger.parent / ".data").glob("*/manifest.json")

    def student(*words):
        recipe = small_recipe(shards.parent, tmp_path, f"distill.teacher={flagger}", *words)
        return make_plan(recipe, Location.of(tmp_path), PreparedSet(shards.parent)).config

    logits = 0.02 * torch.randn(200, 3, generator=torch.Generator().manual_seed(0))
    expected = couplformer.load(flagger).config.decide(logits)
    assert not torch.equal(expected, logits.argmax(1))
    assert torch.equal(student().decide(logits), expected)
    assert torch.equal(student("distill.labels=0").decide(logits), expected)
    assert torch.equal(student("train.threshold=true").decide(logits), expected)  # as the recipe `finetune` has it
    assert student("train.threshold=false").threshold is None


def test_a_class_that_is_absent_has_a_count_and_no_recall(finished_run, cli, tmp_path):
    two = class_folders(tmp_path / "two", classes=["blue", "red"], seed=5)
    scores = json.loads(cli("evaluate", finished_run, "--data", two, "--json")[1])
    assert scores["class_counts"] == {"blue": 4, "green": 0, "red": 4} and "recall/green" not in scores
    assert scores["top1"] == 100 and scores["intervals"]["top1"][0] < 70


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train.target_recall=0.9", "needs train.negative_class"),
        ("train.negative_class=fine", "none of the classes"),
        ("train.negative_class=red train.target_precision=0.9", "must not be done on test"),
        ("train.target_recall=0.9 train.threshold=0.3", "only one of"),
    ],
)
def test_an_operating_point_that_cannot_be_had_is_refused(shards, tmp_path, words, message):
    with pytest.raises(UsageError, match=message):
        make_plan(small_recipe(shards, tmp_path, *words.split()), Location.of(tmp_path), PreparedSet(shards))
