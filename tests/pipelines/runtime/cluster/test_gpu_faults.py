"""Trials and stages of one worker against the errors that a GPU raises."""

import json
import os
import shutil
import subprocess

import pytest
import yaml
from making import BIN, ROOT, SMALL

from couplformer.errors import CouplformerError
from data_prep.errors import UnreachableError
from pipelines.runtime.cluster.faults import WorkerLostError, for_the_driver
from pipelines.runtime.errors import RunFailedError

ECC = "failed: Triton Error [CUDA]: uncorrectable ECC error"


@pytest.mark.parametrize(
    ("error", "passes"),
    [
        (RuntimeError("Triton Error [CUDA]: unspecified launch failure"), True),
        (RuntimeError("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasSgemm`"), True),
        (CouplformerError("cannot use the device 'cuda': CUDA-capable device(s) is/are busy or unavailable"), True),
        (UnreachableError("s3"), True),
        (RuntimeError("CUDA error: device-side assert triggered"), False),
        (RuntimeError("CUDA error: no kernel image is available for execution on the device"), False),
        (RuntimeError("CUDA error: out of memory"), False),
        (RunFailedError("the GPU of rank 1 failed: unspecified launch failure"), False),  # its retries are spent
    ],
)
def test_only_a_passing_fault_is_worth_a_new_process(error, passes):
    assert isinstance(for_the_driver(error), WorkerLostError) == passes


@pytest.fixture
def run(shards, tmp_path):
    shutil.copy(ROOT / "tests/support/flaky.py", tmp_path)
    keys = {key: yaml.safe_load(value) for key, value in (pair.split("=") for pair in SMALL)}
    keys |= {"data.path": str(shards), "model.attention": "flaky:Flaky", "train.epochs": 1}
    keys.pop("model.heads", None)

    def run(command, tree):
        (tmp_path / "mine.yaml").write_text(yaml.safe_dump(tree | {"set": keys | tree.get("set", {})}))
        environment = os.environ | {"COUPLFORMER_FAULTS": str(tmp_path)}
        words = [BIN / "couplformer", command, "mine.yaml", "--json"]
        done = subprocess.run(words, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 1, done.stderr
        assert len((tmp_path / "2").read_text().split()) == 1  # the assert had one attempt
        return json.loads(done.stdout), done.stderr

    return run


@pytest.mark.faults
def test_a_trial_continues_after_a_broken_gpu_or_a_hang_and_not_after_an_assert(run):
    sweep = {"recipe": "quickstart", "grid": {"model.heads": [1, 2, 4]}, "report": {"speed_batch_size": 0}}
    result, log = run("sweep", sweep | {"set": {"ray.hang_minutes": 0.25, "ray.gpu": False}})
    assert [row["status"] for row in result["trials"]] == ["finished", "failed", "finished"], log
    assert ECC in log and "hung after step 2, in forward (flaky.py" in log and "1 heads see GPUs" in log


@pytest.mark.faults
def test_a_stage_continues_after_a_broken_gpu_and_not_after_an_assert(run):
    stages = {f"heads{n}": {"run": "train", "recipe": "quickstart", "model.heads": n} for n in (1, 2)}
    result, log = run("workflow", {"stages": stages, "ray": {"workers": 1, "gpu": False}})
    assert [row["status"] for row in result["stages"]] == ["done", "failed"], log
    assert ECC in log and "1 heads see GPUs ''" in log
