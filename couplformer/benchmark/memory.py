"""A case's memory, measured in a process of its own: a peak cannot be reset, and running out must not end the rest."""

import multiprocessing
import re
import resource
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from pathlib import Path

import torch

from couplformer.benchmark.cases import Case
from couplformer.benchmark.counting import kept_for_backward
from couplformer.hardware import is_out_of_memory, peak_memory, process_memory


@dataclass(frozen=True)
class Memory:
    peak: int  # bytes resident in the process, or allocated on the GPU
    kept: int | None  # bytes kept for the backward pass


def measure_memory(case: Case, scratch: Path, limit: int | None) -> Memory | None:
    """None if the case runs out of memory. `limit` is in bytes, beyond what the imports take."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])  # import torch once, not once per case
    with ProcessPoolExecutor(1, context) as pool:
        try:
            return pool.submit(_measure, case, scratch, limit, torch.get_num_threads()).result()
        except BrokenProcessPool:  # the kernel ended it, or a library gave up on a failed allocation
            return None


def _measure(case: Case, scratch: Path, limit: int | None, threads: int) -> Memory | None:
    torch.set_num_threads(threads)
    _limit_memory(case.device, limit)
    try:
        call = case.prepare(scratch)
        for _ in range(2):  # the optimiser's state exists only after a first step
            call()
        peak, kept = peak_memory(case.device), None
        del call
        if case.mode == "train":
            with case.autocast():
                kept = kept_for_backward(case.subject.build(case.size).to(case.device).train(), case.images())
    except Exception as error:
        if is_out_of_memory(error):
            return None
        raise
    return Memory(peak, kept)


def _limit_memory(device: torch.device, limit: int | None) -> None:
    """Make an allocation fail before the machine starts to swap or to end other programs."""
    if device.type == "cuda":
        if limit:
            share = limit / torch.cuda.get_device_properties(device).total_memory
            torch.cuda.set_per_process_memory_fraction(min(1.0, share), device.index or 0)
    elif (in_use := process_memory("VmData")) and (
        free := re.search(r"MemAvailable:\s+(\d+)", Path("/proc/meminfo").read_text())
    ):
        hard = resource.getrlimit(resource.RLIMIT_DATA)[1]
        if hard == resource.RLIM_INFINITY:
            resource.setrlimit(resource.RLIMIT_DATA, (in_use + (limit or int(0.9 * 1024 * int(free[1]))), hard))
