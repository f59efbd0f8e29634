"""Turn `train.backend` into the back end that every rank of a run uses."""

from dataclasses import dataclass

import torch
from torch import nn

from couplformer import backends, precision
from couplformer.backends import CPU, LEAN, PLAIN, Backend
from couplformer.backends.cpu import NOT_COMPILED
from couplformer.errors import CouplformerError
from couplformer.models.layers import BackendNetwork, Block
from couplformer.models.network import Couplformer, stage_attentions
from couplformer.training.world import World

TRAINING_BYTES_PER_PARAMETER = 16  # the weight, its gradient and AdamW's two moments
MEMORY_SHARE = 0.6  # of the GPU; the rest is for a step's temporary tensors, a detector's heads and fragmentation


@dataclass(frozen=True)
class Choice:
    name: str
    reason: str


@dataclass(frozen=True)
class Step:
    """What the choice needs to know of a training step."""

    dtype: torch.dtype
    is_compiled: bool = False
    pixels: int = 0  # in all the images that one rank passes through the model at once


def apply_backend(model: nn.Module, asked: str, step: Step, world: World) -> Choice:
    """Put the model on its back end. All ranks call this together. A named back end that cannot run is an error."""
    networks = [part for part in model.modules() if isinstance(part, Couplformer)]
    blocks = [part for part in model.modules() if isinstance(part, Block) and part.is_standard()]
    if not blocks:
        reason = "the model has no standard Couplformer block"
        if asked in ("triton", "cpu"):
            raise CouplformerError(backends.declined(backends.BACKENDS[asked], reason))
        if asked != "auto":  # a stem has kernels too
            _set_implementation(model, PLAIN.name)
        elif world.device.type == "cpu" and any(isinstance(part, BackendNetwork) for part in model.modules()):
            reason += "; its other layers take our CPU kernels where they can"
        return Choice(PLAIN.name, reason)

    kernels, fallback = backends.native_choices(world.device)
    if asked == "auto" and blocks[0].implementation != "native":
        return Choice(blocks[0].implementation, "set_implementation chose it")
    if asked in backends.BACKENDS:
        if objection := _objection(backends.BACKENDS[asked], step, world):
            raise CouplformerError(f"{objection}. train.backend=auto takes one that can")
        choice = Choice(asked, "train.backend names it")
    elif asked == "eager":
        choice = _eager_choice(model, networks, fallback, step, world, "train.backend is eager")
    elif objection := _objection(kernels, step, world):
        choice = _eager_choice(model, networks, fallback, step, world, objection)
        if kernels is CPU and (step.is_compiled or step.dtype != torch.float32):
            return choice  # `native` takes the same for these steps by itself, and can still score on the kernels
    else:
        # The model stays `native`, so that an input that the kernels decline, such as a huge grid, still runs.
        return Choice(kernels.name, "it is the fastest on this device")

    _set_implementation(model, choice.name)
    return choice


def _set_implementation(model: nn.Module, name: str) -> None:
    for part in model.modules():
        if isinstance(part, BackendNetwork):
            part.set_implementation(name)


def _objection(backend: Backend, step: Step, world: World) -> str | None:
    """Say why some rank cannot train on `backend`, or score on it. Scoring is in float32."""
    probe = torch.zeros(1, 1, 1, 8, device=world.device)
    reason = NOT_COMPILED if backend is CPU and step.is_compiled else None
    for dtype in (step.dtype, torch.float32):
        with precision.autocast(dtype, world.device):
            reason = reason or backend.declines(probe)
    reasons = world.share(reason)
    for rank, each in enumerate(reasons):
        if each is not None:
            return backends.declined(backend, each if all(reasons) else f"on worker {rank}, {each}")
    return None


def _eager_choice(
    model: nn.Module, networks: list[Couplformer], fastest: Backend, step: Step, world: World, reason: str
) -> Choice:
    if fastest is PLAIN:
        need = TRAINING_BYTES_PER_PARAMETER * sum(parameter.numel() for parameter in model.parameters())
        need += sum(kept_by_plain(network, step) for network in networks)
        if any(world.share(need > MEMORY_SHARE * _device_memory(world.device))):
            return Choice(LEAN.name, f"{reason}; the plain form would need about {need / 2**30:.0f} GiB")
    return Choice(fastest.name, reason)


def kept_by_plain(network: Couplformer, step: Step) -> int:
    """Estimate the bytes that the plain form's blocks keep for the backward pass."""
    arguments = network.arguments
    # For each number of a grid: both norms' inputs in float32, five grids around attention, and GELU's two sides.
    per_number = 8 + step.dtype.itemsize * (5 + 2 * arguments["mlp_ratio"])
    if arguments["merge"] == "concat" or "full" in stage_attentions(arguments):
        per_number += 8  # q and k
    first_grid = step.pixels / network.patch_size**2 * arguments["dim"]
    grids = sum(depth / 2**stage for stage, depth in enumerate(arguments["depths"]))
    return int(per_number * first_grid * grids)


def _device_memory(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).total_memory
