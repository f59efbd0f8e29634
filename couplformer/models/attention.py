"""Coupled attention, and the ordinary attention that it is compared with.

Shape suffixes: B batch, N heads, H rows, W columns, D channels of a head, C = N * D.
A mask is a boolean (B, H, W) that is true on an image's own cells; padding is a suffix of rows and of columns.
"""

import contextlib

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from couplformer.errors import CouplformerError, check_choice

MERGES = ("pool", "concat")
SCALES = ("length", "paper")


def coupled_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    merge: str = "pool",
    scale: str = "length",
    *,
    mask: Tensor | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """Apply (rows kron columns) to `v` without forming it. q, k, v and the result are (B, N, H, W, D)."""
    if q.ndim != 5 or q.shape != k.shape or q.shape[:4] != v.shape[:4]:
        shapes = ", ".join(str(tuple(grid.shape)) for grid in (q, k, v))
        raise CouplformerError(f"q, k and v must each be (batch, heads, H, W, d); got {shapes}")
    rows, columns = coupled_maps(q, k, merge, scale, mask)
    return mix(F.dropout(rows, dropout), F.dropout(columns, dropout), v)


def coupled_maps(q: Tensor, k: Tensor, merge: str, scale: str, mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The row map (B, N, H, H) and the column map (B, N, W, W), in float32 or better."""
    check_choice("merge", merge, MERGES)
    check_choice("scale", scale, SCALES)
    head_dim = q.shape[-1]
    if merge == "pool":
        # `max` keeps only its indices for the backward pass, where the quicker `amax` would keep all of q and k.
        q, k = (x.max(-1, keepdim=True).values if x.requires_grad else x.amax(-1, keepdim=True) for x in (q, k))
    return merged_maps(q, k, head_dim, scale, mask)


def merged_maps(q: Tensor, k: Tensor, head_dim: int, scale: str, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """Both maps from q and k after the merge, so with D channels (`concat`) or one (`pool`)."""
    # Pooled scores share an offset that grows with the grid, and 16 bits would round their differences away.
    with _without_autocast(q.device.type):
        dtype = torch.promote_types(q.dtype, torch.float32)
        # With D between H and W, "everything in a row" and "everything in a column" are both plain views.
        q_BNHDW, k_BNHDW = (grid.transpose(-1, -2).contiguous().to(dtype) for grid in (q, k))
        channels, height, width = q.shape[-1], q.shape[2], q.shape[3]
        valid_rows = valid_columns = None
        if mask is not None:
            q_BNHDW, k_BNHDW = (grid.masked_fill(~mask[:, None, :, None], 0) for grid in (q_BNHDW, k_BNHDW))
            valid_rows, valid_columns = mask[:, None, None, :, 0], mask[:, None, None, 0, :]

        rows = q_BNHDW.flatten(3) @ k_BNHDW.flatten(3).mT
        columns = q_BNHDW.flatten(2, 3).mT @ k_BNHDW.flatten(2, 3)
        if scale == "paper":
            rows, columns = rows * head_dim**-0.25, columns * head_dim**-0.25
        else:
            rows = rows * (_count(valid_columns, width, rows) * channels).rsqrt()
            columns = columns * (_count(valid_rows, height, columns) * channels).rsqrt()
        return _softmax(rows, valid_rows), _softmax(columns, valid_columns)


def mix(rows: Tensor, columns: Tensor, v: Tensor) -> Tensor:
    """(rows kron columns) @ v as two batched products; neither map is broadcast over channels."""
    v_BNHDW = v.transpose(-1, -2).contiguous()
    by_rows = (rows.to(v.dtype) @ v_BNHDW.flatten(3)).view_as(v_BNHDW)
    by_both = (by_rows.flatten(2, 3) @ columns.to(v.dtype).mT).view_as(v_BNHDW)
    return by_both.transpose(-1, -2)


def merge_heads(grid_BNHWD: Tensor) -> Tensor:
    return grid_BNHWD.permute(0, 2, 3, 1, 4).flatten(3)


def _without_autocast(device_type: str) -> contextlib.AbstractContextManager[object]:
    return contextlib.nullcontext() if device_type == "meta" else torch.autocast(device_type, enabled=False)


def _count(valid: Tensor | None, length: int, like: Tensor) -> Tensor:
    """A tensor even without padding, so that an exported graph follows its input's size."""
    return like.new_ones(length).sum() if valid is None else valid.sum(-1, keepdim=True, dtype=like.dtype)


def _softmax(scores: Tensor, valid_keys: Tensor | None) -> Tensor:
    if valid_keys is not None:
        scores = scores.masked_fill(~valid_keys, -torch.inf)
    return scores.softmax(-1)


class GridAttention(nn.Module):
    """The projections around an attention rule. Maps a (B, H, W, C) grid to another."""

    def __init__(self, dim: int, heads: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.heads, self.head_dim, self.dropout = heads, dim // heads, dropout
        self.qkv = nn.Linear(dim, 3 * dim)
        self.proj = nn.Linear(dim, dim)

    def split(self, qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """q, k and v as (B, N, H, W, D) views of the (B, H, W, 3C) product."""
        q, k, v = qkv.unflatten(-1, (3, self.heads, self.head_dim)).permute(3, 0, 4, 1, 2, 5).unbind(0)
        return q, k, v

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float) -> Tensor:
        raise NotImplementedError

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        q, k, v = self.split(self.qkv(x))
        out_BNHWD = self.attend(q, k, v, mask, self.dropout if self.training else 0.0)
        return self.proj(merge_heads(out_BNHWD))


class CoupledAttention(GridAttention):
    def __init__(self, dim: int, heads: int, dropout: float = 0.0, merge: str = "pool", scale: str = "length") -> None:
        super().__init__(dim, heads, dropout)
        self.merge, self.scale = merge, scale

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float) -> Tensor:
        return coupled_attention(q, k, v, self.merge, self.scale, mask=mask, dropout=dropout)

    def maps(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The row and column maps for a grid, for analysis."""
        q, k, _ = self.split(self.qkv(x))
        return coupled_maps(q, k, self.merge, self.scale)

    def extra_repr(self) -> str:
        return f"heads={self.heads}, merge={self.merge}, scale={self.scale}"


class FullAttention(GridAttention):
    """Ordinary attention over all H * W cells, on PyTorch's fused kernel."""

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float) -> Tensor:
        keys = None if mask is None else mask.flatten(1)[:, None, None]
        out = F.scaled_dot_product_attention(q.flatten(2, 3), k.flatten(2, 3), v.flatten(2, 3), keys, dropout)
        return out.unflatten(2, q.shape[2:4])
