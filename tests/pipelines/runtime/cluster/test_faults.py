"""Two Ray nodes that share no run folder, an S3 server and an MLflow server; and what happens when they break."""

import dataclasses
import json
import re
import signal
import tarfile
import time

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ranks
import requests
import safetensors.torch
import torch
import yaml
from clusters import Cluster, TrackingServer
from making import ROOT, SMALL, train_here, weights
from mlflow import MlflowClient
from servers import kill_family, wait_until

from data_prep.files import Location
from pipelines.runtime.config.loading import load_recipe
from pipelines.runtime.storage import journal, lease
from pipelines.runtime.storage.run_folder import RunFolder
from pipelines.runtime.training.driver import run_training

pytestmark = [pytest.mark.slow, pytest.mark.faults]

# One long epoch, so that every interruption falls in the middle of it
STEPS = 359
LONG = ["data.image_size=8", "model.dim=16", "model.depths=1", "train.batch_size=4", "train.epochs=1", "train.lr=1e-4"]
LONG += ["augment.crop=true", "augment.mixup=0.8", "augment.cutmix=1", "model.attention=paced:Paced"]
LONG += ["train.log_every=1", "data.loader_workers=0"]
DROPOUT = ["model.drop_rate=0.2", "model.attn_drop_rate=0.2"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = TrackingServer(tmp_path_factory.mktemp("mlflow"))
    server.start()
    yield server
    server.stop()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, s3_endpoint, server):
    requests.put(f"{s3_endpoint}/faults").raise_for_status()
    variables = {"AWS_ACCESS_KEY_ID": "key", "AWS_SECRET_ACCESS_KEY": "secret", "AWS_ENDPOINT_URL": s3_endpoint}
    variables |= {"MLFLOW_TRACKING_URI": server.uri, "COUPLFORMER_STORAGE": "s3://faults/runs"}
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("AWS_ENDPOINT_URL_S3", raising=False)
        cluster = Cluster(tmp_path_factory.mktemp("cluster"), variables)
        for name, value in variables.items():
            patch.setenv(name, value)
        try:
            cluster.start()
            yield cluster
        finally:
            cluster.stop()


class Followed:
    """A run on S3, seen from outside."""

    def __init__(self, name, server):
        self.name, self.client = name, MlflowClient(server.uri)
        self.run = RunFolder(Location.of(f"s3://faults/runs/{name}"))

    def entries(self):
        return journal.entries_after(self.run.location, 0)

    def wait_for_steps(self, process=None, log=None):
        """Until it has made a few steps from now on."""
        now = time.time()

        def has_moved():
            assert process is None or process.poll() is None, log.read_text()
            time.sleep(1)
            return sum(entry["time"] > now for entry in self.entries()) >= 6

        wait_until(has_moved, 400)

    def status(self):
        return self.client.get_run(self.run.record()["mlflow_run_id"]).info.status

    def losses(self):
        history = self.client.get_metric_history(self.run.record()["mlflow_run_id"], "loss")
        return sorted((metric.step, metric.value) for metric in history)

    def weights(self):
        return safetensors.torch.load((self.run.model / "model.safetensors").read())


def test_a_submitted_workflow_trains_across_both_nodes(cluster, server, photos):
    small = {key: yaml.safe_load(value) for key, value in (pair.split("=") for pair in SMALL)}
    stages = {
        "data": {"run": "prepare", "source": str(photos)},
        "model": {"run": "train", "recipe": "quickstart", "data.path": "${data}", **small, "train.epochs": 4},
        "score": {"run": "evaluate", "model": "${model}", "data": "${data}"},
        "report": {"run": "report"},
    }
    (cluster.private / "mine.yaml").write_text(yaml.safe_dump({"stages": stages}))
    job = cluster.job("submit", "--", "python", "pipelines/workflow.py", "mine.yaml", "data.loader_workers=0")
    assert job.returncode == 0, job.stdout + job.stderr
    assert "on 2 workers with 1 CPU core each" in job.stdout  # each node has one core

    client, parent = MlflowClient(server.uri), Location.of("s3://faults/runs/mine/workflow.json").read_json()
    parent = client.get_run(parent["mlflow_run_id"]).info
    children = client.search_runs([parent.experiment_id], f"tags.mlflow.parentRunId = '{parent.run_id}'")
    runs = {child.info.run_name.split("-")[0]: child for child in children}
    assert len(children) == 4 and {run.info.status for run in children} == {parent.status} == {"FINISHED"}
    assert runs["model"].data.metrics["top1"] == runs["score"].data.metrics["top1"] == 100
    [logged] = client.get_run(runs["model"].info.run_id).outputs.model_outputs
    assert "MLmodel" in {file.path for file in client.list_logged_model_artifacts(logged.model_id)}
    assert {file.path for file in client.list_artifacts(parent.run_id)} == {"report.html", "curves.pdf", "tables.tex"}
    assert not list(cluster.folder.rglob("run.json"))


