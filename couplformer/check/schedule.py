"""The parts of the check, their order, and their share of the time."""

import logging
import os
import time
from collections.abc import Collection
from functools import partial
from typing import Any

import torch

from couplformer.check import back_ends, decoding, speed, training, whole_models
from couplformer.check.processes import FAILED, OUT_OF_TIME, Job, run_apart, run_side_by_side
from couplformer.errors import CouplformerError
from couplformer.hardware import choose_device, describe_hardware

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
PARTS = ("parity", "training", "ranks", "jpeg", "models", "kernels", "speed")
COMPILING_SHARE = 0.4  # of the time
WARM_UP_BYTES = 16 << 30  # room for a training step of Swin-T on the largest input


def run_check(device_name: str, parts: Collection[str], minutes: float) -> dict[str, Any]:
    """Run the parts, the most important first, until the time is up. The result is what `--json` prints."""
    started = time.monotonic()
    device = choose_device(device_name)
    if device.type not in ("cpu", "cuda"):
        raise CouplformerError("the check knows only cpu and cuda devices")
    comparisons = speed.comparisons_for(device) if "speed" in parts else []
    jobs: list[tuple[str, str, Job]] = [
        ("parity", "Parity with the plain form", partial(back_ends.parity_of_back_ends, device)),
        ("training", "A short training run", partial(training.short_training, device)),
        ("ranks", "Two workers", _on_two_cards(device)),
        ("jpeg", "Decoding on the device", partial(decoding.jpeg_decoding, device)),
        ("models", "Whole models", partial(whole_models.whole_models, device)),
        ("kernels", "The slowest kernels", partial(speed.slowest_kernels, speed.comparisons_for(device)[0])),
        *(("speed", comparison.title, comparison.measure) for comparison in comparisons),
    ]

    if device.type == "cuda" and comparisons:
        # One after another, the compilations would take longer than the whole check may. They leave caches on disk.
        log.info("Compiling")
        warm_ups: list[Job] = [partial(speed.warm_up, case) for one in reversed(comparisons) for case in one.cases()]
        run_side_by_side(warm_ups, _warm_ups_at_once(device), started + 60 * minutes * COMPILING_SHARE)

    results = []
    for part, title, job in jobs:
        if part in parts:
            log.info(title)
            results.append({"part": part, "title": title} | run_apart(job, started + 60 * minutes))
    statuses = {result["status"] for result in results}
    return {
        "format_version": FORMAT_VERSION,
        "verdict": "failed" if FAILED in statuses else "incomplete" if OUT_OF_TIME in statuses else "ok",
        "hardware": describe_hardware(device) | _gpu_facts(device),
        "seconds": time.monotonic() - started,
        "parts": results,
    }


def _on_two_cards(device: torch.device) -> Job:
    others = [torch.device("cuda", card) for card in range(torch.cuda.device_count()) if card != (device.index or 0)]
    if device.type != "cuda" or not others:
        return partial(dict, status="unavailable", error="This needs two GPUs.")
    return partial(training.two_ranks, [device, others[0]])


def _warm_ups_at_once(device: torch.device) -> int:
    memory = torch.cuda.get_device_properties(device).total_memory
    return max(1, min(len(os.sched_getaffinity(0)) // 2, memory // WARM_UP_BYTES))


def _gpu_facts(device: torch.device) -> dict[str, str]:
    if device.type != "cuda":
        return {}
    return {"compute_capability": "{}.{}".format(*torch.cuda.get_device_capability(device))}
