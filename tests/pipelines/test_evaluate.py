"""`couplformer evaluate`."""

import json

import pytest
from making import class_folders


def test_evaluate_repeats_the_runs_own_figures(cli, finished_run, shards):
    result = json.loads((finished_run / "result.json").read_text())
    for model in (finished_run, finished_run / "model", f"runs:/{result['mlflow_run_id']}"):
        _, out, _ = cli("evaluate", model, "--data", shards, "--storage", finished_run.parent, "--json")
        for key in ("top1", "top5", "count", "eval_loss"):
            assert json.loads(out)[key] == pytest.approx(result[key], rel=1e-5)


def test_evaluate_matches_classes_by_name(cli, finished_run, tmp_path):
    some = class_folders(tmp_path / "some", classes=["green", "red"])
    scores = json.loads(cli("evaluate", finished_run, "--data", some, "--json")[1])
    assert (scores["top1"], scores["count"]) == (100, 8)
    status, _, error = cli(
        "evaluate", finished_run, "--data", class_folders(tmp_path / "other", classes=["red", "teal"])
    )
    assert status == 2 and "'teal'" in error
