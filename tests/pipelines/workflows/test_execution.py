"""Workflows on real Ray."""

import json
import os
import shutil
import subprocess

import psutil
import pytest
import yaml
from making import BIN, ROOT, small_recipe, train_here
from mlflow import MlflowClient
from rescoring import assert_scores_are_the_models, distance
from servers import Watcher
from workflow_parts import SCORE, TINY, TRAIN


@pytest.mark.slow
@pytest.mark.e2e
def test_on_ray_a_failure_stops_only_its_dependants_and_a_second_run_does_the_rest(write, photos, tmp_path):
    study = {"recipe": "quickstart", "grid": {"train.lr": [1e-4, 5e-3]}, "report": {"metrics": ["eval_loss"]}}
    study |= {"sample": {"train.weight_decay": {"uniform": [0, 1]}}, "search": "optuna"}
    study |= {"random_samples": 1, "samples": 2}
    (tmp_path / "s.yaml").write_text(yaml.safe_dump(study | {"max_concurrent": 1}))
    stages = {
        "model": TRAIN | {"train.batch_size": 99},
        "score": SCORE,
        "study": {"run": "sweep", "sweep": "s.yaml", "data.path": "${data}", "data.holdout": 0.25},
        "best": SCORE | {"model": "${study.best}"},
    }
    shared = {key: value for key, value in TINY.items() if key != "train.lr"}
    file = write({"ray": {"workers": 1, "cpus_per_worker": 1, "gpu": False}, "set": shared}, **stages)
    client = MlflowClient(f"sqlite:///{(tmp_path / 'tracking.db')}")

    def command(*words):
        words = [BIN / "couplformer", "workflow", file, f"mlflow.uri={client.tracking_uri}", *words, "--json"]
        done = subprocess.run(words, capture_output=True, text=True)
        assert done.stdout and "Traceback" not in done.stderr, done.stderr
        result = json.loads(done.stdout)
        return done, client.get_run(result["mlflow_run_id"]).info, [row["status"] for row in result["stages"]]

    def children(parent):
        runs = client.search_runs([parent.experiment_id], f"tags.mlflow.parentRunId = '{parent.run_id}'")
        return {run.info.run_name.split("-")[0]: run.info for run in runs}

    done, parent, states = command()
    assert (done.returncode, parent.status) == (1, "FAILED") and "larger than the 48 training images" in done.stderr
    assert states == ["done", "failed", "skipped", "done", "done"]
    assert done.stderr.index("[study] started") < done.stderr.index("[model] failed")  # side by side

    done, again, states = command("stages.model.train.batch_size=8")
    assert (done.returncode, again.status, again.run_id) == (0, "FINISHED", parent.run_id)
    assert states == ["cached", "done", "done", "cached", "cached"]
    assert {name: run.status for name, run in children(parent).items()} == dict.fromkeys(["data", *stages], "FINISHED")
    assert set(children(children(parent)["study"])) == {"lr=0.0001", "lr=0.005"}

    rows = {row["stage"]: row for row in json.loads(done.stdout)["stages"]}
    assert_scores_are_the_models(rows["score"]["value"], rows["model"]["folder"], photos / "test")
    trials, [proposed] = (rows["study"]["value"][key] for key in ("trials", "proposed"))
    assert [trial["train.weight_decay"] == proposed["train.weight_decay"] for trial in trials] == [0, 0, 1, 1]
    idle, learnt = (min(trial["eval_loss"] for trial in trials[start::2]) for start in (0, 1))
    assert rows["best"]["value"]["eval_loss"] == pytest.approx(learnt, abs=1e-4) and learnt < idle - 0.1

    done, _, states = command("stages.model.train.batch_size=8")
    assert states == ["cached"] * 5 and "Starting Ray" not in done.stderr


@pytest.mark.slow
@pytest.mark.faults
def test_a_stopped_workflow_saves_its_training_and_continues(write, shards, tmp_path, monkeypatch):
    shutil.copy(ROOT / "tests/support/paced.py", tmp_path)
    (pace := tmp_path / "pace").touch()
    slow = {"model.attention": "paced:Paced", "train.batch_size": 2, "train.epochs": 4, "train.log_every": 1}
    file = write({"ray": {"workers": 1, "gpu": False}}, model=TRAIN | slow)
    command = [BIN / "couplformer", "workflow", file, f"data.path={shards}"]
    process = psutil.Popen(
        command, cwd=tmp_path, env=os.environ | {"PACE": str(pace)}, stderr=subprocess.PIPE, text=True
    )
    watcher = Watcher(process)
    watcher.until(lambda: any(tmp_path.glob("runs/mine/model-*/journal/*")) or process.poll() is not None)
    process.terminate()
    assert "Saving a checkpoint first" in process.communicate()[1] and process.returncode == 130
    assert watcher.survivors() == []
    client = MlflowClient(f"sqlite:///{tmp_path}/runs/mlflow.db")

    def statuses():
        return {run.info.run_name.split("-")[0]: run.info.status for run in client.search_runs(["1"])}

    assert statuses() == {"mine": "KILLED", "data": "FINISHED", "model": "KILLED"}
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and "[model] Continuing from step" in done.stderr
    assert statuses() == dict.fromkeys(["mine", "data", "model"], "FINISHED")

    monkeypatch.syspath_prepend(tmp_path)
    train_here(small_recipe(shards, tmp_path / "runs", *(f"{key}={value}" for key, value in slow.items())))
    assert distance(next(tmp_path.glob("runs/mine/model-*")), tmp_path / "runs/run") < 1e-3  # as if never stopped
