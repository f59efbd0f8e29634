import json
import shutil

import pyarrow.parquet as pq
import pytest
from making import ROOT, small_recipe, train_here
from mlflow import MlflowClient
from PIL import Image

import couplformer


@pytest.fixture
def storage(finished_run, tmp_path):
    return shutil.copytree(finished_run.parent, tmp_path / "storage")


def test_two_models_side_by_side_and_tracking_during_training(cli, storage, shards, tmp_path):
    tracked = train_here(small_recipe(shards, storage, "name=full $x$", "model.attention=full", "analysis.track=true"))
    status, out, _ = cli("analyze", storage / "done", storage / "full $x$", "--data", shards, "--out", "out", "--json")
    assert status == 0 and json.loads(out)["models"][1]["min_mad"] == pytest.approx(tracked["min_mad"], rel=1e-4)
    rows = pq.read_table(tmp_path / "out/locality.parquet").to_pylist()
    assert [(row["model"], row["layer"], row["head"]) for row in rows[7:9]] == [("done", 2, 4), ("full $x$", 1, 1)]
    assert len(rows) == 16 and all(0 < row["mad"] < 1 and row["images"] == 15 for row in rows)
    assert all(Image.open(tmp_path / f"out/{name}.png").width == 990 for name in ("depth", "maps", "factors", "query"))

    client, run_id = MlflowClient(f"sqlite:///{storage}/mlflow.db"), tracked["mlflow_run_id"]
    assert len(client.list_artifacts(run_id, "analysis")) == 5
    assert [metric.step for metric in client.get_metric_history(run_id, "mad/layer_02")] == [6, 12]


def test_another_resolution(cli, finished_run, shards, tmp_path):
    cli("analyze", finished_run, "--data", shards, "--out", "out", "--size", 70, 90, "--images", 2, "--no-mlflow")
    row = pq.read_table(tmp_path / "out/locality.parquet").to_pylist()[0]
    assert (row["grid_height"], row["grid_width"], row["images"]) == (18, 23, 2)


def test_a_users_attention_trains_and_is_loaded_only_with_trust(cli, storage, shards, tmp_path, monkeypatch):
    shutil.copy(ROOT / "examples/row_attention.py", tmp_path / "mine.py")
    monkeypatch.syspath_prepend(tmp_path)
    assert train_here(small_recipe(shards, storage, "model.attention=mine:RowAttention"))["count"] == 15
    (tmp_path / "mine.py").unlink()
    run = storage / "run"
    commands = [
        ["analyze", run, "--data", shards, "--out", "out"],
        ["benchmark", run, "--modes", "eager", "--repeats", 1, "--no-memory"],
        ["evaluate", run, "--data", shards],
    ]
    for command in commands:
        status, _, error = cli(*command)
        assert status == 2 and "--trust-code" in error
    assert [cli(*command, "--trust-code")[0] for command in commands] == [0, 0, 0]
    assert type(couplformer.load(run, trust_code=True).stages[0].blocks[0].attn).__name__ == "RowAttention"
