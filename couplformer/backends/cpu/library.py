"""Build the C++ kernels on first use, and call them.

The sources include no PyTorch header, so they build in seconds and work with any PyTorch version.
"""

import ctypes
import functools
import hashlib
import logging
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from couplformer.backends.protocol import SWITCHED_OFF, switched_off

log = logging.getLogger(__name__)

Field = Tensor | int | float | None
Struct = tuple[Field, ...]  # a kernel gets the address of these fields, each in eight bytes

LANES = 8
SOURCES = sorted(file for file in Path(__file__).parent.iterdir() if file.suffix in (".cpp", ".h"))
# The compiler takes a second to read its headers, and in this way it does so once.
AS_ONE_UNIT = (*(f"--include={file}" for file in SOURCES if file.suffix == ".cpp"), "-x", "c++", os.devnull)
FLAGS = (
    "-std=c++17",
    "-O3",
    "-mavx2",
    "-mfma",
    "-ffp-contract=fast",
    "-fno-math-errno",
    "-fopenmp",
    "-fPIC",
    "-shared",
)
WIDE_FLAGS = ("-mavx512f", "-mavx512vl", "-mavx512vnni", "-mprefer-vector-width=256")
BF16_FLAGS = ("-mavx512bf16",)
AMX_FLAGS = ("-DUSE_AMX",)


def _flags() -> tuple[str, ...]:
    """Like PyTorch's own operators, the products keep to AVX2 under ATEN_CPU_CAPABILITY=avx2."""
    has = torch.cpu.get_capabilities()
    if torch.backends.cpu.get_cpu_capability() != "AVX512" or not has.get("avx512_vnni"):
        return FLAGS
    bf16 = BF16_FLAGS if has.get("avx512_bf16") else ()
    return FLAGS + WIDE_FLAGS + bf16 + (AMX_FLAGS if has.get("amx_bf16") else ())


@functools.cache
def _has_avx2() -> bool:
    return sys.platform == "linux" and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


def available() -> bool:
    return why_unavailable() is None


def is_loaded() -> bool:
    """Whether something has needed the kernels already, so that using them costs no build."""
    return bool(_library.cache_info().currsize) and available()


def why_unavailable() -> str | None:
    if switched_off():
        return SWITCHED_OFF
    if not _has_avx2():
        return "it needs Linux and a processor with AVX2"
    return "g++ could not build its kernels" if _library() is None else None


def call(name: str, *arguments: Field | Struct) -> None:
    """Run a kernel on PyTorch's threads. The caller vouches for the tensors' shapes and layout."""
    values = (b"".join(map(_as_c, value)) if isinstance(value, tuple) else _as_c(value) for value in arguments)
    getattr(_library(), name)(_as_c(torch.get_num_threads()), *values)


def _as_c(value: Field) -> Any:
    if isinstance(value, Tensor):
        if not value.is_cpu or value.dtype not in (torch.float32, torch.int8, torch.uint8):
            raise TypeError(f"the CPU kernels were handed {value.dtype} on {value.device}")
        return ctypes.c_void_p(value.data_ptr())
    return ctypes.c_double(value) if isinstance(value, float) else ctypes.c_int64(value or 0)


@functools.cache
def _library() -> ctypes.CDLL | None:
    digest = hashlib.sha256(b"".join(file.read_bytes() for file in SOURCES) + repr(_flags()).encode()).hexdigest()[:16]
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "couplformer"
    built = Path(os.environ.get("COUPLFORMER_CACHE") or usual).absolute() / "kernels" / f"{digest}.so"
    try:
        if not built.exists():
            log.info("Building the CPU kernels, once")
            _build(built)
        return ctypes.CDLL(str(built))
    except (OSError, subprocess.CalledProcessError) as error:
        reason = getattr(error, "stderr", None) or error
        log.warning("Couplformer's CPU kernels could not be built, so it will run more slowly: %s", str(reason)[:500])
        return None


def _assembles(assembly: str) -> bool:
    command = ["g++", "-c", "-x", "assembler", "-", "-o", os.devnull]
    return subprocess.run(command, input=assembly, capture_output=True, text=True, check=False).returncode == 0


def _build(target: Path) -> None:
    # An assembler that does not know AMX would otherwise cost every kernel.
    flags = [flag for flag in _flags() if flag not in AMX_FLAGS or _assembles("tilerelease\n")]
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:  # workers may all build at once
        partial = Path(scratch) / target.name
        # g++, because its OpenMP runtime is the one that PyTorch has loaded: the two then share their threads.
        subprocess.run(["g++", *flags, *AS_ONE_UNIT, "-o", str(partial)], check=True, capture_output=True, text=True)
        partial.replace(target)
