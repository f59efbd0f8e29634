import json
import subprocess
import sys
from argparse import ArgumentParser, Namespace

import pytest
import timm
import torch

from couplformer.benchmark import headline, openvino_peer, report, suite, timing
from couplformer.benchmark.__main__ import main
from couplformer.benchmark.arguments import MEAN, PRESETS, SWIN, add_arguments
from couplformer.benchmark.cases import Case, Subject, groups_of_cases
from couplformer.benchmark.counting import kept_for_backward, multiply_adds
from couplformer.errors import CouplformerError


def test_calls_are_warmed_up_then_interleaved_and_one_may_run_out_of_memory(monkeypatch):
    monkeypatch.setattr(timing, "SHORTEST_TURN", 0)
    order = []

    def hungry():
        raise torch.OutOfMemoryError

    calls = [lambda: order.append("a"), lambda: order.append("b"), hungry]
    first, second, third = timing.time_in_turn(calls, 3, torch.device("cpu"))
    assert "".join(order) == "ab" + "ab" + "ba" + "ab" and len(first) == len(second) == 3 and third is None


@pytest.mark.parametrize(
    ("name", "gmacs"),
    [("couplformer_tiny", 4.45), ("swin_tiny_patch4_window7_224", 4.5), ("deit_small_patch16_224", 4.6)],
)
def test_multiply_adds_are_the_known_ones(name, gmacs):
    with torch.device("meta"):
        model = timm.create_model(name).eval()
    assert multiply_adds(model, (3, 224, 224)) / 1e9 == pytest.approx(gmacs, abs=0.03)


@pytest.mark.parametrize(
    ("timings", "doubt"),
    [
        ({"speedup": 0.92, "speedup_quartiles": [0.9, 0.95], "spread": 0.05}, None),
        ({"speedup": 0.45, "speedup_quartiles": [0.44, 0.46], "spread": 0.05}, "0.45x round by round, but 0.91x"),
        ({"speedup": 0.92, "speedup_quartiles": [0.6, 1.1], "spread": 0.05}, "from 0.60x to 1.10x"),
        ({"speedup": 0.92, "speedup_quartiles": [0.9, 0.95], "spread": 0.6}, "spread by 60%"),
    ],
)
def test_timings_that_contradict_each_other_get_a_warning(timings, doubt):
    case = {"mode": "eager", "baseline_mode": "eager", "precision": "fp32", "batch": 8, "height": 32, "width": 32}
    steady = {"model": "a", "images_per_second": 369, "speedup": 1, "speedup_quartiles": [1, 1], "spread": 0.05}
    rows = [case | steady, case | {"model": "b", "images_per_second": 337} | timings]
    text = report.table({"rows": rows, "baseline": "a", "repeats": 3, "hardware": {}})
    warnings = [line for line in text.splitlines() if line.startswith("Warning:")]
    assert [line.startswith("Warning: b (") and doubt in line for line in warnings] == ([True] if doubt else [])


def test_kept_memory_counts_each_activation_once_and_no_weight():
    model = torch.nn.Sequential(torch.nn.Linear(10, 20), torch.nn.ReLU(), torch.nn.Linear(20, 5))
    assert kept_for_backward(model, torch.randn(3, 10)) == 3 * (10 + 20) * 4


def test_a_mode_that_needs_fp32_is_not_left_out_silently(caplog):
    def rows(modes, *precisions):
        options = Namespace(sizes=[(32, 32)], batch_sizes=[1], precisions=precisions)
        (cases,) = groups_of_cases([Subject.parse("couplformer_micro", modes)], options, torch.device("cpu"))
        return {(case.mode, case.precision) for case in cases}

    assert rows(["eager", "optimized"], "fp32", "fp16") == {("eager", "fp32"), ("eager", "fp16"), ("optimized", "fp32")}
    assert rows(["optimized"], "bf16") == {("optimized", "bf16")}
    assert "Left out" not in caplog.text
    assert rows(["eager", "optimized"], "fp16") == {("eager", "fp16")} and "Left out optimized" in caplog.text
    with pytest.raises(CouplformerError, match="only fp32"):
        rows(["optimized", "onnx"], "fp16")


