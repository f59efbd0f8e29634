"""Whole runs with real shards and MLflow, and their worker in this process."""

import getpass
import json
import shutil

import pytest
import torch
from making import class_folders, files_in, small_recipe, train_here, weights
from mlflow import MlflowClient

import couplformer
from data_prep.files import Location
from pipelines.runtime.cluster.faults import WorkerLostError
from pipelines.runtime.config.loading import load_recipe
from pipelines.runtime.errors import UsageError
from pipelines.runtime.storage import lease
from pipelines.runtime.storage.run_folder import Checkpoints
from pipelines.runtime.tracking.client import open_client
from pipelines.runtime.training.driver import run_training
from pipelines.runtime.training.worker import train_worker

NOISY = ["model.drop_path_rate=0.2", "augment.crop=true", "train.log_every=1", "train.checkpoint_minutes=0"]


@pytest.fixture
def storage(finished_run, tmp_path, monkeypatch):
    """Empty storage, with a tracking database whose schema already exists."""
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{finished_run.parent}/mlflow.db")
    return tmp_path / "storage"


def tracked(run, database):
    client = MlflowClient(f"sqlite:///{database.parent}/mlflow.db")
    return client, client.get_run(json.loads((run / "run.json").read_text())["mlflow_run_id"])


def interrupt(recipe, monkeypatch, at_step):
    save = Checkpoints.save

    def failing(self, step, *arguments):
        if step == at_step:
            raise KeyboardInterrupt
        save(self, step, *arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Checkpoints, "save", failing)
        train_here(recipe)


def test_a_finished_run_has_its_files_and_its_mlflow_record(finished_run):
    result = json.loads((finished_run / "result.json").read_text())
    assert (result["top1"], result["top5"], result["count"]) == (100, 100, 15)
    assert Checkpoints(Location.of(finished_run / "checkpoints")).steps() == [12, 18, 24]

    client, run = tracked(finished_run, finished_run)
    assert (run.info.run_id, run.info.run_name, run.info.status) == (result["mlflow_run_id"], "done", "FINISHED")
    assert {"loss", "lr", "top1", "top5", "images_per_second", "data_wait_share", "peak_memory_mib"} <= set(
        run.data.metrics
    )
    assert run.data.params["model.merge"] == "pool" and len(run.data.params["data.fingerprint"]) == 16
    tags = run.data.tags
    assert (tags["owner"], tags["code.version"], tags["hardware.device"]) == ("007", couplformer.__version__, "cpu")
    assert tags["checkpoint.latest"] == str(finished_run / "checkpoints" / "step-000000024")
    assert {"recipe.yaml", "result.json"} <= {file.path for file in client.list_artifacts(run.info.run_id)}
    assert str(finished_run.parent) in run.info.artifact_uri

    [model] = client.search_logged_models([run.info.experiment_id], f"source_run_id = '{run.info.run_id}'")
    assert (model.status, model.params["model.merge"]) == ("READY", "pool")
    assert [output.model_id for output in run.outputs.model_outputs] == [model.model_id]
    assert {metric.key: metric.value for metric in model.metrics}["test/top1"] == run.data.metrics["test/top1"] == 100
    assert "val/top1" not in run.data.metrics and run.info.user_id == tags["mlflow.user"] == getpass.getuser()


def test_a_finished_run_is_left_as_it_is(finished_run):
    before = files_in(finished_run)
    result = train_here(load_recipe(str(finished_run / "recipe.yaml"), ["ray.workers=1"]))
    assert result["count"] == 15 and files_in(finished_run) == before


def test_a_changed_recipe_or_changed_data_is_refused_with_the_difference(finished_run, shards, tmp_path):
    with pytest.raises(UsageError, match="train.epochs: 4 -> 2"):
        train_here(small_recipe(shards, finished_run.parent, "name=done"))
    with pytest.raises(UsageError, match="the data's fingerprint"):
        train_here(small_recipe(class_folders(tmp_path / "other"), finished_run.parent, "name=done", "train.epochs=4"))
    moved = shutil.copytree(shards, tmp_path / "moved")
    assert train_here(small_recipe(moved, finished_run.parent, "name=done", "train.epochs=4"))["count"] == 15


