"""Linear layers for inference, on weights that are laid out once in the order that the product reads them."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from couplformer.backends.cpu import CPU, mixed_values, mixed_without_gradients
from couplformer.backends.cpu.library import Field, Struct, call
from couplformer.backends.cpu.operators import PANEL, attention_struct, takes_attention
from couplformer.backends.eager import Plain
from couplformer.backends.protocol import takes_means
from couplformer.errors import CouplformerError
from couplformer.models.attention import line_means

INT8_LIMIT = 63
NO_STATE = "an optimised copy has no state_dict; save the original model"


def _check_input(x: Tensor, channels: int) -> None:
    if CPU.declines(x) or x.shape[-1] != channels:
        raise CouplformerError("an optimised copy runs only eagerly, in float32 on the CPU; use the original model")


class PackedLinear(nn.Module):
    """A linear layer, optionally with a norm before it, and GELU and a residual after it.

    Both sides are multiples of `PANEL`. It gives only the channels `outputs` of `linear`.
    """

    def __init__(
        self,
        linear: nn.Linear,
        norm: nn.LayerNorm | None = None,
        int8: bool = False,
        gelu: bool = False,
        bf16: bool = False,
        outputs: slice = slice(None),
    ) -> None:
        super().__init__()
        self.gelu = gelu
        weight = linear.weight.detach()[outputs]
        self.width, self.depth = weight.shape
        bias = weight.new_zeros(self.width) if linear.bias is None else linear.bias.detach()[outputs]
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
        panels = weight.reshape(self.width // PANEL, PANEL, -1, together).transpose(1, 2).contiguous()
        self.dtype = panels.dtype
        self.panels = panels.view(torch.uint8)

    def struct(self) -> Struct:
        """`Layer` of block.h."""
        weights = self.panels, self.dtype.itemsize, self.scales, self.totals, self.bias
        return *weights, self.depth, self.width, self.gelu, self.eps

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        _check_input(x, self.depth)
        y = x.new_empty(*x.shape[:-1], self.width)
        residual = None if residual is None else residual.contiguous()
        call("linear", self.struct(), x.contiguous(), residual, y, x.numel() // self.depth)
        return y

    @property
    def weight(self) -> NoReturn:
        raise CouplformerError(
            "this model reads a linear layer's weight itself, so it cannot be packed; use `export --int8`"
        )

    def _save_to_state_dict(self, *arguments: object) -> NoReturn:
        raise CouplformerError(NO_STATE)

    def extra_repr(self) -> str:
        return f"{self.depth} -> {self.width}, {self.dtype}, norm={self.eps >= 0}"


class PackedMeans(nn.Module):
    """A norm and the qkv layer under `mean`: v for each cell, and q and k for each row and column."""

    def __init__(self, qkv: nn.Linear, norm: nn.LayerNorm, **form: Any) -> None:
        super().__init__()
        self.v = PackedLinear(qkv, norm, outputs=slice(2 * qkv.in_features, None), **form)
        self.qk = PackedLinear(qkv, norm, outputs=slice(2 * qkv.in_features))  # too small to be worth rounding
        self.qk.eps = -1.0  # its inputs are means of cells that are already standardised

    def of_means(self, x: Tensor, mask: Tensor | None) -> Tensor:
        return self.qk(line_means(F.layer_norm(x, x.shape[-1:], eps=self.v.eps), mask))


class Packed(Plain):
    """The back end of a layer whose linear layers are `PackedLinear`: the norms and GELU are already inside those."""

    name = "packed"

    def declines(self, x: Tensor) -> str | None:
        return CPU.declines(x)

    def block(self, x: Tensor, block: Any, mask: Tensor | None) -> Tensor:
        attn, mlp = block.attn, block.mlp
        if mask is None and takes_attention(attn):
            return whole_blocks(x, [block])
        if takes_means(attn):
            qkv: Any = attn.qkv
            v = qkv.v(x)  # first, since it refuses an input that the kernels cannot read
            mixed = mixed_values(*attn.mean_maps(qkv.of_means(x, mask), x.shape[1], mask), v, attn, mask)
        else:
            mixed = mixed_without_gradients(attn.qkv(x), attn, mask)
        x = attn.proj(mixed, residual=x)
        return mlp.fc2(mlp.fc1(x), residual=x)

    def norm_linear(self, x: Tensor, norm: nn.LayerNorm, linear: Any) -> Tensor:
        return linear(x)


def whole_blocks(x: Tensor, blocks: Sequence[Any]) -> Tensor:
    """Run packed blocks in one call, without their `local` terms. The kernels must take their attention."""
    structs: list[Field] = []
    widest = 0
    for block in blocks:
        attn, mlp = block.attn, block.mlp
        qkv, fc1 = attn.qkv, mlp.fc1
        _check_input(x, fc1.depth)
        qkv, qk = (qkv.v, qkv.qk) if isinstance(qkv, PackedMeans) else (qkv, qkv)
        structs += attention_struct(attn, *x.shape[:3])  # and the layers: `Block` of block.cpp
        for layer in (qkv, qk, attn.proj, fc1, mlp.fc2):
            structs += layer.struct()
        widest = max(widest, qkv.width + qkv.depth, fc1.width)
    work = x.new_empty(*x.shape[:3], x.shape[3] + widest)
    y = x.new_empty(x.shape)
    call("run_blocks", tuple(structs), len(blocks), x.contiguous(), work, y)
    return y


PACKED = Packed()