def test_the_headline_compares_each_models_fastest_mode_round_by_round():
    def row(model, mode, times, precision="fp32", **more):
        case = {"model": model, "mode": mode, "precision": precision, "batch": 8, "height": 224, "status": "ok"}
        return case | {"round_ms": times, "median_ms": sorted(times)[1]} | more

    rows = [
        row(MEAN, "train", [10, 40, 20], kept_mib_per_image=1),
        row(SWIN, "train", [15, 60, 90], kept_mib_per_image=4),
        *(row(MEAN, mode, [ms] * 3, "bf16") for mode, ms in (("optimized", 10), ("compiled", 20))),
        *(row(SWIN, mode, [ms] * 3, "bf16") for mode, ms in (("eager", 50), ("compiled", 12))),
        row(MEAN, "onnx", [1, 1, 1]),
        row(SWIN, "onnx", [1, 1, 1], status="failed"),
    ]
    assert headline.figures(rows) == {
        "both in their best bf16 mode, batch 8 at 224 px": "1.20x as fast",
        "a training step, batch 8 at 224 px": "1.50x as fast",
        "memory kept for the backward pass": "25% as much",
    }
    with pytest.raises(CouplformerError, match="leave them out"):
        headline.parts(Namespace(models=["resnet18"]), torch.device("cpu"))


def test_without_openvino_the_headline_leaves_it_out_and_a_typed_mode_is_refused(monkeypatch, caplog):
    add_arguments(parser := ArgumentParser())

    def models(device):
        return headline.parts(parser.parse_args([]), torch.device(device))[0].models

    monkeypatch.setattr(headline, "_has_bf16", lambda _: False)
    monkeypatch.setattr(openvino_peer, "PACKAGES", {})
    assert [Subject.parse(text, []).size for text in models("cpu")] == [(224, 224)] * 5
    assert models("cpu")[0].startswith(f"{SWIN}@openvino,") and models("cuda") == [f"{SWIN}@eager", f"{MEAN}@optimized"]
    monkeypatch.setattr(openvino_peer, "PACKAGES", dict.fromkeys(["openvino", "openvino-int8"], ["no_such_package"]))
    assert "openvino" not in str(models("cpu")) and "pip install --no-deps openvino" in caplog.text
    with pytest.raises(CouplformerError, match="needs OpenVINO: pip install --no-deps"):
        suite.run_benchmark(parser.parse_args(["couplformer_micro@openvino", "--device", "cpu"]))


WITH_OPENVINO = """
from pathlib import Path
import numpy as np, torch
from couplformer.benchmark.__main__ import main
from couplformer.benchmark.cases import Case, Subject

main()
peer = Case(Subject.parse("test_vit", []), "openvino", (32, 32), 1, "fp32", torch.device("cpu"))
assert peer.prepare(Path.cwd())()[0].shape == (1, 1000)
stored = peer.folder(Path.cwd()) / "example.npz"
example = dict(np.load(stored))
np.savez(stored, image=example["image"], output=1.001 * example["output"])
peer.prepare(Path.cwd())
"""


@pytest.mark.slow
@pytest.mark.skipif(openvino_peer.is_missing("openvino-int8"), reason=openvino_peer.INSTALL)
def test_openvino_is_timed_without_its_telemetry_and_a_wrong_output_is_not(tmp_path):
    """In a process of its own, so that OpenVINO's threads and libraries do not stay under the later tests."""
    (tmp_path / "openvino_telemetry.py").write_text("raise AssertionError('it was imported')")
    model = "couplformer_micro,depths=1,merge=mean"
    words = f"{model}@openvino,openvino-int8 --batch-sizes 3 --repeats 1 --no-memory --device cpu --json"
    command = [sys.executable, "-c", WITH_OPENVINO, *words.split()]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "differs from PyTorch's by 0.001" in done.stderr.splitlines()[-1], done.stderr
    assert [row["status"] for row in json.loads(done.stdout)["rows"]] == ["ok", "ok"]


