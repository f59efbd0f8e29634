"""What a back end provides, and what the back ends share. Grids are (B, H, W, C), and masks (B, H, W)."""

import os
from typing import Any, Protocol, TypeGuard

import torch
from torch import Tensor, nn

from couplformer.errors import CouplformerError
from couplformer.models.attention import CoupledAttention, FullAttention
from couplformer.models.grids import is_exporting

Attention = CoupledAttention | FullAttention
Gradients = tuple[Tensor | None, ...]
SWITCHED_OFF = "COUPLFORMER_KERNELS is 0"


class Backend(Protocol):
    """A way to compute the standard layers."""

    name: str

    def declines(self, x: Tensor) -> str | None:
        """Say why this back end cannot take a layer's input, or return None if it can."""

    def block(self, x: Tensor, block: Any, mask: Tensor | None) -> Tensor:
        """Add a `Block`'s attention to `x`, and then its MLP."""

    def norm(self, x: Tensor, norm: nn.LayerNorm) -> Tensor:
        """Return `norm(x)`, for the stem."""

    def merge_windows(self, x: Tensor, norm: nn.LayerNorm, linear: nn.Linear) -> Tensor:
        """Return `linear(norm(windows(x)))`."""

    def attention(self, qkv: Tensor, attn: Attention, mask: Tensor | None) -> Tensor:
        """Return `attn.proj(the attention of qkv)`: the part of a block that the trial also compares alone."""


def takes_means(attn: Attention) -> TypeGuard[CoupledAttention]:
    """Whether q and k are needed only as line means. A mean commutes with their projection, so it is taken first."""
    return isinstance(attn, CoupledAttention) and attn.merge == "mean"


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
