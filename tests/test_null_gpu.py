"""The GPU path on CUDA's own code, under a driver that runs nothing. support/null_gpu says what that can show.

They are in one file so that they run one after another, and each finds the kernels that the last one compiled.
"""

import json
import os
import subprocess
import sys

import null_gpu
import pytest
from making import ROOT
from ray_heads import ray_head

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not null_gpu.is_possible(), reason="needs PyTorch's CUDA build")]
PROGRAMS = ROOT / "tests/on_null_gpu"


@pytest.fixture
def variables():
    paths = os.pathsep.join([str(ROOT / "tests/support"), os.environ["PYTHONPATH"]])
    return null_gpu.environment() | {"PYTHONPATH": paths}


def test_each_tasks_step(variables):
    command = [sys.executable, "-m", "pytest", "-q", "--noconftest", "-p", "no:cacheprovider", PROGRAMS / "steps.py"]
    done = subprocess.run(command, env=os.environ | variables, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_ddps_backward_pass_on_two_cards(variables, tmp_path):
    commands = ([sys.executable, PROGRAMS / "ranks.py", str(rank), tmp_path / "group"] for rank in range(2))
    ranks = [subprocess.Popen(command, env=os.environ | variables, stdout=subprocess.PIPE) for command in commands]
    try:
        steps = [json.loads(process.communicate(timeout=600)[0]) for process in ranks]
    finally:
        for process in ranks:
            process.kill()
    for step in steps:
        assert (step["backend"], step["faults"]) == ("triton", 0)
        assert step["triton_launches"] and not step["replays"] and "several workers" in step["refusal"]
        assert step["pinned_copies"] > 4  # the batch's four, and gloo's of the gradients


@pytest.mark.e2e
def test_the_main_job_as_typed(variables, tmp_path):
    variables |= {"NULL_GPU_FAULTS": str(tmp_path / "faults"), "CUDA_VISIBLE_DEVICES": "0"}
    with ray_head(tmp_path, variables, gpus=1) as (submit, _):
        job = submit("--", "python", "pipelines/train.py")
    assert job.returncode == 0, job.stdout + job.stderr
    assert "Back end: triton" in job.stdout and "not replayed" not in job.stdout
    run = tmp_path / "runs/quickstart"
    assert json.loads((run / "result.json").read_text())["count"] == 359
    assert "Null H100" in (run / "hardware.json").read_text()
    assert not (tmp_path / "faults").exists()