@pytest.mark.parametrize("model", ["couplformer_micro,num_classes=7,position=learned", "test_vit,in_chans=1"])
def test_the_mode_predictor_answers_for_each_photograph(model, tmp_path):
    case = Case(Subject.parse(model, []), "predictor", (48, 64), 3, "fp32", torch.device("cpu"))
    assert [len(answer.top) for answer in case.prepare(tmp_path)()] == [5] * 3


def test_on_a_gpu_a_preset_leaves_out_the_cpus_modes_and_typed_ones_are_refused(monkeypatch, caplog):
    monkeypatch.setattr(suite, "choose_device", lambda _: torch.device("cuda"))
    monkeypatch.setattr(suite, "describe_hardware", lambda _: {})
    monkeypatch.setattr(suite, "_count", lambda _: {})
    monkeypatch.setattr(suite, "_measure_group", lambda cases, *_: [case.mode for case in cases])
    add_arguments(parser := ArgumentParser())

    def modes(*words):
        return suite.run_benchmark(parser.parse_args(["--preset", "inference", "--batch-sizes", "1", *words]))["rows"]

    assert modes() == ["eager", "optimized", "eager", "compiled"]
    assert "Left out int8, onnx, onnx-int8: those modes need --device cpu" in caplog.text
    for typed in (["--modes", "eager", "onnx"], ["--", "couplformer_micro@eager,onnx"]):
        with pytest.raises(CouplformerError, match="the mode onnx runs on the CPU"):
            modes(*typed)


def test_models_take_arguments_and_modes():
    subject = Subject.parse("couplformer_micro,depths=[1,2],merge=concat@eager,train", ["onnx"])
    assert subject.arguments == {"depths": [1, 2], "merge": "concat"} and subject.modes == ("eager", "train")
    assert all(
        Subject.parse(text, ["eager"]).size == (224, 224)
        for preset in PRESETS.values()
        for text in preset.get("models", [])
    )


@pytest.mark.slow
def test_the_module_measures_without_ray_or_mlflow_and_out_of_memory_is_a_row(tmp_path, monkeypatch):
    monkeypatch.setenv("COUPLFORMER_KERNELS", "0")  # the kernels would take the wide MLP in pieces that fit
    for blocked in ("ray", "mlflow", "pydantic", "pyarrow", "pycocotools", "onnx"):
        (tmp_path / f"{blocked}.py").write_text("raise ImportError")
    models = ["couplformer_micro@eager,train", "couplformer_micro,mlp_ratio=300,depths=1,patch_size=1@eager"]
    options = [
        "--sizes",
        "8",
        "96x64",
        "--repeats",
        "2",
        "--memory-limit",
        "1500",
        "--device",
        "cpu",
        "--out",
        "out",
        "--json",
    ]
    out = subprocess.check_output([sys.executable, "-m", "couplformer.benchmark", *models, *options], cwd=tmp_path)
    result = json.loads(out)
    assert [row["status"] for row in result["rows"]] == ["ok"] * 5 + ["out of memory"]
    eager, train, wide = result["rows"][:3]
    assert eager["speedup"] == train["speedup"] == 1 and eager["p95_ms"] >= eager["median_ms"] > 0
    assert wide["speedup"] == pytest.approx(
        sum(a / b for a, b in zip(eager["round_ms"], wide["round_ms"], strict=True)) / 2
    )
    assert result["rows"][4]["peak_memory_mib"] > train["peak_memory_mib"] and train["kept_mib_per_image"] > 0
    assert result["hardware"]["threads"] >= 1 and "out of memory" in (tmp_path / "out/benchmark.md").read_text()
    assert (tmp_path / "out/resolution.png").read_bytes().startswith(b"\x89PNG")


def test_the_command_replaces_only_its_own_report(tmp_path, monkeypatch, capsys):
    words = "couplformer_micro --modes eager --sizes 8 --repeats 1 --no-memory --device cpu --out"
    monkeypatch.setattr(sys, "argv", ["benchmark", *words.split(), str(tmp_path)])
    main()
    main()
    (tmp_path / "benchmark.md").write_text("my notes")
    with pytest.raises(SystemExit, match="2"):
        main()
    assert "--overwrite" in capsys.readouterr().err and (tmp_path / "benchmark.md").read_text() == "my notes"
