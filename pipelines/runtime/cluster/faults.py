"""Tell the faults that another attempt can survive from those that would only happen again.

CUDA, NCCL, Gloo and the `DataLoader` raise nearly all of them as a `RuntimeError`, so only the text tells.
"""

import errno
import os
import re
import traceback
from collections.abc import Iterable

from data_prep.errors import UnreachableError
from pipelines.runtime.errors import RunFailedError, UsageError, describe, is_users_mistake

WRONG_SET_UP = (
    "no socket interface found|Failed to initialize any NET plugin|Mismatched NCCL version|Duplicate GPU detected"
    "|Multiple Ranks are using the same GPU|ncclInvalidUsage|ncclInvalidArgument|Unable to find (address|interface) for"
)
WRONG_DRIVER = "driver version is insufficient|unsupported display driver|no kernel image is available"
NO_SHARED_MEMORY = (
    r"Bus error|unable to (allocate shared memory|write to file </torch_|resize file </torch_)"
    r"|Error while \w+ shared memory segment"
)
BROKEN_GPU = (
    "uncorrectable (ECC|NVLink) error|unspecified launch failure|launch timed out|nvlink or a hardware error"
    "|busy or unavailable|system not yet initialized|CUDA error: unknown error|CU(BLAS|DNN)_STATUS_EXECUTION_FAILED"
)
WRONG_KERNEL = "device-side assert|illegal memory access|illegal instruction|misaligned address"
DEAD_LOADER = r"DataLoader worker \(pid.*(is killed|exited unexpectedly)|Pin memory thread exited"
LOST_PEER = "gloo|nccl|connection (closed|reset|refused)|broken pipe|socket timeout|wait timeout after"
HOST_MEMORY = "can't allocate memory|bad_alloc|Failed to allocate memory|could not create a primitive"
LOADER_MEMORY = "in DataLoader worker process|in pin memory thread"

FEWER_IMAGES = (
    "Set train.micro_batch_size to auto or to a lower number (the global batch stays the same), and repeat the command."
)
FEWER_LOADERS = "Lower data.loader_workers, or give the node more memory, and repeat the command."


class WorkerLostError(RunFailedError):
    """A worker, its GPU, its node or the storage went away. Trying again may well succeed."""


class PeerLostError(WorkerLostError):
    """A rank lost its connection to another, whose own failure is the one to report."""


def diagnose(error: BaseException, who: str) -> Exception | None:
    """Turn a known fault into an error that names its cause, and whose class says whether to try again."""
    if isinstance(error, UnreachableError):
        return WorkerLostError(str(error))
    if isinstance(error, RunFailedError):
        return error
    if line := _line_with(BROKEN_GPU, error):  # also when it was found while a device was chosen
        return WorkerLostError(f"the GPU of {who} failed: {line}")
    if isinstance(error, Exception) and is_users_mistake(error):
        return error
    if line := _line_with(NO_SHARED_MEMORY, error):
        remedy = "Enlarge /dev/shm, or lower data.loader_workers, and repeat the command."
        return UsageError(f"{who} ran out of shared memory: {line}\n{remedy}")
    if is_dead_loader(error):
        hint = "The usual cause is too little host memory. If it happens again, lower data.loader_workers."
        line = _line_with(DEAD_LOADER, error) or repr(error)
        return WorkerLostError(f"a loader process of {who} died: {line}\n{hint}")
    if isinstance(error, OSError) and not isinstance(error, ConnectionError):
        return error
    if is_short_of_memory(error):
        return UsageError(f"{who} ran out of memory: {_line_with('memory|alloc', error) or type(error).__name__}")
    if line := _line_with(WRONG_DRIVER, error):
        return UsageError(f"{who} has a GPU or a driver that this PyTorch cannot use: {line}")
    if line := _line_with(WRONG_SET_UP, error):
        remedy = "Check NCCL_SOCKET_IFNAME and the other NCCL_* variables; on CPUs, each node's GLOO_SOCKET_IFNAME."
        return UsageError(f"{who} cannot set up its connection to the others: {line}\n{remedy}")
    if _line_with(WRONG_KERNEL, error):  # NCCL may be the first to notice, but the mistake is in the code
        return None
    if line := _line_with(LOST_PEER, error):
        return PeerLostError(f"{who} lost its connection to the others: {line}\n{error}")
    return None


def for_the_driver(error: BaseException, rank: int | None = None) -> Exception:
    """Word the error that this process has met. A `WorkerLostError` means that a new process may get past it."""
    pid, host = os.getpid(), os.uname().nodename
    who = f"process {pid} on {host}" if rank is None else rank_name(rank, pid, host)
    if known := diagnose(error, who):
        return known
    cause = describe(error).splitlines()[0]
    return RunFailedError(f"{who} failed: {cause}\n{''.join(traceback.format_exception(error))}")


def most_telling(errors: Iterable[Exception]) -> Exception:
    """Choose among the ranks' failures. When one rank fails, the others fail too, by losing their connection to it."""
    return min(errors, key=lambda error: (isinstance(error, WorkerLostError), isinstance(error, PeerLostError)))


def is_short_of_memory(error: BaseException) -> bool:
    from couplformer.hardware import is_out_of_memory

    if isinstance(error, OSError):  # from starting a loader process
        return error.errno == errno.ENOMEM
    return isinstance(error, RuntimeError | MemoryError) and (is_out_of_memory(error) or "MemoryError" in str(error))


def fewer_images_help(error: BaseException, on_gpu: bool) -> bool:
    """Tell whether the memory that ran out is the one that a step's images fill."""
    if isinstance(error, OSError) or _line_with(LOADER_MEMORY, error):
        return False
    return not on_gpu or not (isinstance(error, MemoryError) or _line_with(HOST_MEMORY, error))


def is_dead_loader(error: BaseException) -> bool:
    if isinstance(error, ConnectionError | EOFError | FileNotFoundError):  # it died while it handed a batch over
        return any(frame.f_code.co_name == "rebuild_storage_fd" for frame, _ in traceback.walk_tb(error.__traceback__))
    return _line_with(DEAD_LOADER, error) is not None


def rank_name(rank: int, pid: int, host: str) -> str:
    return f"rank {rank} (process {pid} on {host})"


def _line_with(signs: str, error: BaseException) -> str | None:
    """Find the last line with one of the signs. NCCL ends its message with the most exact cause."""
    lines = [line.strip() for line in str(error).splitlines() if re.search(signs, line, re.IGNORECASE)]
    return lines[-1] if lines else None
