"""Which of two models is better: `evaluate OLD NEW`, `--more` and `runs`."""

import csv
import json
import shutil

import pytest
from making import class_folders, picture, small_recipe, train_here

from pipelines.runtime.training import driver
from pipelines.runtime.training.worker import train_worker


@pytest.fixture(scope="module")
def misled(photos, finished_run, tmp_path_factory):
    """A model that was taught to take blue for red and red for blue, on some of the other's test images too."""
    root = tmp_path_factory.mktemp("misled")
    for name, label in (("blue", "red"), ("red", "blue"), ("green", "green")):
        shutil.copytree(photos / "train" / name, root / "photos/train" / label)
    shutil.copy(photos / "test/green/0.png", root / "photos/train/green/leaked.png")
    class_folders(root / "photos/test", per_class=2, seed=9)
    train_here(small_recipe(root / "photos", root / "runs", "name=misled", "train.epochs=4"))
    return root / "runs/misled"


def test_two_models_are_scored_on_what_neither_has_seen(misled, finished_run, shards, cli, tmp_path):
    status, out, error = cli("evaluate", misled, finished_run, "--data", shards, "--review", "review", "--json")
    assert status == 0, error
    found = json.loads(out)
    old, new = found["models"]
    assert (found["count"], found["left_out"], old["count"], new["count"]) == (14, 1, 14, 14)
    gain = new["differences"]["top1"]
    assert 0 < gain["low"] < gain["value"] == pytest.approx(new["top1"] - old["top1"])
    assert len(new["fixed"]) == 10 and not new["broken"] and not any("green" in name for name in new["fixed"])
    listed = csv.DictReader((tmp_path / "review/changes.csv").read_text().splitlines())
    assert [row["image"] for row in listed] == new["fixed"]

    out = cli("evaluate", finished_run, misled, "--data", shards)[1]
    assert "misled is worse than done by top-1" in out and "10 images broken" in out
    status, _, error = cli("evaluate", misled, finished_run, "--data", shards, "--split", "train")
    assert status == 2 and "trained on by one of the models" in error


def test_more_says_what_changed_and_scores_its_start_and_runs_keeps_the_two_apart(misled, cli, monkeypatch):
    monkeypatch.setattr(driver, "launch_workers", lambda _, __, plan, step: train_worker(plan, step, "cpu", 1))
    folder = misled.parent.parent / "photos/train/green"
    (folder / "leaked.png").unlink()
    for number in range(2):
        picture((30, 200, 30), seed=70 + number).save(folder / f"new{number}.png")
    status, out, error = cli("train", misled, "--more", 1)
    assert status == 0, error
    assert "2 of the 50 training images are new to it, and 1 of its own are gone" in error
    assert "misled-more1 minus misled" in out
    out = cli("runs", "--storage", misled.parent)[1]
    assert out.count("| run ") == 2 and "compare only within one" in out
