"""The room in `/dev/shm` through which loader processes pass their batches."""

import logging
import math
import os
import shutil

from pipelines.runtime.errors import UsageError

log = logging.getLogger(__name__)

SHARED_MEMORY = "/dev/shm"
BATCHES_A_PROCESS = 2  # `DataLoader`'s prefetch
BATCHES_IN_USE = 3  # by the worker itself


def shared_memory_needed(processes: int, batch_bytes: int) -> int:
    """Estimate one worker's peak. Training's batches wait in shared memory while evaluation's loaders run."""
    return 2 * (BATCHES_A_PROCESS * processes + BATCHES_IN_USE) * batch_bytes if processes else 0


def fitting_processes(processes: int, batch_bytes: int, is_asked: bool, may_be_none: bool = False) -> int:
    """Lower a default number of loader processes to what shared memory holds. They would die of a bus error."""
    if not processes or not os.path.isdir(SHARED_MEMORY):
        return processes
    workers = int(os.environ.get("LOCAL_WORLD_SIZE", 1))  # on this node; Ray Train sets it
    free = shutil.disk_usage(SHARED_MEMORY).free
    fitting = max(count for count in range(processes + 1) if workers * shared_memory_needed(count, batch_bytes) <= free)
    if fitting == processes:
        return processes
    needed = math.ceil(workers * shared_memory_needed(processes, batch_bytes) / 2**20)
    problem = (
        f"{SHARED_MEMORY} on {os.uname().nodename} has {free >> 20:,} MiB free, and the loader processes need "
        f"{needed:,} MiB. Enlarge it (Docker: --shm-size; Kubernetes: an emptyDir with `medium: Memory`)"
    )
    if is_asked or not (fitting or may_be_none):
        raise UsageError(f"{problem}, or set data.loader_workers={fitting}.")
    log.warning("%s. Each worker has %d loader processes in place of %d.", problem, fitting, processes)
    return fitting
