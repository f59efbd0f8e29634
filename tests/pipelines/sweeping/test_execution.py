"""Sweeps on real Ray."""

import csv
import json
import os
import shutil
import subprocess

import pytest
from making import BIN, ROOT, class_folders, files_in, small_recipe, train_here
from mlflow import MlflowClient
from rescoring import assert_scores_are_the_models, distance, plain_scores

import couplformer


def sweep_command(file, *arguments, cwd):
    done = subprocess.run(
        [BIN / "couplformer", "sweep", file, *arguments, "--json"], cwd=cwd, capture_output=True, text=True
    )
    assert done.stdout, done.stderr
    return done, {row["trial"]: row for row in json.loads(done.stdout)["trials"]}


def mlflow_family(tmp_path, done):
    client, parent = MlflowClient(f"sqlite:///{tmp_path}/runs/mlflow.db"), json.loads(done.stdout)["mlflow_run_id"]
    parent = client.get_run(parent).info
    children = client.search_runs([parent.experiment_id], f"tags.mlflow.parentRunId = '{parent.run_id}'")
    assert len(client.search_runs([parent.experiment_id])) == len(children) + 1
    return parent.status, sorted((child.info.run_name, child.info.status) for child in children)


@pytest.mark.slow
def test_a_failed_trial_stops_no_other_and_only_it_runs_again(write, tmp_path, photos, shards, monkeypatch):
    """The user's attention lies in a folder that workers do not import from, and fails until it is mended."""
    mine = tmp_path / "mine.py"
    broken = "\n\nclass Mine(RowAttention):\n    def forward(self, x, mask):\n"
    broken += "        from huggingface_hub.constants import HF_HUB_CACHE\n"
    broken += "        assert not x.requires_grad or len(x) == 2, f'not mended, with {HF_HUB_CACHE}'\n"
    for name in ("HF_HOME", "HF_HUB_CACHE", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    mine.write_text(
        (ROOT / "examples/row_attention.py").read_text() + broken + "        return super().forward(x, mask)\n"
    )
    conditions = {"ours": {}, "theirs": {"model.attention": "mine:Mine"}, "last": {"model.heads": 1, "train.lr": 0.01}}
    shown = {"metrics": ["top1", "eval_loss"], "curves": ["eval_loss"], "speed_batch_size": 0}
    file = write(conditions=conditions, set={"ray.gpu": False}, report=shown)
    done, trials = sweep_command(file, cwd=tmp_path)
    assert done.returncode == 1 and [row["status"] for row in trials.values()] == ["finished", "failed", "finished"]
    users_cache = os.path.expanduser("~/.cache/huggingface/hub")  # a private Ray's own home folder is a scratch one
    assert f"not mended, with {users_cache}" in trials["theirs-seed=0"]["error"] and "Traceback" not in done.stderr
    assert mlflow_family(tmp_path, done) == (
        "FAILED",
        [("last-seed=0", "FINISHED"), ("ours-seed=0", "FINISHED"), ("theirs-seed=0", "FAILED")],
    )

    before = files_in(tmp_path / "runs/mine/ours-seed=0")
    mine.write_text(mine.read_text().replace("not x.requires_grad", "True"))
    done, trials = sweep_command(file, cwd=tmp_path)
    assert done.returncode == 0 and "Running 1 of 3 trials" in done.stderr
    assert files_in(tmp_path / "runs/mine/ours-seed=0") == before
    assert mlflow_family(tmp_path, done) == ("FINISHED", [(name, "FINISHED") for name in sorted(trials)])
    assert {"results.md", "results.csv", "results.png", "curves.png"} <= set(files_in(tmp_path / "runs/mine"))
    curves = list(csv.DictReader((tmp_path / "runs/mine/curves.csv").read_text().splitlines()))
    assert [float(row["epoch"]) for row in curves] == [1, 2] * 3
    assert [float(row["mean"]) for row in curves[1::2]] == [row["eval_loss"] for row in trials.values()]
    client = MlflowClient(f"sqlite:///{tmp_path}/runs/mlflow.db")
    tags = [client.get_run(row["mlflow_run_id"]).data.tags["condition"] for row in trials.values()]
    assert [tag.partition("-code=")[:2] for tag in tags] == [("ours", ""), ("theirs", "-code="), ("last", "")]

    # Each row's scores are those of its own model, which is the one that `train` makes from the same keys.
    monkeypatch.syspath_prepend(tmp_path)
    for name, row in trials.items():
        assert_scores_are_the_models(row, tmp_path / "runs/mine" / name, photos / "test")
    theirs = couplformer.load(tmp_path / "runs/mine/theirs-seed=0", trust_code=True)
    assert "Mine" in {type(module).__name__ for module in theirs.modules()}
    train_here(small_recipe(shards, tmp_path / "runs", "model.heads=1", "train.lr=0.01"))
    assert distance(tmp_path / "runs/mine/last-seed=0", tmp_path / "runs/run") < 1e-3
    assert distance(tmp_path / "runs/mine/ours-seed=0", tmp_path / "runs/run") > 1e-2


@pytest.mark.slow
@pytest.mark.e2e
def test_asha_ends_a_losing_ddp_trial_and_the_next_one_still_gets_its_cores(write, tmp_path, photos, monkeypatch):
    shutil.copy(ROOT / "examples/row_attention.py", tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    class_folders(tmp_path / "more/train", per_class=24, seed=4)
    shutil.copytree(photos / "test", tmp_path / "more/test")
    settings = {
        "ray.workers": 2,
        "ray.gpu": False,
        "data.path": str(tmp_path / "more"),
        "data.holdout": 0.7,  # ASHA needs more than a handful
        "model.attention": "row_attention:RowAttention",
    }
    conditions = {"good": {}, "bad": {"train.lr": 1e-9, "train.epochs": 5000}, "after": {"train.epochs": 1}}
    asha = {"metric": "eval_loss", "mode": "min", "reduction_factor": 2, "grace_epochs": 2}
    done, trials = sweep_command(write(set=settings, conditions=conditions, asha=asha, max_concurrent=1), cwd=tmp_path)
    assert done.returncode == 0 and [row["status"] for row in trials.values()] == [
        "finished",
        "stopped early",
        "finished",
    ]
    assert trials["bad-seed=0"]["steps"] < 2000 and trials["bad-seed=0"]["split"] == "val"
    assert json.loads((tmp_path / "runs/mine/good-seed=0/hardware.json").read_text())["workers"] == 2
    good, bad = (plain_scores(tmp_path / f"runs/mine/{name}-seed=0", photos / "test") for name in ("good", "bad"))
    assert trials["good-seed=0"]["test_top1"] == 100
    assert good["top1"] == 100 and good["eval_loss"] < bad["eval_loss"]  # the stopped trial has a model too
