"""The commands as users type them, on real Ray."""

import dataclasses
import ipaddress
import json
import os
import re
import select
import shutil
import socket
import subprocess
from pathlib import Path

import psutil
import pytest
import ranks
import torch
from making import BIN, ROOT, SMALL, files_in, small_recipe, train_here, weights
from ray_heads import ray_head
from servers import Watcher, noting_lookups, wait_until

from data_prep.files import Location
from pipelines.runtime.storage.run_folder import RunFolder
from pipelines.runtime.training.driver import run_training

pytestmark = pytest.mark.slow


def test_two_workers_match_one_in_a_folder_that_shadows_our_packages(shards, tmp_path):
    folder, home = tmp_path / "project", tmp_path / "home"
    (folder / "pipelines").mkdir(parents=True)
    home.mkdir()
    for name in ("pipelines/__init__.py", "data_prep.py"):
        (folder / name).write_text("raise SystemExit('the wrong module was imported')")
    # Seven images a step make the ranks' slices uneven, and one of them accumulates.
    overrides = ["train.batch_size=7", "augment.crop=true", "augment.flip=true", "data.holdout=0.2"]
    overrides += ["data.draw=stratified"]
    overrides += ["train.keep_best=eval_loss", "train.best_mode=max"]  # so that the best model is not the last
    command = [BIN / "couplformer", "train", f"data.path={shards}", "name=two", *SMALL, *overrides, "--json"]
    command += ["ray.workers=2", "ray.gpu=false", "train.micro_batch_size=3"]
    # The command has to keep Ray and MLflow quiet by itself.
    bare = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "MLFLOW_", "GLOO_"))}
    bare |= noting_lookups(tmp_path / "lookups")
    bare["RAY_worker_niceness"] = "0"  # or the tests that run beside this one would starve its workers
    with open(tmp_path / "log", "w") as log, socket.create_server(("127.0.0.1", 0)) as other_dashboard:
        bare["RAY_API_SERVER_ADDRESS"] = f"http://127.0.0.1:{other_dashboard.getsockname()[1]}"
        process = psutil.Popen(command, cwd=folder, env=bare | {"HOME": str(home)}, stdout=subprocess.PIPE, stderr=log)
        watcher = Watcher(process)
        watcher.until(lambda: process.poll() is not None)
        assert not select.select([other_dashboard], [], [], 0)[0]
    log = (tmp_path / "log").read_text()
    assert process.returncode == 0, log
    assert "on 2 workers" in log and "images/s" in log and "\x1b" not in log
    assert len(watcher.family) > 5 and watcher.survivors() == []
    for ips in (watcher.peers, {address.ip for address in watcher.listening}):
        assert ips and all(ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in ips), ips
    assert set((tmp_path / "lookups").read_text().split()) <= {"127.0.0.1", "localhost", socket.gethostname()}
    assert list(home.iterdir()) == []

    two, one = json.load(process.stdout), train_here(small_recipe(shards, folder / "runs", "name=one", *overrides))
    assert (two["count"], two["best_step"], two["steps"], two["top1"]) == (9, 5, 10, one["top1"])
    assert two["eval_loss"] == pytest.approx(one["eval_loss"], abs=1e-4)
    for part in ("model", "last"):
        torch.testing.assert_close(
            *(weights(folder / "runs" / name, part) for name in ("two", "one")), rtol=0, atol=2e-5
        )


