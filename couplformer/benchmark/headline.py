"""The preset `headline`: the benchmarks behind the README's table, and that table."""

import argparse
import logging
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from couplformer.benchmark import openvino_peer
from couplformer.benchmark.arguments import FAST, HEADLINE, MEAN, OURS, SWIN, TINY_VIT
from couplformer.benchmark.cases import CPU_MODES
from couplformer.errors import CouplformerError

log = logging.getLogger(__name__)

Row = dict[str, Any]


@dataclass(frozen=True)
class Comparison:
    """Our model in the fastest of `ours` against a peer in the fastest of `theirs`."""

    title: str
    ours: tuple[str, ...]
    theirs: tuple[str, ...]
    model: str = MEAN
    peer: str = SWIN
    precision: str = "fp32"


INFERENCE = (
    Comparison("optimised, against OpenVINO", ("optimized",), ("openvino",)),
    Comparison("optimised, against TinyViT-21M in OpenVINO", ("optimized",), ("openvino",), peer=TINY_VIT),
    Comparison("int8, against ONNX Runtime in int8", ("int8",), ("onnx-int8",)),
    Comparison("int8, against OpenVINO in int8", ("int8",), ("openvino-int8",)),
    Comparison("Predictor on swin_in1k_fast, against OpenVINO", ("predictor",), ("openvino",), model=FAST),
    Comparison("merge=pool, optimised, against OpenVINO", ("optimized",), ("openvino",), model=OURS),
    Comparison("both in ONNX Runtime", ("onnx",), ("onnx",)),
    Comparison("both in ONNX Runtime, int8", ("onnx-int8",), ("onnx-int8",)),
    Comparison("optimised, against eager", ("optimized",), ("eager",)),
)
TRAINING = Comparison("a training step", ("train",), ("train",))
BF16 = Comparison("both in their best bf16 mode", ("optimized", "compiled"), ("eager", "compiled"), precision="bf16")


def parts(options: argparse.Namespace, device: torch.device) -> list[argparse.Namespace]:
    """Return the options of each benchmark that the preset runs."""
    if any(getattr(options, name) for name in ("models", "modes", "batch_sizes", "sizes", "precisions", "baseline")):
        raise CouplformerError(f"--preset {HEADLINE} chooses the models, the modes and the inputs; leave them out")
    left_out = set(filter(openvino_peer.is_missing, CPU_MODES)) if device.type == "cpu" else set(CPU_MODES)
    if left_out and device.type == "cpu":
        log.warning("Left out %s, the fastest peer. To add it: %s", ", ".join(sorted(left_out)), openvino_peer.INSTALL)
    possible = [one for one in INFERENCE if left_out.isdisjoint(one.ours + one.theirs)]
    own: list[dict[str, Any]] = [
        {"models": _models(possible), "batch_sizes": [1, 16]},
        {"models": _models([TRAINING]), "batch_sizes": [8], "no_memory": options.no_memory},
    ]
    if _has_bf16(device):
        own.append({"models": _models([BF16]), "batch_sizes": [16], "precisions": ["bf16"]})
    return [argparse.Namespace(**vars(options) | {"no_memory": True} | part) for part in own]


def _models(comparisons: list[Comparison]) -> list[str]:
    """Name each model once, with the modes that the comparisons need of it."""
    modes: dict[str, list[str]] = {}
    for comparison in comparisons:
        modes.setdefault(comparison.peer, []).extend(comparison.theirs)
        modes.setdefault(comparison.model, []).extend(comparison.ours)
    return [f"{model}@{','.join(dict.fromkeys(own))}" for model, own in modes.items()]


def _has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def figures(rows: list[Row]) -> dict[str, str]:
    """Make the table: what is compared, and how Couplformer-T does."""
    rows = [row for row in rows if row["status"] == "ok"]
    table = {}
    for comparison in (*INFERENCE, BF16, TRAINING):
        for batch, side in dict.fromkeys((row["batch"], row["height"]) for row in rows):
            alike = {"batch": batch, "height": side, "precision": comparison.precision}
            ours = _fastest(rows, alike | {"model": comparison.model}, comparison.ours)
            theirs = _fastest(rows, alike | {"model": comparison.peer}, comparison.theirs)
            if not ours or not theirs:
                continue
            ratio = np.median(np.divide(theirs["round_ms"], ours["round_ms"]))
            table[f"{comparison.title}, batch {batch} at {side} px"] = f"{ratio:.2f}x as fast"
            if ours.get("kept_mib_per_image") and theirs.get("kept_mib_per_image"):
                share = ours["kept_mib_per_image"] / theirs["kept_mib_per_image"]
                table["memory kept for the backward pass"] = f"{share:.0%} as much"
    return table


def _fastest(rows: list[Row], wanted: Row, modes: tuple[str, ...]) -> Row | None:
    found = [row for row in rows if wanted.items() <= row.items() and row["mode"] in modes]
    return min(found, key=lambda row: row["median_ms"], default=None)
