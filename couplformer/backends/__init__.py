"""The back ends that a block can compute on, and the choice among them. docs/guides/gpu.md says how to add one."""

import functools
import logging

import torch
from torch import Tensor

from couplformer.backends.cpu import CPU
from couplformer.backends.eager import LEAN, PLAIN
from couplformer.backends.protocol import SWITCHED_OFF, Backend
from couplformer.backends.triton import TRITON
from couplformer.errors import CouplformerError

log = logging.getLogger(__name__)

BACKENDS: dict[str, Backend] = {"triton": TRITON, "cpu": CPU, "lean": LEAN, "plain": PLAIN}
IMPLEMENTATIONS = ("native", *BACKENDS)


def for_input(implementation: str, x: Tensor) -> Backend:
    """Choose the back end for a layer's input. One that was asked for by name and declines it is an error."""
    if implementation != "native":
        backend = BACKENDS[implementation]
        if reason := backend.declines(x):
            raise CouplformerError(declined(backend, reason))
        return backend

    kernels, fallback = native_choices(x.device)
    reason = kernels.declines(x)
    if reason is None:
        return kernels
    if x.is_cuda and reason != SWITCHED_OFF:
        _warn(declined(kernels, reason))
    return fallback


def native_choices(device: torch.device) -> tuple[Backend, Backend]:
    """Our kernels for a device, and what runs where they decline.

    On a GPU that is not `lean`, because launching its extra operators takes longer than the GPU needs to run them.
    """
    return (TRITON, PLAIN) if device.type == "cuda" else (CPU, LEAN)


def declined(backend: Backend, reason: str) -> str:
    return f"the {backend.name} back end cannot be used: {reason}"


@torch.compiler.assume_constant_result  # so that it is called while tracing, and is no part of the graph
def _warn(message: str) -> None:
    _warn_once(message)


@functools.cache
def _warn_once(message: str) -> None:
    log.warning("Couplformer runs on PyTorch's slower operators, since %s", message)
