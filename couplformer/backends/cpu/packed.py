"""Linear layers for inference, on weights that are laid out once in the order that the product reads them."""

from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from couplformer.backends.cpu import CPU, mixed_without_gradients
from couplformer.backends.cpu.library import call
from couplformer.backends.cpu.operators import PANEL
from couplformer.backends.protocol import Attention
from couplformer.errors import CouplformerError

INT8_LIMIT = 63
NO_STATE = "an optimised copy has no state_dict; save the original model"


class PackedLinear(nn.Module):
    """A linear layer, optionally with a norm before it, and GELU and a residual after it.

    Both sides are multiples of `PANEL`.
    """

    def __init__(
        self,
        linear: nn.Linear,
        norm: nn.LayerNorm | None = None,
        int8: bool = False,
        gelu: bool = False,
        bf16: bool = False,
    ) -> None:
        super().__init__()
        self.gelu = gelu
        self.width, self.depth = linear.weight.shape
        weight = linear.weight.detach()
        bias = weight.new_zeros(self.width) if linear.bias is None else linear.bias.detach()
        if norm is not None:
            bias = bias + weight @ norm.bias.detach()
            weight = weight * norm.weight.detach()
        self.eps = -1.0 if norm is None else float(norm.eps)
        # Not buffers: `.to()` must not change what the kernel expects to find.
        self.bias = bias.clone()
        self.scales = self.totals = None
        if int8:
            self.scales = weight.abs().amax(1).clamp(min=1e-20) / INT8_LIMIT
            weight = (weight / self.scales[:, None]).round().to(torch.int8)
            self.totals = weight.sum(1) * self.scales
        elif bf16:
            weight = weight.bfloat16()
        together = 4 // weight.itemsize  # the product reads four bytes of each channel at a time
        self.panels = weight.reshape(self.width // PANEL, PANEL, -1, together).transpose(1, 2).contiguous()

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if CPU.declines(x) or x.shape[-1] != self.depth:
            raise CouplformerError("an optimised copy runs only eagerly, in float32 on the CPU; use the original model")
        y = x.new_empty(*x.shape[:-1], self.width)
        layer = self.panels.view(torch.uint8), self.panels.itemsize, self.scales, self.totals, self.bias
        sizes = x.numel() // self.depth, self.depth, self.width
        call(
            "linear",
            x.contiguous(),
            *layer,
            None if residual is None else residual.contiguous(),
            y,
            *sizes,
            self.gelu,
            self.eps,
        )
        return y

    @property
    def weight(self) -> NoReturn:
        raise CouplformerError(
            "this model reads a linear layer's weight itself, so it cannot be packed; use `export --int8`"
        )

    def _save_to_state_dict(self, *arguments: object) -> NoReturn:
        raise CouplformerError(NO_STATE)

    def extra_repr(self) -> str:
        return f"{self.depth} -> {self.width}, {self.panels.dtype}, norm={self.eps >= 0}"


class Packed:
    """The back end of a layer whose linear layers are `PackedLinear`: the norms and GELU are already inside those."""

    name = "packed"

    def declines(self, x: Tensor) -> str | None:
        return CPU.declines(x)

    def norm_linear(self, x: Tensor, norm: nn.LayerNorm, linear: Any) -> tuple[Tensor, Tensor]:
        return x, linear(x)

    def add_attention(
        self, x: Tensor, qkv: Tensor, attn: Attention, mask: Tensor | None, drop_path: nn.Module
    ) -> Tensor:
        return attn.proj(mixed_without_gradients(qkv, attn, mask), residual=x)

    def add_gelu_linear(self, x: Tensor, hidden: Tensor, linear: Any, drop_path: nn.Module) -> Tensor:
        return linear(hidden, residual=x)


PACKED = Packed()
