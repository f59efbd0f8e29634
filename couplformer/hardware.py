"""The device that a model runs on, and its memory."""

import contextlib
import ctypes
import functools
import gc
import logging
import os
import platform
import re
import resource
from pathlib import Path

import torch

from couplformer.errors import CouplformerError

log = logging.getLogger(__name__)


def choose_device(text: str) -> torch.device:
    if text == "auto":
        return _first_usable_device()
    try:
        device = torch.device(text)
        torch.empty(0, device=device)
        if device.type == "cuda" and device.index is not None:
            torch.cuda.set_device(device)  # or pinning memory would open the first GPU too
    except (RuntimeError, AssertionError) as error:
        raise CouplformerError(f"cannot use the device {text!r}: {str(error).splitlines()[0]}") from error
    return device


def _first_usable_device() -> torch.device:
    numbers = usable_gpu_numbers()
    if not numbers:
        return torch.device("cpu")
    return torch.device("cuda") if numbers[0] == 0 else choose_device(f"cuda:{numbers[0]}")


def usable_gpu_numbers() -> list[int]:
    """List the GPUs that this PyTorch can run on. `device_count` also counts the others."""
    count = torch.cuda.device_count()
    if count and not torch.cuda.is_available():
        _warn_once(f"The GPUs are left out: this PyTorch needs a driver for CUDA {torch.version.cuda}")
        return []
    numbers = []
    for number in range(count):
        if reason := why_unsupported(torch.device("cuda", number)):
            _warn_once(f"GPU {number} is left out: {reason}")
        else:
            numbers.append(number)
    return numbers


def why_unsupported(gpu: torch.device) -> str | None:
    major, minor = torch.cuda.get_device_capability(gpu)
    if has_kernels_for((major, minor)):
        return None
    card = f"{torch.cuda.get_device_name(gpu)} (compute capability {major}.{minor})"
    return f"PyTorch {torch.__version__} has no kernels for the {card}"


def has_kernels_for(capability: tuple[int, int]) -> bool:
    """Whether the installed PyTorch was built for such a card. A build that does not say is trusted."""
    builds = re.findall(r"(sm|compute)_(\d+)(\d)(a?)", _built_architectures())
    for kind, major, minor, is_exact in builds:
        built = int(major), int(minor)
        # Machine code (sm) also runs on later cards of its generation, and PTX (compute) on every later card.
        reaches_later = not is_exact and (kind == "compute" or built[0] == capability[0])
        if built == capability or (reaches_later and built < capability):
            return True
    return not builds


def _built_architectures() -> str:
    # `torch.cuda.get_arch_list` is empty on a machine without a GPU, such as the head of a cluster.
    return (torch._C._cuda_getArchFlags() or "") if torch.version.cuda else ""


@functools.cache
def _warn_once(message: str) -> None:
    log.warning(message)


def keep_freed_memory() -> None:
    """glibc gives a step's activations back to the system, and the next step pays a page fault for every 4 kB."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, top_pad, mmap_threshold = -1, -2, -3
        for option, size in ((trim_threshold, 1 << 30), (top_pad, 128 << 20), (mmap_threshold, 32 << 20)):
            ctypes.CDLL(None).mallopt(option, size)


def peak_memory(device: torch.device) -> int:
    """Bytes allocated on a GPU, or resident in this process."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    # On Linux `getrusage` also counts the parent's peak. Elsewhere (macOS) it is in bytes.
    return process_memory("VmHWM") or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def reset_peak_memory(device: torch.device) -> None:
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    else:
        with contextlib.suppress(OSError, AttributeError):  # glibc and Linux
            ctypes.CDLL(None).malloc_trim(0)
            Path("/proc/self/clear_refs").write_text("5")


def process_memory(field: str) -> int | None:
    status = Path("/proc/self/status")
    found = re.search(rf"{field}:\s+(\d+) kB", status.read_text()) if status.exists() else None
    return 1024 * int(found[1]) if found else None


def is_out_of_memory(error: BaseException) -> bool:
    signs: tuple[str, ...] = (
        "can't allocate memory",
        "bad_alloc",
        "Failed to allocate memory",
        "could not create a primitive$",
    )
    signs += ("out of memory", "ALLOC_FAILED")  # CUDA's, NCCL's and cuBLAS's own errors
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or bool(re.search("|".join(signs), str(error)))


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
