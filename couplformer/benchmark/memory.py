"""A case's memory, measured in a process of its own, which no other case has touched and which may run out."""

import functools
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
from couplformer.hardware import peak_memory, process_memory, reset_peak_memory


@dataclass(frozen=True)
class Memory:
    peak: int  # bytes resident in the process, or allocated on the GPU
    kept: int | None  # bytes kept for the backward pass, per image


def measure_memory(case: Case, scratch: Path, limit: int | None) -> Memory:
    """Run the case in a new process. `limit` is in bytes, beyond what the imports take."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])  # import torch once, not once per case
    others = set(multiprocessing.active_children())
    with ProcessPoolExecutor(1, context) as pool:
        try:
            return pool.submit(_measure, case, scratch, limit, torch.get_num_threads()).result()
        except BrokenProcessPool:
            raise RuntimeError("its process died, perhaps for lack of memory") from None
        except KeyboardInterrupt:  # leaving the pool would wait for the case, which can take minutes
            for process in set(multiprocessing.active_children()) - others:
                process.kill()
            raise


def _measure(case: Case, scratch: Path, limit: int | None, threads: int) -> Memory:
    torch.set_num_threads(threads)
    _limit_memory(case.device, limit)
    call = case.prepare(scratch)
    call()  # compiling, packing and the optimiser's state come first
    reset_peak_memory(case.device)
    call()
    peak = peak_memory(case.device)
    del call
    return Memory(peak, _kept_per_image(case) if case.mode == "train" else None)


def _kept_per_image(case: Case) -> int:
    """Measure at two batch sizes, and subtract. That leaves out what does not grow, such as 16-bit weights."""
    model = case.subject.build(case.size).to(case.device).train()
    workload = case.subject.workload
    image = case.images()[:1]
    counts = []
    for batch in (1, 2) if case.batch < 3 else (2, 3):
        images = image.repeat(batch, 1, 1, 1)
        forward = functools.partial(workload.forward, model, targets=workload.targets(model, images))
        with case.autocast():
            counts.append(kept_for_backward(model, images, forward))
    return counts[1] - counts[0]


def _limit_memory(device: torch.device, limit: int | None) -> None:
    """Make an allocation fail before the machine starts to swap or to end other programs."""
    if device.type == "cuda":
        if limit:
            share = limit / torch.cuda.get_device_properties(device).total_memory
            torch.cuda.set_per_process_memory_fraction(min(1.0, share), device.index or 0)
        return
    in_use = process_memory("VmData")
    if not in_use:  # not Linux
        return
    available = re.search(r"MemAvailable:\s+(\d+) kB", Path("/proc/meminfo").read_text())
    _, hard_limit = resource.getrlimit(resource.RLIMIT_DATA)
    if available and hard_limit == resource.RLIM_INFINITY:
        limit = limit or int(0.9 * 1024 * int(available[1]))
        resource.setrlimit(resource.RLIMIT_DATA, (in_use + limit, hard_limit))
