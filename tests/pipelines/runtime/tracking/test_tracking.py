"""What MLflow shows of a run, and the model registry."""

import json
import shutil
from pathlib import Path

import pytest
import yaml
from making import small_recipe, train_here
from mlflow import MlflowClient

from pipelines.runtime.inputs.models import model_and_modes, with_pinned_models
from pipelines.runtime.tracking.client import open_client
from pipelines.runtime.tracking.links import run_link
from pipelines.runtime.tracking.results import benchmark_metrics
from pipelines.workflows.definition import load_workflow
from pipelines.workflows.ledger import Ledger


def run_id_of(run):
    return json.loads((run / "run.json").read_text())["mlflow_run_id"]


def test_a_run_has_its_dataset_its_gradient_norm_and_its_machines_load(finished_run, shards):
    client = MlflowClient(f"sqlite:///{finished_run.parent}/mlflow.db")
    run = client.get_run(run_id_of(finished_run))
    [used] = run.inputs.dataset_inputs
    assert (used.dataset.name, used.dataset.digest) == (shards.name, run.data.params["data.fingerprint"])
    metrics = run.data.metrics
    assert metrics["grad_norm"] > 0 and 0 < metrics["system/system_memory_usage_percentage"] < 100
    # MLflow's UI sorts its sections so, and puts the names without a slash last.
    first_charts = sorted(name for name in metrics if "/" in name)[:2]
    assert {name: metrics[name] for name in first_charts} == {"Overview/loss": metrics["loss"], "Overview/top1": 100}


def test_a_registered_model_is_found_by_its_alias_wherever_that_points(finished_run, shards, tmp_path, cli, caplog):
    storage = tmp_path / "runs"
    shutil.copytree(finished_run.parent, storage)
    first = small_recipe(shards, storage, "name=done", "train.epochs=4", "mlflow.register=colours@champion")
    stages = {"score": {"run": "evaluate", "model": "models:/colours@champion", "data": str(shards)}}
    (tmp_path / "flow.yaml").write_text(yaml.safe_dump({"stages": stages}))

    def found():
        _, out, error = cli("evaluate", "models:/colours@champion", "--data", shards, "--json")
        ledger = Ledger(load_workflow("flow.yaml"))
        [of_the_stage] = ledger.work_of(ledger.workflow.stages["score"]).fingerprints()["model"]
        started = with_pinned_models(small_recipe(shards, storage, "model.init=models:/colours@champion"))
        assert started.model.init == of_the_stage, error
        return of_the_stage, pytest.approx(json.loads(out)["eval_loss"], abs=1e-5)

    caplog.set_level("INFO", "pipelines")
    old = train_here(first)  # it had finished before
    new = train_here(small_recipe(shards, storage, "mlflow.register=colours@next"))
    assert f"/#/experiments/1/runs/{new['mlflow_run_id']}" in caplog.text
    assert f"Saved a checkpoint at step 12: {storage}/run/checkpoints/step-000000012" in caplog.text
    assert found() == (f"runs:/{old['mlflow_run_id']}", old["eval_loss"])

    status, out, _ = cli("train", storage / "run", "mlflow.register=colours@champion", "--json")
    assert status == 0 and json.loads(out)["registered"] == "models:/colours/2"
    train_here(first)  # repeating an old command does not take the alias back
    assert found() == (f"runs:/{new['mlflow_run_id']}", new["eval_loss"])

    moved = shutil.copytree(storage, storage.parent / "moved")
    files = open_client(f"sqlite:///{moved}/mlflow.db").get_model_version_download_uri("colours", "2")
    assert files.startswith(moved.as_uri()) and Path(files.removeprefix("file://"), "MLmodel").is_file()

    for model, cause in [("models:/colours@nobody", "not in the registry"), ("models:/colours", "NAME@ALIAS")]:
        status, _, error = cli("evaluate", model, "--data", shards)
        assert status == 2 and cause in error
    assert "must be NAME or NAME@alias" in cli("train", "mlflow.register=a/b")[2]


def test_an_alias_is_not_a_benchmarks_mode():
    assert model_and_modes("models:/a@champion") == ("models:/a@champion", "")
    assert model_and_modes("models:/a@champion@eager,onnx") == ("models:/a@champion", "@eager,onnx")
    assert model_and_modes("models:/a/3@eager") == ("models:/a/3", "@eager")


def test_metric_names_hold_no_paths():
    row = {"mode": "eager", "precision": "fp32", "batch": 1, "height": 8, "width": 8, "median_ms": 2.0}
    models = ["/home/me/runs/a", "s3://bucket/other/a/model", "models:/b/3", "couplformer_tiny,attention=full"]
    names = benchmark_metrics({"rows": [row | {"model": model} for model in models]})
    assert [name.partition("/")[0] for name in names] == ["a", "a-2", "b_3", "couplformer_tiny_attention_full"]


def test_a_link_to_a_server_hides_its_password():
    link = run_link("https://me:secret@mlflow.test/", "7", "abc")
    assert link == "https://***@mlflow.test/#/experiments/7/runs/abc?workflowType=machine_learning"