def test_an_interrupted_run_continues_exactly_past_a_damaged_checkpoint(
    finished_run, shards, storage, monkeypatch, caplog
):
    train_here(small_recipe(shards, storage, "name=straight", *NOISY))
    interrupt(small_recipe(shards, storage, *NOISY), monkeypatch, at_step=10)
    assert tracked(storage / "run", finished_run)[1].info.status == "KILLED"
    with pytest.raises(couplformer.CouplformerError, match="no model yet"):
        couplformer.load(storage / "run")

    (storage / "run/checkpoints/step-000000009/state.safetensors").write_bytes(b"damaged")
    train_here(small_recipe(shards, storage, *NOISY, "train.keep_checkpoints=2"))
    assert "step-000000009 fails its checksum; falling back" in caplog.text
    torch.testing.assert_close(weights(storage / "run"), weights(storage / "straight"), rtol=0, atol=0)
    client, run = tracked(storage / "run", finished_run)
    assert run.info.status == "FINISHED"
    assert [metric.step for metric in client.get_metric_history(run.info.run_id, "loss")] == list(range(1, 13))


def test_a_second_process_is_refused_and_a_dead_ones_lease_expires(shards, storage):
    folder = Location.of(storage / "run")
    with lease.hold(folder):
        with pytest.raises(UsageError, match="is in use by process"):
            train_here(small_recipe(shards, storage))
        held = (folder / "lease.json").read_json()
    for change, is_alive in [
        ({"started": 0}, False),
        ({"host": "other"}, True),
        ({"host": "other", "renewed": held["renewed"] - lease.EXPIRY_SECONDS}, False),
    ]:
        (folder / "lease.json").write_json(held | change)
        assert (lease.holder(folder) is not None) == is_alive


def test_any_timm_classifier_trains_and_loads(shards, storage):
    overrides = [
        f"data.path={shards}",
        f"storage={storage}",
        "name=run",
        "model.name=test_resnet",
        "data.image_size=32",
    ]
    result = train_here(load_recipe("quickstart", [*overrides, "train.batch_size=8", "train.max_steps=3"]))
    assert result["steps"] == 3 and couplformer.load(storage / "run")(torch.zeros(1, 3, 32, 32)).shape == (1, 3)


def test_a_source_is_prepared_once_and_again_when_it_changes(tmp_path):
    from pipelines.runtime.inputs.data import open_data

    source, storage = class_folders(tmp_path / "source"), Location.of(tmp_path / "storage")
    first = open_data(str(source), storage).folder
    written = (first / "manifest.json").path.stat().st_mtime_ns
    assert (
        open_data(str(source), storage).folder == first and (first / "manifest.json").path.stat().st_mtime_ns == written
    )
    (source / "red" / "0.png").unlink()
    assert open_data(str(source), storage).folder != first


def test_evaluate_repeats_a_run_that_held_out_part_of_an_unsplit_folder(storage, tmp_path, cli):
    source = class_folders(tmp_path / "source", 8)
    result = train_here(small_recipe(source, storage, "data.holdout=0.25"))
    scores = json.loads(cli("evaluate", storage / "run", "--data", source, "--storage", storage, "--json")[1])
    assert (scores["split"], scores["count"]) == ("val", result["count"])
    assert scores["eval_loss"] == pytest.approx(result["eval_loss"], abs=1e-5)


def test_copied_storage_keeps_its_artifacts_to_itself(finished_run, shards, tmp_path):
    copy, before = shutil.copytree(finished_run.parent, tmp_path / "copy"), files_in(finished_run.parent)
    train_here(small_recipe(shards, copy))
    assert files_in(finished_run.parent) == before
    for name in ("done", "run"):
        assert str(copy) in tracked(copy / name, copy / name)[1].info.artifact_uri


