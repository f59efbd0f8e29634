"""What a run does about a full disk, a kill, a NaN and files that are not what they claim, without Ray."""

import hashlib
import json
import os
import pickle
import shutil
import subprocess
import sys

import pytest
import torch
from making import ROOT, small_recipe, train_here, weights
from mlflow import MlflowClient
from servers import can_unshare, with_tmpfs

import couplformer
from data_prep.files import Location
from pipelines.runtime.errors import RunFailedError
from pipelines.runtime.storage import lease
from pipelines.runtime.storage.run_folder import RunFolder
from pipelines.runtime.training.reporter import RunReporter

FULL_DISK = """
import contextlib, logging, pathlib, shutil, sys
from making import small_recipe, train_here
from pipelines.runtime.storage.run_folder import Checkpoints
shards, disk, copy = map(pathlib.Path, sys.argv[1:])
save = Checkpoints.save
def crowded(self, step, *rest):
    if step == 12:
        with contextlib.suppress(OSError):
            (disk / "filler").write_bytes(bytes(1 << 21))
    save(self, step, *rest)
Checkpoints.save = crowded
try:
    train_here(small_recipe(shards, disk))
finally:
    shutil.copytree(disk / "run", copy / "run")
"""
KILL = """
import os, sys
from making import small_recipe, train_here
from data_prep.files import Location
write = Location.write
def dying(self, *rest, **options):
    if self.uri.endswith("12/sha256"):
        os.kill(os.getpid(), 9)
    write(self, *rest, **options)
Location.write = dying
train_here(small_recipe(*sys.argv[1:]))
"""
THREE_RANKS = """
import sys, timm, torch, torch.distributed as dist
from couplformer.preprocessing import Preprocessing
from couplformer.saved import ModelConfig, attach_config
from couplformer.tasks.classification import Classification
from couplformer.tasks.classification.distillation import Distillation
from couplformer.training.loop import Trainer
from couplformer_settings.training import DistillSettings, TrainSettings
from couplformer.training.world import World

def rank_of_three(rank, file):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{file}", world_size=3, rank=rank)
    torch.manual_seed(rank)
    batch = {"images": torch.randint(256, (2, 8, 8, 3), dtype=torch.uint8), "labels": torch.randint(10, (2,))}
    preprocessing = Preprocessing((8, 8), (0.5,) * 3, (0.25,) * 3)
    with torch.random.fork_rng():
        torch.manual_seed(9)
        teacher = timm.create_model("couplformer_micro")
    attach_config(teacher, ModelConfig("", {}, preprocessing, list("0123456789")))
    student = lambda: Classification(timm.create_model("couplformer_micro"), preprocessing)
    task = lambda: Distillation(student(), teacher, DistillSettings(features=1))
    straight, resumed = (Trainer(task(), TrainSettings(batch_size=6), World.current("cpu"), 0) for _ in range(2))
    for _ in range(2):
        straight.train_step(batch, 0.01)
    resumed.restore(bytes(straight.snapshot().file()))
    for trainer in (straight, resumed):
        trainer.train_step(batch, 0.01)
    torch.testing.assert_close(straight.model.state_dict(), resumed.model.state_dict(), rtol=0, atol=0)

    # AdamW hides a wrong scale from the weights, but clipping does not; so the gradients themselves are compared.
    def gradient(world, rows):
        torch.manual_seed(0)
        whole = {"images": torch.randint(256, (7, 8, 8, 3), dtype=torch.uint8), "labels": torch.randint(10, (7,))}
        trainer = Trainer(task(), TrainSettings(batch_size=7, clip_grad=None), world, 0)
        seen = []
        trainer.optimizers[0].register_step_pre_hook(lambda *_: seen.append(trainer.model.head.weight.grad.clone()))
        trainer.train_step({key: value[rows] for key, value in whole.items()}, 0.01)
        return seen[0]
    own = slice(*(0, 2, 6, 7)[rank : rank + 2])
    torch.testing.assert_close(gradient(World.current("cpu"), own), gradient(World(torch.device("cpu")), slice(7)))

torch.multiprocessing.start_processes(rank_of_three, (sys.argv[1],), 3, start_method="fork")
"""


