import contextlib
import os
import signal
import subprocess
import sys
import time
import warnings

import psutil
import pytest
from making import BIN, SMALL

from pipelines.runtime.cluster import watchdog
from pipelines.runtime.cluster.environment import Portable
from pipelines.runtime.cluster.faults import WorkerLostError
from pipelines.runtime.cluster.lone_worker import LoneWorker
from pipelines.runtime.errors import RunFailedError, UsageError


@pytest.fixture
def worker():
    with contextlib.closing(LoneWorker("json")) as started:
        yield started


def test_a_lost_worker_is_named_and_the_next_attempt_gets_a_new_process(worker, caplog):
    def refuse(*_):
        raise UsageError("no such thing")

    def work(device):
        warnings.warn("look out", stacklevel=1)
        os.kill(os.getpid(), signal.SIGINT)  # as a terminal does
        return {"given": device, "loader": subprocess.Popen(["sleep", "60"]).pid}

    with pytest.raises(WorkerLostError, match=r"rank 0 \(process \d+ on .*\) was lost: .*signal 9"):
        worker.call(Portable(lambda _: os.kill(os.getpid(), signal.SIGKILL)), "cpu")
    with pytest.raises(UsageError, match="no such thing"):
        worker.call(Portable(refuse), "cpu")
    with pytest.raises(RunFailedError, match="failed: SystemExit: why"):
        worker.call(Portable(lambda _: sys.exit("why")), "cpu")
    result = worker.call(Portable(work), "cpu")
    assert result["given"] == "cpu" and "look out" in caplog.text
    assert worker.call(Portable(lambda _: os.getpid()), "cpu") == psutil.Process(result["loader"]).ppid()
    worker.close()
    with contextlib.suppress(psutil.NoSuchProcess):
        assert psutil.Process(result["loader"]).status() == psutil.STATUS_ZOMBIE


def test_a_hung_worker_is_ended_and_its_place_named(worker, monkeypatch):
    monkeypatch.setattr(watchdog, "START_MINUTES", 0)
    with pytest.raises(WorkerLostError, match=r"hung before a first step, in <lambda>"):
        worker.call(Portable(lambda _: time.sleep(600)), "cpu", 0.05)


@pytest.mark.e2e
def test_a_brief_run_starts_no_ray_and_its_worker_ends_with_a_killed_command(shards, tmp_path):
    command = [
        BIN / "couplformer",
        "train",
        f"data.path={shards}",
        *SMALL,
        "train.epochs=400",
        "train.eval_every=400",
        "ray.gpu=false",
    ]
    with psutil.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        log = ""
        while "step 1/" not in log and process.poll() is None:
            log += process.stderr.readline()
        (child,) = process.children()
        process.kill()
    assert "on 1 worker with 1 CPU core" in log and "Starting Ray" not in log
    deadline = time.monotonic() + 20
    with contextlib.suppress(psutil.NoSuchProcess):
        while child.status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.1)
    assert not list(tmp_path.glob("runs/*/model"))
