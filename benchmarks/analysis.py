"""What measuring locality costs beside a plain forward pass, on a 200 x 333 grid.

python benchmarks/analysis.py
"""

import multiprocessing
import statistics
from collections.abc import Callable

import timm
import torch

from couplformer.analysis import measure_locality
from couplformer.benchmark.timing import time_in_turn
from couplformer.hardware import peak_memory, process_memory

CPU = torch.device("cpu")


def calls() -> list[Callable[[], object]]:
    model = timm.create_model("couplformer_tiny").eval().requires_grad_(False)
    images = torch.randn(1, 3, 800, 1332)
    return [lambda: model(images), lambda: measure_locality(model, [images])]


def extra_mib(number: int) -> float:
    """Measure the peak memory of one call, less what the process held before it."""
    call = calls()[number]
    before = process_memory("VmRSS") or 0
    call()
    return (peak_memory(CPU) - before) / 2**20


if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        memory = pool.map(extra_mib, [0, 1], chunksize=1)
    seconds = [statistics.median(turn[0] for turn in rounds or ()) for rounds in time_in_turn(calls(), 5, CPU)]
    for unit, (forward, analysis) in {"s": seconds, "MiB": memory}.items():
        print(f"forward {forward:.3g} {unit}, analysis {analysis:.3g} {unit}: {analysis / forward:.2f}x")