def test_predict_answers_on_ray_data_from_s3_to_s3(cluster, finished_run, photos, tmp_path):
    Location.of("s3://faults/new/broken.jpg").write(b"half")
    with tarfile.open(tmp_path / "0.tar", "w") as tar:
        tar.add(photos / "test", "")
    Location.of("s3://faults/tars/0.tar").write((tmp_path / "0.tar").read_bytes())
    out = Location.of("s3://faults/answers.parquet")
    words = ["predict", finished_run, "s3://faults/new", "s3://faults/tars", "--out", out]
    assert cluster.command(log := tmp_path / "log", *words).wait(400) == 0, log.read_text()
    assert "Predicting on 2 workers" in log.read_text()
    parts = [pa.BufferReader((out / name).read()) for name in out.children() if name.startswith("part-")]
    broken, *rows = pa.concat_tables(map(pq.read_table, parts)).to_pylist()
    assert broken["error"] and len(rows) == 15 and all(f"{row['label']}/" in row["image"] for row in rows)


def test_storage_that_only_one_node_sees_is_refused_at_the_start(cluster, tmp_path):
    if not cluster.is_isolated:
        pytest.skip("needs a mount namespace")
    assert cluster.command(log := tmp_path / "log", "train", "storage=runs").wait(200) == 2
    assert (
        "127.0.0.2 cannot see" in log.read_text() and "all nodes mount at the same path, or to s3://" in log.read_text()
    )
    assert not list((cluster.private / "runs").iterdir())


def test_a_run_waits_for_the_autoscalers_gpus_and_never_takes_the_cpus(cluster, tmp_path):
    file, config = (
        cluster.folder / "home/ray_bootstrap_config.yaml",
        yaml.safe_load((ROOT / "ray_cluster.yaml").read_text()),
    )
    before = file.read_text()
    file.write_text(yaml.safe_dump(config | {"provider": {"type": "local"}}))  # nothing here can start a node
    try:
        words = ["train", "name=gpus", "train.batch_size=128", "ray.wait_minutes=0.1"]
        status = cluster.command(log := tmp_path / "log", *words).wait(200)
    finally:
        file.write_text(before)
    assert status == 2 and "Waiting for 8 workers with 1 GPU and 12 CPU cores each" in log.read_text()
    assert "no room" in log.read_text() and not Location.of("s3://faults/runs/gpus/journal").children()