def test_a_run_on_s3_continues_and_is_evaluated_from_there(photos, storage, bucket, monkeypatch, cli):
    recipe = small_recipe(photos, f"{bucket}/runs", "data.loader_workers=0")
    interrupt(recipe, monkeypatch, at_step=12)
    assert Checkpoints(Location.of(f"{bucket}/runs/run/checkpoints")).steps() == [6]
    result = train_here(recipe)
    out = cli("evaluate", f"{bucket}/runs/run", "--data", photos, "--storage", f"{bucket}/runs", "--json")[1]
    assert json.loads(out)["eval_loss"] == pytest.approx(result["eval_loss"], rel=1e-5)


def test_a_name_that_looks_like_a_number_is_read_back_as_text(shards, storage):
    recipe = small_recipe(shards, storage, "name=1e-3", "mlflow.tags.lr=3e-4")
    assert train_here(recipe) == train_here(recipe)
    assert load_recipe(str(storage / "1e-3/recipe.yaml")).mlflow.tags == {"lr": "3e-4"}


def test_a_run_from_before_a_models_argument_existed_is_still_the_same_run(finished_run, shards, storage):
    file = shutil.copytree(finished_run, storage / "run") / "recipe.yaml"
    file.write_text(older := file.read_text().replace("  value_conv: 0\n", ""))
    assert "value_conv" not in older and train_here(small_recipe(shards, storage, "train.epochs=4"))["count"] == 15
    with pytest.raises(UsageError, match="model.value_conv: 0 -> 3"):
        train_here(small_recipe(shards, storage, "train.epochs=4", "model.value_conv=3"))


def test_a_run_continues_after_the_model_that_it_started_from_has_moved_or_gone(
    finished_run, shards, storage, monkeypatch
):
    def recipe(start, *more):
        return small_recipe(shards, storage, f"model.init={storage / start}", "train.epochs=4", *more)

    shutil.copytree(finished_run / "model", storage / "start")
    train_here(recipe("start", "name=straight"))
    with monkeypatch.context() as patch:
        interrupt(recipe("start"), patch, at_step=12)
    (storage / "start").rename(storage / "moved")
    for start, step in (("start", 18), ("moved", 24)):
        with monkeypatch.context() as patch:
            interrupt(recipe(start), patch, at_step=step)
    shutil.rmtree(storage / "moved")
    train_here(recipe("moved"))
    torch.testing.assert_close(weights(storage / "run"), weights(storage / "straight"), rtol=0, atol=0)
    with pytest.raises(UsageError, match="model.init: "):
        train_here(recipe("straight"))


def test_a_model_to_start_from_is_looked_for_in_the_recipes_store(finished_run, shards, tmp_path, cli):
    model = "runs:/" + json.loads((finished_run / "result.json").read_text())["mlflow_run_id"]
    uri = f"sqlite:///{finished_run.parent}/mlflow.db"
    assert train_here(small_recipe(shards, tmp_path, f"model.init={model}", f"mlflow.uri={uri}"))["count"] == 15
    status, _, error = cli("evaluate", model, "--data", shards)
    assert status == 2 and "--mlflow-uri" in error
    assert cli("evaluate", model, "--data", shards, "--mlflow-uri", uri)[0] == 0


def test_another_experiments_artifacts_are_left_where_they_are(finished_run, tmp_path):
    copy, theirs = shutil.copytree(finished_run.parent, tmp_path / "copy"), (tmp_path / "other/mlartifacts").as_uri()
    client = MlflowClient(uri := f"sqlite:///{copy}/mlflow.db")
    run_id = client.create_run(client.create_experiment("theirs", theirs)).info.run_id
    assert open_client(uri).get_run(run_id).info.artifact_uri.startswith(theirs)


def test_only_losses_with_no_checkpoint_between_them_add_up(shards, storage, monkeypatch):
    starts = []

    def launcher(plan, step):
        starts.append(step)
        if len(starts) == 1:
            raise WorkerLostError("at once")
        return train_worker(plan, step, "cpu", 1)

    def lost_once(self, step, *arguments, save=Checkpoints.save):
        save(self, step, *arguments)
        if step == 6:
            raise WorkerLostError("after an epoch")

    monkeypatch.setattr(Checkpoints, "save", lost_once)
    assert run_training(small_recipe(shards, storage, "ray.max_failures=1"), launcher)["steps"] == 12
    assert starts == [0, 0, 6]
