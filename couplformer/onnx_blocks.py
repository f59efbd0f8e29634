"""A Couplformer's blocks, rearranged for ONNX Runtime. They compute the same function, to rounding.

The runtime is quick at products and at moving a head's channels together. It is slow at any transpose of the last
axis, and it makes a separate pass over a grid for each bias.
"""

from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import DropPath
from torch import Tensor, nn

from couplformer.models.attention import CoupledAttention, maps_of_scores, merge_heads, score_scale, with_term
from couplformer.models.grids import convolve
from couplformer.models.layers import Block, has_hooks

SHIFT = 0.5  # a smaller one needs larger weights; a larger one multiplies the weights' rounding errors in int8


def rearrange(parent: nn.Module) -> None:
    """Replace the standard blocks below `parent`. It then takes only batches without padding."""
    for name, child in parent.named_children():
        if type(child) is Block and _is_as_built(child):
            setattr(parent, name, RuntimeBlock(child))
        else:
            rearrange(child)


def _is_as_built(block: Block) -> bool:
    return block.is_standard() and not has_hooks(block) and type(block.drop_path) in (DropPath, nn.Identity)


def _with_norm_and_bias(norm: nn.LayerNorm, linear: nn.Linear) -> Tensor:
    """Return the matrix M for which `linear(norm(x))` is `(standardised(x) + SHIFT) @ M`.

    A standardised cell sums to zero. So the mean of each column of M meets only `SHIFT`, and can carry the bias.
    """
    weight = linear.weight.double()
    bias = linear.bias.double() + weight @ norm.bias.double()
    weight = weight * norm.weight.double()
    weight = weight - weight.mean(1, keepdim=True) + bias[:, None] / (SHIFT * weight.shape[1])
    return weight.T.to(linear.weight.dtype).contiguous()


def _line_means(x: Tensor) -> Tensor:
    """`line_means` as products, which the runtime computes several times as fast as a mean over one inner axis."""
    down, across = (ones / ones.sum() for ones in (x.new_ones(1, length) for length in x.shape[1:3]))
    return torch.cat([(across @ x).squeeze(2), (down @ x.flatten(2)).squeeze(1).unflatten(1, x.shape[2:])], 1)


def _as_gemm(linear: nn.Linear, x: Tensor) -> Tensor:
    """On a matrix of cells, a linear layer is one operator, whose sums start from the bias."""
    return linear(x.flatten(0, 2)).view(*x.shape[:3], -1)


class RuntimeBlock(nn.Module):
    ones: Tensor
    shift: Tensor

    @torch.no_grad()
    def __init__(self, block: Block) -> None:
        super().__init__()
        self.local = block.local
        self.attn: Any = block.attn
        self.fc2 = block.mlp.fc2
        self.eps = block.norm1.eps, block.norm2.eps
        dim = block.attn.qkv.in_features
        self.register_buffer("ones", block.norm1.weight.new_ones(dim))
        self.register_buffer("shift", block.norm1.weight.new_full((dim,), SHIFT))
        qkv = _with_norm_and_bias(block.norm1, block.attn.qkv)
        # Separate products spare the copy that would split the grid.
        parts = qkv.split([2 * dim, dim], 1) if isinstance(block.attn, CoupledAttention) else [qkv]
        self.inputs = nn.ParameterList(part.contiguous() for part in parts)
        self.fc1 = nn.Parameter(_with_norm_and_bias(block.norm2, block.mlp.fc1))

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        assert mask is None
        x = x if self.local is None else self.local(x, None)
        normed = self._shifted(x, self.eps[0])
        is_coupled = isinstance(self.attn, CoupledAttention)
        x = x + (self._coupled(normed) if is_coupled else self.attn.from_qkv(normed @ self.inputs[0], None))
        return x + _as_gemm(self.fc2, F.gelu(self._shifted(x, self.eps[1]) @ self.fc1))

    def _shifted(self, x: Tensor, eps: float) -> Tensor:
        return F.layer_norm(x, self.ones.shape, self.ones, self.shift, eps)

    def _coupled(self, normed: Tensor) -> Tensor:
        attn = self.attn
        if attn.merge == "mean":
            scores = self._mean_scores(normed)
        else:
            scores = self._scores((normed @ self.inputs[0]).unflatten(-1, (-1, attn.head_dim)))
        rows, columns = maps_of_scores(*scores, attn.offset_bias)
        v = normed @ self.inputs[1]
        v_BNHWD = v.unflatten(-1, (attn.heads, -1)).permute(0, 3, 1, 2, 4).contiguous()
        mixed = columns[:, :, None] @ (rows @ v_BNHWD.flatten(3)).view_as(v_BNHWD)
        term = None if attn.value_conv is None else convolve(attn.value_conv, v)
        return _as_gemm(attn.proj, with_term(merge_heads(mixed), term))

    def _mean_scores(self, normed: Tensor) -> tuple[Tensor, Tensor]:
        """The scaled row and column scores. A mean of standardised cells sums to zero too."""
        head_dim = self.attn.head_dim
        qk = (_line_means(normed) @ self.inputs[0]).unflatten(-1, (-1, head_dim)).transpose(1, 2)
        by_axis = (lines.chunk(2, 1) for lines in qk.split(list(normed.shape[1:3]), 2))
        rows, columns = (q @ k.mT * score_scale(self.attn.scale, head_dim, head_dim) for q, k in by_axis)
        return rows, columns

    def _scores(self, qk: Tensor) -> tuple[Tensor, Tensor]:
        """The scaled row and column scores, from (B, H, W, 2N, D)."""
        _, height, width, _, channels = qk.shape
        if self.attn.merge == "pool":
            q, k = qk.amax(-1).permute(0, 3, 1, 2).chunk(2, 1)
            scores = q @ k.mT, q.mT @ k
            channels = 1
        else:
            by_lines = (qk.permute(0, 3, *axes, 4).flatten(3).chunk(2, 1) for axes in ((1, 2), (2, 1)))
            scores = tuple(q @ k.mT for q, k in by_lines)  # type: ignore[assignment]
        # As tensors, the counts follow the input's size in the exported graph.
        terms = (torch.scalar_tensor(length * channels, dtype=qk.dtype) for length in (width, height))
        row_scale, column_scale = (score_scale(self.attn.scale, self.attn.head_dim, count) for count in terms)
        return scores[0] * row_scale, scores[1] * column_scale
