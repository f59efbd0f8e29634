"""What a back end provides, and what the back ends share. Grids are (B, H, W, C), and masks (B, H, W)."""

import os
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from couplformer.errors import CouplformerError
from couplformer.models.attention import CoupledAttention, FullAttention
from couplformer.models.grids import is_exporting

Attention = CoupledAttention | FullAttention
Gradients = tuple[Tensor | None, ...]
SWITCHED_OFF = "COUPLFORMER_KERNELS is 0"


class Backend(Protocol):
    """The three steps that a block is made of. Each joins a linear layer with the cheap operations around it."""

    name: str

    def declines(self, x: Tensor) -> str | None:
        """Say why this back end cannot take a layer's input, or return None if it can."""

    def norm_linear(self, x: Tensor, norm: nn.LayerNorm, linear: nn.Linear) -> tuple[Tensor, Tensor]:
        """Return `x` and `linear(norm(x))`.

        The caller goes on with the returned `x`, so that a backward pass can add its two gradients in one kernel.
        """

    def add_attention(
        self, x: Tensor, qkv: Tensor, attn: Attention, mask: Tensor | None, drop_path: nn.Module
    ) -> Tensor:
        """Return `x + drop_path(attn.proj(the attention of qkv))`."""

    def add_gelu_linear(self, x: Tensor, hidden: Tensor, linear: nn.Linear, drop_path: nn.Module) -> Tensor:
        """Return `x + drop_path(linear(gelu(hidden)))`."""


def switched_off() -> bool:
    return os.environ.get("COUPLFORMER_KERNELS") == "0"


def is_transformed() -> bool:
    """Whether an exporter or `torch.func` is at work. They know PyTorch's operators, and not ours."""
    return is_exporting() or torch.jit.is_tracing() or torch._C._are_functorch_transforms_active()


def saved_tensors(ctx: Any) -> tuple[Any, ...]:
    """Return what the forward pass saved. A backward pass on our kernels cannot itself be differentiated."""
    if torch.is_grad_enabled():
        raise CouplformerError('for gradients of gradients, call model.set_implementation("plain") first')
    return ctx.saved_tensors
