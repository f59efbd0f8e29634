"""The machine that a figure was measured on."""

import os
import platform
from pathlib import Path

import torch


def describe_hardware(device: torch.device) -> dict[str, str | int]:
    facts: dict[str, str | int] = {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "cpu": _cpu_name(),
        "cpu_features": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "memory_gib": round(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30),
        "system": platform.platform(),
        "torch": str(torch.__version__),
    }
    if device.type == "cuda":
        facts["gpu_memory_gib"] = round(torch.cuda.get_device_properties(device).total_memory / 2**30)
        facts["cuda"] = str(torch.version.cuda)
    return facts


def _cpu_name() -> str:
    about = Path("/proc/cpuinfo")
    lines = about.read_text().splitlines() if about.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or platform.machine())
