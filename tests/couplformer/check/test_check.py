"""`python -m couplformer.check`, as far as it goes without a GPU."""

import json
import os
import runpy
import subprocess
import sys
import time
from functools import partial

import pytest
import torch

from couplformer import backends
from couplformer.check import back_ends, decoding, report, speed, training, whole_models
from couplformer.check.processes import run_apart, run_side_by_side
from couplformer.training import checkpoint, optimisation

CPU = torch.device("cpu")
ABSENT = (
    "ray",
    "mlflow",
    "pydantic",
    "pyarrow",
    "matplotlib",
    "onnx",
    "pycocotools",
    "psutil",
    "rich",
    "sklearn",
    "scipy",
)


@pytest.mark.slow
def test_the_command_needs_only_torch_torchvision_and_timm(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({ABSENT}))\n")
    command = [sys.executable, "-m", "couplformer.check", "--json", "--only", "parity", "training", "jpeg"]
    result = json.loads(subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(tmp_path)}))
    parity, trained, _ = result["parts"]
    assert result["verdict"] == "ok"
    assert {row["status"] for row in parity["rows"]} <= {"ok", "unavailable"}
    assert trained["rows"][0]["last_loss"] < trained["rows"][0]["first_loss"] / 2
    assert "| lean " in report.text(result)


def test_parity_fails_for_a_wrong_back_end(monkeypatch):
    monkeypatch.setattr(backends.LEAN, "gelu_linear", lambda hidden, linear: linear(hidden.relu()))
    monkeypatch.setenv("COUPLFORMER_KERNELS", "0")
    monkeypatch.setattr(backends.CPU, "declines", lambda x: "no compiler")
    result = back_ends.parity_of_back_ends(CPU)
    assert result["status"] == "failed"
    assert [row["status"] for row in result["rows"]] == ["unavailable", "failed"]


def test_parity_fails_for_kernels_that_do_not_compile(monkeypatch):
    monkeypatch.setattr(backends.CPU, "declines", lambda x: f"{backends.triton.TRIAL} failed with CompilationError")
    monkeypatch.setattr(backends.LEAN, "declines", lambda x: "left out")
    assert back_ends.parity_of_back_ends(CPU)["status"] == "failed"


def test_a_check_that_never_reached_parity_does_not_pass(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["check", "--minutes", "1e-9"])
    with pytest.raises(SystemExit, match="1"):
        runpy.run_module("couplformer.check", run_name="__main__")
    assert "the time ran out" in capsys.readouterr().out


def test_training_fails_if_the_model_does_not_learn(monkeypatch):
    monkeypatch.setattr(training._Stripes, "steps_per_epoch", 1)
    monkeypatch.setattr(optimisation, "learning_rate", lambda *_: 1e-6)
    result = training.short_training(CPU)
    assert result["status"] == "failed" and result["rows"][0]["drift_after_resume"] == 0


def test_training_notices_a_resume_that_loses_the_optimiser(monkeypatch):
    restore = checkpoint.restore
    monkeypatch.setattr(training._Stripes, "steps_per_epoch", 3)
    monkeypatch.setattr(training, "LEAST_TOP1", 0)
    monkeypatch.setattr(checkpoint, "restore", lambda data, model, optimizers, *rest: restore(data, model, [], *rest))
    assert training.short_training(CPU)["status"] == "failed"


def test_a_whole_model_is_compared_in_each_form_and_fails_with_a_wrong_back_end(monkeypatch):
    monkeypatch.setattr(whole_models, "MODELS", [("couplformer_micro", {"merge": "mean"}, True)])
    rows = whole_models.whole_models(CPU)["rows"]
    assert [(row["form"], row["status"]) for row in rows] == [("eager", "ok"), ("optimised", "ok")]
    for backend in (backends.CPU, backends.LEAN):
        monkeypatch.setattr(backend, "gelu_linear", lambda hidden, linear: linear(hidden.relu()))
    assert whole_models.whole_models(CPU)["status"] == "failed"


def test_a_decoder_that_swaps_the_colours_fails(monkeypatch):
    assert decoding.jpeg_decoding(CPU)["status"] == "ok"
    decode = decoding.jpeg.decode_all
    monkeypatch.setattr(decoding.jpeg, "decode_all", lambda *given: [image.flip(0) for image in decode(*given)])
    assert [row["status"] for row in decoding.jpeg_decoding(CPU)["rows"]] == ["failed"] * 3 + ["ok"]


@pytest.mark.slow
def test_two_ranks_take_the_steps_of_one():
    result = training.two_ranks([CPU, CPU])
    assert result["status"] == "ok" and result["rows"][0]["ranks_agree"]


@pytest.mark.slow
def test_speed_is_a_ratio_to_swin_in_the_same_mode(monkeypatch):
    monkeypatch.setattr(speed, "OURS", "couplformer_micro")
    monkeypatch.setattr(speed, "SWIN", "swin_tiny_patch4_window7_224,embed_dim=12,depths=(1,1,1,1)")
    monkeypatch.setattr("couplformer.benchmark.timing.SHORTEST_TURN", 0)
    comparison = speed.Comparison(CPU, "fp32", 1, (64, 64))
    result = comparison.measure()
    ours = [row for row in result["rows"] if row["model"] == "couplformer_micro"]
    assert [(row["mode"], row["baseline_mode"]) for row in ours] == [("eager", "eager"), ("train", "train")]
    assert all(row["peak_memory_mib"] > 0 for row in ours)
    kernels = speed.slowest_kernels(comparison)["rows"]
    assert kernels[0]["ms"] >= kernels[-1]["ms"] > 0 and 0.5 < sum(row["share"] for row in kernels) <= 1


@pytest.mark.slow
def test_a_part_that_raises_dies_or_hangs_does_not_end_the_check(tmp_path):
    soon = time.monotonic() + 300
    assert run_apart(partial(dict, rows=[1]), soon) == {"status": "ok", "rows": [1]}
    assert "ValueError" in run_apart(partial(int, "x"), soon)["error"]
    assert run_apart(partial(os._exit, 1), soon) == {"status": "failed", "error": "its process died"}
    assert run_apart(partial(time.sleep, 600), time.monotonic() + 0.5) == {"status": "out of time"}

    run_side_by_side([partial(os._exit, 1), *((tmp_path / name).touch for name in "abc")], 2, soon)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["a", "b", "c"]