def test_a_run_on_the_triton_kernels_says_so_and_has_the_eager_losses(shards, tmp_path):
    from mlflow import MlflowClient

    overrides = ["model.depths=1", "model.heads=1", "train.batch_size=4", "train.max_steps=3", "train.log_every=1"]
    overrides += ["train.precision=fp32", "model.offset_bias=2"]
    command = [BIN / "couplformer", "train", f"data.path={shards}", "name=triton", *SMALL, *overrides, "--json"]
    done = subprocess.run(
        [*command, "train.backend=triton", "ray.workers=1"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("Back end: triton (train.backend names it)") == 1

    eager = train_here(small_recipe(shards, tmp_path / "runs", *overrides, "train.backend=eager"))
    client = MlflowClient(f"sqlite:///{tmp_path}/runs/mlflow.db")
    runs = json.loads(done.stdout)["mlflow_run_id"], eager["mlflow_run_id"]
    assert [client.get_run(run).data.tags["hardware.backend"] for run in runs] == ["triton", "lean"]
    ours, expected = ([point.value for point in client.get_metric_history(run, "loss")] for run in runs)
    assert len(ours) == 3 and ours == pytest.approx(expected, rel=1e-4)


@pytest.fixture(scope="module")
def head(tmp_path_factory):
    """A head started in the checkout; yields a function that submits jobs, its folder, and a shell's variables."""
    folder = tmp_path_factory.mktemp("head")
    with ray_head(folder, {"PACE": str(folder / "pace")}) as (submit, shell):
        yield submit, folder, shell


@pytest.mark.e2e
def test_the_main_job_as_typed(head):
    submit, folder, _ = head
    job = submit("--", "python", "pipelines/train.py")
    assert job.returncode == 0, job.stdout + job.stderr
    result = json.loads((folder / "runs/quickstart/result.json").read_text())
    assert result["top1"] >= 93 and result["count"] == 359
    assert "Starting Ray" not in job.stdout and "couplformer ui --storage" in job.stdout


@pytest.mark.e2e
def test_results_never_land_in_rays_copy_of_the_job(head, shards):
    submit, folder, _ = head
    job = submit(
        "--working-dir",
        ".",
        "--",
        "python",
        "pipelines/train.py",
        f"data.path={shards}",
        "name=x",
        "ray.workers=1",
        *SMALL,
    )
    assert job.returncode == 0, job.stdout + job.stderr
    storage = folder / "home/couplformer/runs"
    assert (storage / "x/model/model.safetensors").is_file() and (storage / "mlflow.db").is_file()
    assert f"Run folder: {storage}/x" in job.stdout


@pytest.mark.e2e
def test_a_run_outlives_a_killed_worker_and_a_killed_driver_and_stores_no_token(head, shards, tmp_path):
    _, folder, environment = head
    (pace := folder / "pace").touch()
    shutil.copy(ROOT / "tests/support/paced.py", tmp_path)
    token = "hf_" + "k" * 34
    only_the_commands = {"HF_TOKEN": token, "HF_HOME": "hub", "TORCHINDUCTOR_COMPILE_THREADS": "7"}
    only_the_commands |= {"TRITON_PRINT_AUTOTUNING": "1", "TORCH_CUDNN_V8_API_DEBUG": "0"}
    keys = ["model.attention=paced:Telling", "model.depths=1", "model.drop_rate=0.2", "train.epochs=10"]
    keys += ["train.checkpoint_minutes=0", "train.log_every=1", "data.loader_workers=0"]
    command = [BIN / "couplformer", "train", f"data.path={shards}", "name=run", *SMALL, *keys, "ray.workers=2"]
    run, log = RunFolder(Location.of(tmp_path / "runs/run")), tmp_path / "log"

    def wait_for(condition):
        wait_until(lambda: driver.poll() is not None or condition(), 200)
        assert driver.poll() is None, log.read_text()

    def saved():
        return max(run.checkpoints.steps(), default=0)

    with open(log, "w") as output:
        driver = psutil.Popen(command, cwd=tmp_path, env=environment | only_the_commands, stderr=output)
    try:
        wait_for(lambda: saved() and "it sees" in log.read_text())
        psutil.Process(int(re.search(r"in process (\d+)", log.read_text())[1])).kill()
        wait_for(lambda: "Continuing from step" in log.read_text())
        reached = saved()
        wait_for(lambda: saved() > reached)
    finally:
        driver.kill()
        driver.wait()
    assert "was lost; starting again (1 of 3)" in log.read_text()
    assert f"it sees {[str(tmp_path / 'hub/hub'), len(token), 7, '1', '0']}" in log.read_text()
    written = files_in(tmp_path) | files_in(Path(environment["RAY_TMPDIR"]))
    assert [name for name, content in written.items() if token.encode() in content] == []

    pace.unlink()
    straight = RunFolder(Location.of(tmp_path / "straight"))

    def finish_both(plan, step):
        """Two plain processes, which cost a fraction of two more commands on the cluster."""
        assert reached < step < plan.steps
        straight.start(plan.recipe, plan.fingerprint)
        plans = [plan, dataclasses.replace(plan, run=straight.location)]
        torch.multiprocessing.spawn(ranks.train_and_score, (2, plans, tmp_path, [step, 0]), nprocs=2)
        return torch.load(tmp_path / "scores")[0]

    first_id = run.record()["mlflow_run_id"]
    assert run_training(small_recipe(shards, tmp_path / "runs", *keys), finish_both)["mlflow_run_id"] == first_id
    torch.testing.assert_close(weights(run.location.path), weights(straight.location.path), rtol=0, atol=0)


@pytest.mark.e2e
def test_more_workers_than_the_cluster_can_hold_are_refused(head):
    job = head[0]("--", "python", "pipelines/train.py", "ray.workers=3", "name=many")
    assert job.returncode != 0 and "can hold at most 2" in job.stdout and "Traceback" not in job.stdout


@pytest.mark.e2e
def test_preparing_in_parallel_gives_the_same_bytes(photos, shards, tmp_path):
    command = [BIN / "couplformer", "prepare", photos, "--out", tmp_path, "--shard-samples", "10", "--workers", "2"]
    assert "Starting Ray" in subprocess.run(command, capture_output=True, text=True, check=True).stderr
    written = files_in(tmp_path)
    assert written.pop("samples.png") and written == files_in(shards)


@pytest.mark.e2e
def test_a_stopped_command_leaves_no_process_and_its_run_continues(shards, tmp_path):
    from mlflow import MlflowClient

    overrides = [
        "train.epochs=60",
        "model.drop_path_rate=0.1",
        "ray.workers=1",
        "ray.cpus_per_worker=1",
        "ray.gpu=false",
    ]
    command = [
        BIN / "couplformer",
        "train",
        f"data.path={shards}",
        f"storage={tmp_path}",
        "name=run",
        *SMALL,
        *overrides,
    ]
    with open(tmp_path / "log", "w") as log:
        process = psutil.Popen(command, stdout=log, stderr=log)
        watcher = Watcher(process)
        watcher.until(lambda: any(tmp_path.glob("run/checkpoints/*/sha256")) or process.poll() is not None)
        process.terminate()
        assert process.wait(60) == 130 and watcher.survivors() == []
    assert (tmp_path / "log").read_text().endswith("The same command continues from the last checkpoint.\n")
    client = MlflowClient(f"sqlite:///{tmp_path}/mlflow.db")
    run_id = json.loads((tmp_path / "run/run.json").read_text())["mlflow_run_id"]
    assert client.get_run(run_id).info.status == "KILLED"

    assert train_here(small_recipe(shards, tmp_path, *overrides))["mlflow_run_id"] == run_id
    train_here(small_recipe(shards, tmp_path, *overrides, "name=straight"))
    torch.testing.assert_close(weights(tmp_path / "run"), weights(tmp_path / "straight"), rtol=0, atol=0)
