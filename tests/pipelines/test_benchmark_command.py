"""What `couplformer benchmark` records in MLflow."""

import json

from mlflow import MlflowClient


def test_a_benchmark_of_a_run_is_recorded_under_it(cli, finished_run, tmp_path):
    options = ["--modes", "eager", "--repeats", "1", "--no-memory", "--device", "cpu", "--out", "speed", "--json"]
    result = json.loads(cli("benchmark", finished_run, "test_resnet", *options)[1])
    assert [(row["model"], row["height"]) for row in result["rows"]] == [(str(finished_run), 16), ("test_resnet", 16)]
    client = MlflowClient(f"sqlite:///{finished_run.parent}/mlflow.db")
    run, parent = client.get_run(result["mlflow_run_id"]), json.loads((finished_run / "run.json").read_text())
    assert (run.info.status, run.data.tags["mlflow.parentRunId"]) == ("FINISHED", parent["mlflow_run_id"])
    assert run.data.metrics["test_resnet/eager-fp32/8x16x16/median_ms"] == result["rows"][1]["median_ms"]
    assert {file.path for file in client.list_artifacts(run.info.run_id)} == {
        f.name for f in (tmp_path / "speed").iterdir()
    }
    trained = client.get_run(parent["mlflow_run_id"]).data
    speeds = {key: value for key, value in trained.metrics.items() if key.startswith("speed/")}
    assert speeds == {
        f"speed/eager-fp32/8x16x16/{key}": result["rows"][0][key]
        for key in ("median_ms", "p95_ms", "images_per_second")
    }
    files = client.list_artifacts(parent["mlflow_run_id"], f"benchmark-{trained.tags['benchmark.latest'][:8]}")
    assert [file.path.rpartition("/")[2] for file in files] == ["benchmark.json", "benchmark.md"]


def test_a_benchmark_of_a_run_from_another_store_is_recorded_on_its_own(cli, finished_run, tmp_path):
    client = MlflowClient(uri := f"sqlite:///{tmp_path}/other.db")
    options = ["--modes", "eager", "--repeats", "1", "--no-memory", "--device", "cpu", "--mlflow-uri", uri, "--json"]
    run = client.get_run(json.loads(cli("benchmark", finished_run, *options)[1])["mlflow_run_id"])
    assert run.info.status == "FINISHED" and "mlflow.parentRunId" not in run.data.tags
