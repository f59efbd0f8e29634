"""`optimize_for_inference`: the same float32 function, in the fastest form that we have for the device."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from couplformer import kernels
from couplformer.errors import CouplformerError
from couplformer.kernels import operators
from couplformer.kernels.packed import PANEL, PackedLinear
from couplformer.models import layers, lean
from couplformer.models.attention import CoupledAttention, coupled_maps, merge_heads, merged_maps
from couplformer.models.network import Couplformer, Sizes

PIECE_BYTES = 2 << 20  # of one first-stage grid; a piece's widest tensor is then still in the last-level cache


def optimize_for_inference(model: nn.Module) -> nn.Module:
    """A copy of `model` that can only infer. The original is left as it is.

    On a CPU a Couplformer gets packed weights and fused kernels. On a GPU any model is compiled with its weights
    frozen, at its first call. Anything else comes back in eval mode without gradients.
    """
    model = copy.deepcopy(model).eval().requires_grad_(False)
    weight = next(model.parameters())
    if weight.is_cuda:
        model.compile(options={"freezing": True})
    elif lean.kernels_take(weight.data):
        for parent in list(model.modules()):
            for name, child in parent.named_children():
                if (packed := _packed_form(child)) is not None:
                    setattr(parent, name, packed)
        if type(model) is Couplformer:
            model.__class__ = _InPieces
    return model


class _InPieces(Couplformer):
    @torch.no_grad()
    def forward(self, x: Tensor, sizes: Sizes = None) -> Tensor:
        grid_bytes = 4 * self.arguments["dim"] * x[:1, :1].numel() // self.patch_size**2
        count = max(1, PIECE_BYTES // max(1, grid_bytes))
        if len(x) <= count or (sizes is not None and len(sizes) != len(x)):
            return super().forward(x, sizes)
        pieces = (slice(first, first + count) for first in range(0, len(x), count))
        return torch.cat([Couplformer.forward(self, x[part], None if sizes is None else sizes[part]) for part in pieces])


def _packed_form(module: nn.Module) -> nn.Module | None:
    linears = [part for part in module.modules() if isinstance(part, nn.Linear)]
    if any(side % PANEL for linear in linears for side in linear.weight.shape):
        return None
    if type(module) is layers.Block and module.is_standard():
        return _Block(module)
    return _Merging(module) if type(module) is layers.PatchMerging and module.is_standard() else None


class _NormLinear(nn.Module):
    """A layer norm and the linear layer after it."""

    def __init__(self, norm: nn.LayerNorm, linear: nn.Linear) -> None:
        super().__init__()
        self.gain, self.bias, self.eps, self.linear = norm.weight, norm.bias, norm.eps, PackedLinear(linear)

    def forward(self, x: Tensor, gelu: bool = False) -> Tensor:
        if not lean.kernels_take(x) or not lean.kernels_take(self.gain.data):
            raise CouplformerError("this optimised copy runs only eagerly, in float32 on the CPU; use the original model")
        return self.linear(operators.norm(x, self.gain, self.bias, self.eps), gelu=gelu)


class _Merging(nn.Module):
    def __init__(self, merging: layers.PatchMerging) -> None:
        super().__init__()
        self.reduction = _NormLinear(merging.norm, merging.reduction)

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        return self.reduction(layers.windows(x, mask))


class _Block(nn.Module):
    def __init__(self, block: Any) -> None:
        super().__init__()
        self.qkv, self.proj = _NormLinear(block.norm1, block.attn.qkv), PackedLinear(block.attn.proj)
        self.fc1, self.fc2 = _NormLinear(block.norm2, block.mlp.fc1), PackedLinear(block.mlp.fc2)
        self.attn = block.attn
        del self.attn.qkv, self.attn.proj

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        x = self.proj(self._attend(self.qkv(x), mask), residual=x)
        return self.fc2(self.fc1(x, gelu=True), residual=x)

    def _attend(self, qkv: Tensor, mask: Tensor | None) -> Tensor:
        attn = self.attn
        if not isinstance(attn, CoupledAttention) or attn.head_dim % kernels.LANES:
            return merge_heads(attn.attend(*attn.split(qkv), mask, 0.0))
        if attn.merge == "pool":
            q, k = operators.pool(qkv, attn.heads, keep_places=False)[0].unsqueeze(-1)
            rows, columns = merged_maps(q, k, attn.head_dim, attn.scale, mask)
        else:
            rows, columns = coupled_maps(*attn.split(qkv)[:2], attn.merge, attn.scale, mask)
        return operators.mix(columns, operators.mix(rows, qkv.chunk(3, -1)[2], vertical=True), vertical=False)
