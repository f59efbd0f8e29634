"""`train.micro_batch_size=auto`: find what fits, keep to it when the run continues, and halve it if it does not fit."""

import contextlib
import functools
import os
from dataclasses import replace
from pathlib import Path

import psutil
import torch

from couplformer.hardware import describe_hardware, peak_memory, reset_peak_memory
from couplformer.training.backend_choice import TRAINING_BYTES_PER_PARAMETER
from couplformer.training.loop import Batch, BatchSource, Trainer
from couplformer.training.micro_batches import largest_fitting
from data_prep import order
from pipelines.runtime.storage.run_folder import RunFolder
from pipelines.runtime.training.plan import Plan

GPU_SHARE = 0.85  # of the free memory; the rest is for fragmentation, NCCL's buffers and larger batches than the first
HOST_SHARE = 0.5  # the loaders and other programs grow too
CGROUP = Path("/sys/fs/cgroup")


def settle(plan: Plan, trainer: Trainer, batches: BatchSource) -> Plan:
    """Give the trainer a micro-batch size, and return the plan with it in place of `auto`. All ranks call this."""
    file = RunFolder(plan.run).micro_batch
    world = trainer.world
    hardware = describe_hardware(world.device)
    shares = (order.share(trainer.settings.batch_size, rank, world.size) for rank in range(world.size))
    most = max(share.stop - share.start for share in shares)
    situation = {"device": hardware["device"], "gpu_memory_gib": hardware.get("gpu_memory_gib"), "most": most}
    # Free memory varies, and another size would round differently, so a continued run does not measure again.
    stored = file.read_json() if world.rank == 0 and file.is_file() else {}
    size = world.share(stored["size"] if stored.get("found_for") == situation else None)[0]
    if size is None:
        size = min(world.share(_measure(trainer, batches, most)))
        if world.rank == 0:
            file.write_json({"size": size, "found_for": situation})
        world.share(None)  # no rank may come to halve the size before it is stored
    trainer.micro_batch_size = size
    train = plan.recipe.train.model_copy(update={"micro_batch_size": size})
    return replace(plan, recipe=plan.recipe.model_copy(update={"train": train}))


def halve(run: RunFolder, size: int) -> int:
    """Make the next attempt use half of `size`, and return that. Several ranks may do this at once."""
    half = (size + 1) // 2
    run.micro_batch.write_json(run.micro_batch.read_json() | {"size": half})
    return half


def _measure(trainer: Trainer, batches: BatchSource, most: int) -> int:
    device = trainer.world.device
    (batch,) = batches.between(0, 1)
    reset_peak_memory(device)
    if device.type == "cuda":
        torch.cuda.empty_cache()
        in_use = torch.cuda.memory_allocated(device)
        room = GPU_SHARE * torch.cuda.mem_get_info(device)[0]
    else:
        in_use = psutil.Process().memory_info().rss
        room = HOST_SHARE * free_host_memory()
    hosts = trainer.world.share(os.uname().nodename)  # and no rank starts before all have looked
    if device.type != "cuda":
        room /= hosts.count(os.uname().nodename)
    # The optimiser's state and the accumulated gradients do not exist yet.
    room -= TRAINING_BYTES_PER_PARAMETER * sum(p.numel() for p in trainer.model.parameters() if p.requires_grad)
    count = len(batch["images"])
    size = largest_fitting(count, room, functools.partial(_bytes_for, trainer, batch, in_use))
    if device.type == "cuda":
        torch.cuda.empty_cache()  # NCCL allocates outside PyTorch's cache, which the search has filled
    return most if size == count else size  # a rank with a smaller slice must not hold the others back


def _bytes_for(trainer: Trainer, batch: Batch, in_use: int, size: int) -> int:
    reset_peak_memory(trainer.world.device)
    trainer.rehearse({name: values[:size] for name, values in batch.items()})
    return peak_memory(trainer.world.device) - in_use


def free_host_memory() -> int:
    """Count the bytes that this process can still take, within the limits of its container or its SLURM job."""
    free = psutil.virtual_memory().available
    for group in _own_cgroups():
        with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
            limit = int((group / "memory.max").read_text())
            used = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
            free = min(free, limit - int(used["anon"]) - int(used["shmem"]))  # cached files give way
    return free


def _own_cgroups() -> list[Path]:
    file = Path("/proc/self/cgroup")
    lines = file.read_text().splitlines() if file.exists() else []
    own = Path(next((line.removeprefix("0::/") for line in lines if line.startswith("0::/")), ""))
    return [CGROUP / folder for folder in (own, *own.parents)]