@pytest.fixture
def client(finished_run, monkeypatch):
    """Of a tracking database whose schema already exists."""
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri := f"sqlite:///{finished_run.parent}/mlflow.db")
    return MlflowClient(uri)


def python(code, *arguments, before=()):
    environment = os.environ | {"PYTHONPATH": f"{ROOT}/tests/support:{ROOT}:{os.environ['PYTHONPATH']}"}
    command = [*before, sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def status(client, run):
    return client.get_run(json.loads((run / "run.json").read_text())["mlflow_run_id"]).info.status


@pytest.mark.slow
def test_a_full_disk_ends_the_run_and_keeps_the_last_checkpoint(shards, tmp_path, client, caplog):
    if not can_unshare("-rm"):
        pytest.skip("needs a mount namespace")
    (disk := tmp_path / "disk").mkdir()
    error = python(FULL_DISK, shards, disk, tmp_path, before=with_tmpfs(disk, "1m")).stderr
    assert "the disk is full, so step 12 could not be saved" in error and "continues from step 6" in error
    for name in ("run", "straight"):
        train_here(small_recipe(shards, tmp_path, f"name={name}"))
    assert "step-000000012 is incomplete; falling back" in caplog.text
    torch.testing.assert_close(weights(tmp_path / "run"), weights(tmp_path / "straight"), rtol=0, atol=0)


@pytest.mark.slow
def test_a_kill_while_saving_falls_back_and_any_next_run_corrects_the_status(shards, tmp_path, client, caplog):
    assert python(KILL, shards, tmp_path).returncode == -9 and status(client, tmp_path / "run") == "RUNNING"
    train_here(small_recipe(shards, tmp_path, "name=straight"))
    assert status(client, tmp_path / "run") == "KILLED"
    train_here(small_recipe(shards, tmp_path))
    assert "step-000000012 is incomplete; falling back" in caplog.text
    assert status(client, tmp_path / "run") == "FINISHED"
    torch.testing.assert_close(weights(tmp_path / "run"), weights(tmp_path / "straight"), rtol=0, atol=0)


@pytest.mark.slow
def test_three_ranks_resume_exactly_and_have_the_whole_batchs_gradient_with_a_teacher(tmp_path):
    done = python(THREE_RANKS, tmp_path / "rendezvous")
    assert done.returncode == 0, done.stderr


def test_a_nan_stops_the_run_and_keeps_the_last_good_checkpoint(shards, tmp_path, client):
    with pytest.raises(couplformer.CouplformerError, match="the loss stopped being finite at step 9"):
        train_here(small_recipe(shards, tmp_path, "model.attention=paced:Unstable"))
    assert RunFolder(Location.of(tmp_path / "run")).checkpoints.newest_good() == 6
    assert status(client, tmp_path / "run") == "FAILED"


class Payload:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return open, (str(self.file), "w")


def test_a_pickle_in_place_of_a_model_or_a_checkpoint_is_never_run(finished_run, shards, tmp_path, client):
    run, payload = shutil.copytree(finished_run, tmp_path / "run"), pickle.dumps(Payload(tmp_path / "ran"))
    (run / "model/model.safetensors").write_bytes(payload)
    with pytest.raises(couplformer.CouplformerError, match="cannot be loaded"):
        couplformer.load(run)

    (run / "result.json").unlink()
    RunFolder(Location.of(run)).update_record(mlflow_run_id=None)
    (run / "checkpoints/step-000000024/state.safetensors").write_bytes(payload)
    (run / "checkpoints/step-000000024/sha256").write_text(hashlib.sha256(payload).hexdigest())
    with pytest.raises(couplformer.CouplformerError, match="not a training state"):
        train_here(small_recipe(shards, tmp_path, "train.epochs=4"))
    assert not (tmp_path / "ran").exists()


def test_a_worker_that_outlives_its_driver_saves_nothing(tmp_path):
    run = RunFolder(Location.of(tmp_path))
    with lease.hold(run.location):
        reporter = RunReporter(run, 0, 2)
        reporter.save(1, b"ours")
    with lease.hold(run.location), pytest.raises(RunFailedError, match="no longer"):
        reporter.save(2, b"late")
    assert run.checkpoints.steps() == [1]
