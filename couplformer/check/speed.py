"""The parts of the check that ask how fast: the benchmark against Swin-T, and a profile of one training step."""

import argparse
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.profiler import DeviceType, ProfilerActivity, profile

from couplformer import backends, precision
from couplformer.benchmark.arguments import OURS, SWIN, add_arguments
from couplformer.benchmark.cases import Case, Subject
from couplformer.benchmark.suite import run_benchmark
from couplformer.check.processes import FAILED, OK
from couplformer.hardware import choose_device

KERNELS_SHOWN = 12
# The paper's batch, and as many large images as a detector's GPU usually takes.
GPU_INPUTS = [(128, (224, 224)), (2, (800, 1333))]
CPU_INPUTS = [(8, (224, 224)), (1, (800, 1333))]


@dataclass(frozen=True)
class Comparison:
    """Inference and a training step of `couplformer_tiny` and of Swin-T, both in the same mode."""

    device: torch.device
    precision: str
    batch: int
    size: tuple[int, int]
    is_compiled: bool = False

    @property
    def title(self) -> str:
        form = "compiled" if self.is_compiled else "eager"
        return f"Against Swin-T: {form}, {self.precision}, {self.batch} x {self.size[0]} x {self.size[1]}"

    @property
    def modes(self) -> list[str]:
        return ["optimized", "train-compiled"] if self.is_compiled else ["eager", "train"]

    def case(self, model: str, mode: str) -> Case:
        return Case(Subject.parse(model, [mode]), mode, self.size, self.batch, self.precision, self.device)

    def cases(self) -> list[Case]:
        """The cases that have something to compile, the slowest to compile first."""
        models = (SWIN, OURS) if self.is_compiled else (OURS,)
        return [self.case(model, mode) for mode in reversed(self.modes) for model in models]

    def measure(self) -> dict[str, Any]:
        _forget_autotuning()
        parser = argparse.ArgumentParser()
        add_arguments(parser)
        options = parser.parse_args([OURS, SWIN])
        options.device = str(self.device)
        options.modes = self.modes
        options.precisions = [self.precision]
        options.batch_sizes = [self.batch]
        options.sizes = [self.size]
        options.repeats = 5 if self.device.type == "cuda" else 3
        options.no_memory = self.is_compiled  # measuring it would trace each model once more
        result = run_benchmark(options)
        has_failed = any(row["status"] == "failed" and row["model"] == OURS for row in result["rows"])
        with precision.autocast(precision.DTYPES[self.precision], self.device):
            backend = backends.for_input("native", torch.zeros(1, 1, 1, 8, device=self.device))
        return result | {"backend": backend.name, "status": FAILED if has_failed else OK}


def comparisons_for(device: torch.device) -> list[Comparison]:
    if device.type == "cpu":
        return [Comparison(device, "fp32", batch, size) for batch, size in CPU_INPUTS]
    name = "bf16" if precision.compute_dtype("auto", device) == torch.bfloat16 else "fp16"
    return [Comparison(device, name, *each, is_compiled) for is_compiled in (False, True) for each in GPU_INPUTS]


def warm_up(case: Case) -> dict[str, Any]:
    _forget_autotuning()
    choose_device(str(case.device))
    case.prepare(Path())()
    return {}


def _forget_autotuning() -> None:
    """Keep Inductor from storing its choice of tiles: the warm-ups share the GPU, so their timings mislead it."""
    from torch._inductor import config

    config.autotune_local_cache = False


def slowest_kernels(comparison: Comparison) -> dict[str, Any]:
    """Profile a training step of `couplformer_tiny`. On a CPU the rows are operators."""
    on_gpu = choose_device(str(comparison.device)).type == "cuda"
    step = comparison.case(OURS, "train").prepare(Path())
    try:
        step()
        with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]) as profiler:
            step()
            if on_gpu:
                torch.cuda.synchronize()
    except torch.OutOfMemoryError:
        return {"status": "out of memory"}

    kind = DeviceType.CUDA if on_gpu else DeviceType.CPU
    events = [event for event in profiler.key_averages() if event.device_type == kind]
    times = [(event.self_device_time_total if on_gpu else event.self_cpu_time_total) / 1000 for event in events]
    rows = [
        {"kernel": event.key, "calls": event.count, "ms": ms, "share": ms / sum(times)}
        for event, ms in zip(events, times, strict=True)
    ]
    return {"rows": sorted(rows, key=lambda row: -row["ms"])[:KERNELS_SHOWN], "total_ms": sum(times)}