def test_a_run_ends_bit_for_bit_the_same_after_every_kind_of_stop(cluster, server, tmp_path):
    words, log, followed = ["train", *LONG, *DROPOUT, "name=broken"], tmp_path / "log", Followed("broken", server)
    (pace := cluster.folder / "pace").touch()

    def saved():
        return followed.run.checkpoints.newest_good()

    driver = cluster.command(log, *words, "train.checkpoint_minutes=0.02")
    followed.wait_for_steps(driver, log)
    wait_until(saved)
    with pytest.raises(Exception, match="is in use by process"):
        train_here(load_recipe("quickstart", words[1:]))

    (worker,) = cluster.training_workers()
    worker.kill()
    wait_until(lambda: log.read_text().count("Continuing from step") == 1)
    followed.wait_for_steps(driver, log)

    kill_family(cluster.node)
    wait_until(lambda: log.read_text().count("Continuing from step") >= 2, 300)
    cluster.add_node()
    followed.wait_for_steps(driver, log)

    driver.kill()
    driver.wait()
    assert followed.status() == "RUNNING" and lease.holder(followed.run.location) is None

    # From here on only an interrupt causes a checkpoint.
    before = saved()
    driver = cluster.command(log, *words)
    wait_until(lambda: "Continuing from step" in log.read_text() or driver.poll() is not None, 200)
    followed.wait_for_steps(driver, log)
    reached = followed.entries()[-1]["step"]
    driver.send_signal(signal.SIGINT)
    assert driver.wait(200) == 130 and followed.status() == "KILLED" and before < reached <= saved()

    job = cluster.job(
        "submit", "--no-wait", "--submission-id=stopped", "--", "python", "pipelines/train.py", *words[1:]
    )
    assert job.returncode == 0, job.stderr
    wait_until(lambda: time.sleep(1) or followed.status() == "RUNNING", 200)
    followed.wait_for_steps()
    assert cluster.job("stop", "stopped").returncode == 0
    assert followed.status() == "KILLED" and followed.run.result() is None

    pace.unlink()
    straight = RunFolder(Location.of(tmp_path / "straight"))

    def finish_both(plan, step):
        """Two plain processes, which cost a fraction of two more commands on the cluster."""
        straight.start(plan.recipe, plan.fingerprint)
        plans = [plan, dataclasses.replace(plan, run=straight.location)]
        torch.multiprocessing.spawn(ranks.train_and_score, (2, plans, tmp_path, [step, 0]), nprocs=2)
        assert reached <= step < STEPS
        return torch.load(tmp_path / "scores")[0]

    run_training(load_recipe("quickstart", words[1:]), finish_both)
    torch.testing.assert_close(followed.weights(), weights(tmp_path / "straight"), rtol=0, atol=0)
    losses = [(entry["step"], entry["metrics"]["loss"]) for entry in journal.entries_after(straight.location, 0)]
    assert followed.losses() == losses and [step for step, _ in losses] == [*range(1, STEPS + 1)]
    experiment = followed.client.get_experiment_by_name("couplformer").experiment_id
    (only,) = followed.client.search_runs([experiment], "run_name = 'broken'")
    assert only.info.status == "FINISHED"


def test_training_outlasts_the_tracking_server_and_continues_on_fewer_workers(cluster, server, tmp_path):
    words, log, followed = [*LONG, "name=outage"], tmp_path / "log", Followed("outage", server)
    (pace := cluster.folder / "pace").touch()
    driver = cluster.command(log, "train", *words, "ray.workers=2")
    followed.wait_for_steps(driver, log)
    server.stop()
    down = time.time()
    time.sleep(45)  # and it takes a while to start
    server.start()
    wait_until(lambda: time.time() - down >= 60)
    times = [entry["time"] for entry in followed.entries() if entry["time"] > down]
    assert len(times) > 50 and max(after - before for before, after in zip(times, times[1:], strict=False)) < 15
    reached = followed.entries()[-1]["step"]
    wait_until(lambda: time.sleep(1) or len(followed.losses()) >= reached)
    assert "metrics are kept and sent later" in log.read_text() and driver.poll() is None
    driver.terminate()
    assert driver.wait(200) == 130 and reached <= followed.run.checkpoints.newest_good() < STEPS
    pace.unlink()

    for name in ("outage", "alone"):
        train_here(load_recipe("quickstart", [*words, f"name={name}"]))
    alone = Followed("alone", server)
    assert [step for step, _ in followed.losses()] == [*range(1, STEPS + 1)]
    assert dict(followed.losses()) == pytest.approx(dict(alone.losses()), abs=1e-4)  # so the batches were the same
    torch.testing.assert_close(followed.weights(), alone.weights(), rtol=0, atol=1e-3)


def test_a_hung_rank_is_named_and_replaced_but_running_out_of_memory_is_final(cluster, server, tmp_path, monkeypatch):
    (hang := tmp_path / "hang").touch()
    monkeypatch.setitem(cluster.environment, "COUPLFORMER_HANG", str(hang))  # only the command has these
    monkeypatch.setitem(cluster.environment, "NCCL_DEBUG", "VERSION")
    words = ["train", *LONG, "model.attention=paced:Greedy", "name=greedy", "ray.hang_minutes=0.2", "--json"]
    status = cluster.command(log := tmp_path / "log", *words).wait(400)
    text = log.read_text()
    assert status == 2 and text.count("starting again") == 1, text
    assert re.search(r"rank 1 \(process \d+ on .*\) hung after step 3, in forward \(paced.py:\d+\)", text), text
    assert re.search(r"warning: rank \d on .*: NCCL_DEBUG is VERSION", text)
    assert "out of host memory at step 3. Set train.micro_batch_size" in text
    assert Followed("greedy", server).status() == "FAILED"
    assert json.loads(Location.of("s3://faults/runs/greedy/hardware.json").read())["workers"] == 2
