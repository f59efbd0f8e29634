"""Two H100s that run nothing: `driver.cpp`, loaded in the place of NVIDIA's libraries.

Under it `torch.cuda.is_available()` is true, and autocast, the backward pass, the allocator, Triton's compiler and
launcher, Inductor and CUDA graphs all run their real code. Whatever is copied back to the host is zero.
It has no NCCL and no nvJPEG.

    python tests/support/null_gpu COMMAND ...    runs a command under it
"""

import collections
import contextlib
import ctypes
import hashlib
import importlib.metadata
import os
import re
import subprocess
import sysconfig
import tempfile
from pathlib import Path

SOURCE = Path(__file__).with_name("driver.cpp")
PACKAGES = Path(sysconfig.get_path("purelib"))
TRITON = PACKAGES / "triton/backends/nvidia"
LIBRARY = "libcuda.so.1"
EVENTS = ("launches", "triton_launches", "replays", "waits", "pageable_copies", "pinned_copies", "faults")
LEFT_REAL = re.compile(r"GetVersion$|cudnnGet\w*String|cudnnGetProperty|cudnnGetCudartVersion")  # they need no card


def is_possible():
    """It needs PyTorch's build for CUDA, with the headers that come with that."""
    return any(PACKAGES.glob("nvidia/*/include/driver_types.h")) and TRITON.is_dir()


def environment():
    """The variables of a process that sees the null GPUs. The driver is built at the first call."""
    versions = " ".join(importlib.metadata.version(name) for name in ("torch", "torchvision", "triton"))
    digest = hashlib.sha256(SOURCE.read_bytes() + versions.encode()).hexdigest()[:12]
    folder = Path(tempfile.gettempdir()) / f"couplformer-null-gpu-{os.getuid()}"
    built = folder / digest
    if not (built / LIBRARY).exists():
        built.mkdir(parents=True, exist_ok=True)
        _build(built / LIBRARY)
    return {
        "LD_PRELOAD": str(built / LIBRARY),
        "LD_LIBRARY_PATH": str(built),
        "TRITON_LIBCUDA_PATH": str(built),
        "TRITON_INTERPRET": "0",
        # Tuning on a card that takes no time would leave wrong choices in the usual caches.
        "TRITON_CACHE_DIR": str(folder / "triton"),
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
        "TORCH_CUDNN_SDPA_DEPRIORITIZED": "1",  # cuDNN's attention asks more of cuDNN than the driver can answer
    }


def _build(library):
    with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
        ours, others, linked = (Path(scratch) / name for name in ("driver.o", "others.c", LIBRARY))
        runtime_headers = next(PACKAGES.glob("nvidia/*/include/driver_types.h")).parent
        includes = [f"-I{runtime_headers}", f"-I{TRITON / 'include'}"]
        subprocess.run(["g++", "-std=c++17", "-O1", "-fPIC", "-c", SOURCE, *includes, "-o", ours], check=True)
        missing = _called_functions() - _symbols("--defined-only", ours)
        others.write_text("".join(f"int {name}(void) {{ return 0; }}\n" for name in sorted(missing)))
        link = ["-shared", f"-Wl,-soname,{LIBRARY}", "-fPIC", ours, "-x", "c", others, "-ldl", "-o", linked]
        subprocess.run(["g++", *link], check=True)
        linked.replace(library)


def _called_functions():
    """Every function of CUDA, cuBLAS and cuDNN that PyTorch, torchvision or Triton calls."""
    libraries = [*PACKAGES.glob("torch/lib/lib*torch*.so"), *PACKAGES.glob("torch/lib/libc10*.so")]
    imported = _symbols("--dynamic", "--undefined-only", *libraries, *PACKAGES.glob("torchvision/*.so"))
    names = {name for name in imported if re.match(r"_*cuda[A-Z]|cublas|cudnn", name)}
    names |= set(re.findall(r"\bcu[A-Z]\w+", (TRITON / "driver.c").read_text())) | {"cuInit"}
    return {name for name in names if not LEFT_REAL.search(name)}


def _symbols(*arguments):
    listed = subprocess.check_output(["nm", "--format=just-symbols", *arguments], text=True)
    return {line.partition("@")[0] for line in listed.split()}


def driver():
    """The loaded driver, in a process that runs under it."""
    return ctypes.CDLL(LIBRARY)


@contextlib.contextmanager
def counting():
    """Yield a counter, which is filled at the end with what the driver was asked to do meanwhile."""
    count = driver().null_gpu_count
    before = [count(number) for number in range(len(EVENTS))]
    events = collections.Counter()
    yield events
    events.update({name: count(number) - before[number] for number, name in enumerate(EVENTS)})
