"""The preset `headline`: the benchmarks behind the README's table, and that table."""

import argparse
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from couplformer.benchmark.arguments import HEADLINE, OURS, SWIN
from couplformer.errors import CouplformerError

Row = dict[str, Any]


@dataclass(frozen=True)
class Comparison:
    """Couplformer-T in the fastest of `ours` against Swin-T in the fastest of `theirs`."""

    title: str
    ours: tuple[str, ...]
    theirs: tuple[str, ...]
    precision: str = "fp32"


COMPARISONS = (
    Comparison("optimised inference, against eager", ("optimized",), ("eager",)),
    Comparison("optimised inference, against ONNX Runtime", ("optimized",), ("onnx",)),
    Comparison("both in ONNX Runtime", ("onnx",), ("onnx",)),
    Comparison("both in ONNX Runtime, int8", ("onnx-int8",), ("onnx-int8",)),
    Comparison("both in their best bf16 mode", ("optimized", "compiled"), ("eager", "compiled"), "bf16"),
    Comparison("a training step", ("train",), ("train",)),
)


def parts(options: argparse.Namespace, device: torch.device) -> list[argparse.Namespace]:
    """Return the options of each benchmark that the preset runs."""
    if any(getattr(options, name) for name in ("models", "modes", "batch_sizes", "sizes", "precisions", "baseline")):
        raise CouplformerError(f"--preset {HEADLINE} chooses the models, the modes and the inputs; leave them out")
    onnx = ",onnx,onnx-int8" if device.type == "cpu" else ""
    training = {"models": [f"{OURS}@train", f"{SWIN}@train"]}
    own: list[dict[str, Any]] = [
        {"models": [f"{OURS}@optimized{onnx}", f"{SWIN}@eager{onnx}"], "batch_sizes": [1, 16]},
        training | {"batch_sizes": [1], "sizes": [(224, 224), (448, 448)]},
        training | {"batch_sizes": [8], "no_memory": options.no_memory},
    ]
    if _has_bf16(device):
        models = [f"{OURS}@optimized,compiled", f"{SWIN}@eager,compiled"]
        own.append({"models": models, "batch_sizes": [16], "precisions": ["bf16"]})
    return [argparse.Namespace(**vars(options) | {"no_memory": True} | part) for part in own]


def _has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def figures(rows: list[Row]) -> dict[str, str]:
    """Make the table: what is compared, and how Couplformer-T does."""
    rows = [row for row in rows if row["status"] == "ok"]
    table = {}
    for comparison in COMPARISONS:
        for batch, side in dict.fromkeys((row["batch"], row["height"]) for row in rows):
            alike = {"batch": batch, "height": side, "precision": comparison.precision}
            ours = _fastest(rows, alike | {"model": OURS}, comparison.ours)
            theirs = _fastest(rows, alike | {"model": SWIN}, comparison.theirs)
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
