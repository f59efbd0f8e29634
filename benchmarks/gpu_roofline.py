"""A model of an H100's time for one training step, beside compiled Swin-T's. It measures nothing.

    python tests/support/null_gpu python benchmarks/gpu_roofline.py    # or on any GPU, without the null driver

Every launch of either side is charged alike: the longer of its bytes and its matrix products, and a fixed cost. Our
kernels, PyTorch's and Inductor's all move each number once. Inductor plans its kernels, and none is compiled or run.
"""

import argparse
import collections
import contextlib
import re
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import timm
import torch
import torch.nn.functional as F
from gpu_step import BATCH, DROP_PATH, OURS, SIDE, SWIN
from torch._inductor import config
from torch._inductor.async_compile import AsyncCompile

from couplformer.backends.triton import launching
from couplformer.benchmark.launches import Operation, Work, counting

BYTES_PER_SECOND = 0.8 * 3.35e12  # shares of an H100 SXM's published rates
FLOPS_PER_SECOND = 0.6 * 989e12
SECONDS_PER_LAUNCH = 2e-6


def milliseconds(operation: Operation) -> float:
    busy = max(operation.bytes_moved / BYTES_PER_SECOND, operation.flops / FLOPS_PER_SECOND)
    return 1000 * (busy + SECONDS_PER_LAUNCH)


@contextlib.contextmanager
def inductor_only_plans(counted: list[Work]) -> Iterator[None]:
    """Replace each kernel that Inductor writes by one that adds Inductor's own count of its bytes to the last work."""

    def planned(_: Any, name: str, source: str, *__: Any, **___: Any) -> SimpleNamespace:
        gigabytes = float(re.findall(r"'kernel_num_gb': ([\d.e-]+)", source)[0])
        operation = Operation("Inductor's kernels", round(1e9 * gigabytes), 0)
        return SimpleNamespace(run=lambda *_, **__: counted[-1].operations.append(operation))

    settings = {"benchmark_kernel": True, "force_disable_caches": True, "compile_threads": 1}
    with mock.patch.object(AsyncCompile, "triton", planned), config.patch(settings):
        yield


def step_work(model: Any, compiled: bool) -> tuple[Work, int]:
    """The work of a step with clipping and AdamW, and the most memory that it takes."""
    images = torch.zeros(BATCH, SIDE, SIDE, 3, device="cuda").permute(0, 3, 1, 2)
    labels = torch.zeros(BATCH, dtype=torch.long, device="cuda")
    optimizer = torch.optim.AdamW(model.cuda().parameters(), fused=True)
    runner = torch.compile(model) if compiled else model

    def step() -> None:
        with torch.autocast("cuda", torch.bfloat16):
            loss = F.cross_entropy(runner(images), labels)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()

    counted = [Work()]
    with inductor_only_plans(counted), launching.diverted(lambda launch: None):
        step()  # compiles, and makes the optimiser's state
        torch.cuda.reset_peak_memory_stats()
        step()
        peak = torch.cuda.max_memory_allocated()
        with counting() as work:
            counted.append(work)
            step()
    work.triton_launches.clear()  # their tensors, and this model's, would count towards the next model's memory
    optimizer.state.clear()
    model.to("meta")
    return work, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernels", action="store_true", help="also list where each model's time goes")
    parser.add_argument("--without-peer", action="store_true", help="leave out compiled Swin-T, which takes minutes")
    options = parser.parse_args()

    timm.layers.set_fused_attn(True, experimental=True)
    cases: dict[str, Any] = {} if options.without_peer else {"Swin-T, compiled": (SWIN, {}, True)}
    cases |= {"Swin-T, eager": (SWIN, {}, False)} | {title: (*model, False) for title, model in OURS.items()}
    print("| model | launches | GB moved | TFLOP | peak GiB | modelled ms | speed |\n|---|---|---|---|---|---|---|")
    peer_time = None
    for title, (name, arguments, compiled) in cases.items():
        work, peak = step_work(timm.create_model(name, drop_path_rate=DROP_PATH, **arguments), compiled)
        times: dict[str, float] = collections.defaultdict(float)
        for operation in work.operations:
            times[operation.name] += milliseconds(operation)
        total = sum(times.values())
        peer_time = peer_time or total
        moved = sum(operation.bytes_moved for operation in work.operations)
        flops = sum(operation.flops for operation in work.operations)
        counts = f"{len(work.operations)} | {moved / 1e9:.1f} | {flops / 1e12:.2f} | {peak / 2**30:.2f}"
        print(f"| {title} | {counts} | {total:.1f} | {peer_time / total:.2f}x |", flush=True)
        if options.kernels:
            for kernel in sorted(times, key=times.__getitem__, reverse=True)[:25]:
                print(f"    {times[kernel]:5.2f} ms in {work.launches[kernel]:3} of {kernel}")


if __name__ == "__main__":
    main()
