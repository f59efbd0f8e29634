"""Coupled attention, and the ordinary attention that it is compared with.

Shape suffixes: B batch, N heads, H rows, W columns, D channels of a head, C = N * D.
A mask is a boolean (B, H, W) that is true on an image's own cells; padding is a suffix of rows and of columns.
"""

import contextlib
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from couplformer.errors import CouplformerError, check_choice
from couplformer.models.grids import convolve, zero_padding

MERGES = ("pool", "concat", "mean")
SCALES = ("length", "paper")
BIAS_AT_A_TIME = 1 << 24  # numbers of full attention's offset bias
WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class OffsetBias(NamedTuple):
    """What lets a head prefer near rows and columns. Offsets beyond the radius R share a table's last entry."""

    gain: Tensor  # (N,), the factor of the content scores
    rows: Tensor  # (N, 2R + 1), by the key's row less the query's
    columns: Tensor


def coupled_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    merge: str = "pool",
    scale: str = "length",
    *,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    bias: OffsetBias | None = None,
) -> Tensor:
    """Apply (rows kron columns) to `v` without forming it. q, k, v and the result are (B, N, H, W, D)."""
    if q.ndim != 5 or q.shape != k.shape or q.shape[:4] != v.shape[:4]:
        shapes = ", ".join(str(tuple(grid.shape)) for grid in (q, k, v))
        raise CouplformerError(f"q, k and v must each be (batch, heads, H, W, d); got {shapes}")
    rows, columns = coupled_maps(q, k, merge, scale, mask, bias)
    return mix(F.dropout(rows, dropout), F.dropout(columns, dropout), v)


def coupled_maps(
    q: Tensor, k: Tensor, merge: str, scale: str, mask: Tensor | None = None, bias: OffsetBias | None = None
) -> tuple[Tensor, Tensor]:
    """The row map (B, N, H, H) and the column map (B, N, W, W), in float32 or better."""
    check_choice("merge", merge, MERGES)
    check_choice("scale", scale, SCALES)
    head_dim = q.shape[-1]
    if merge == "mean":
        qk = torch.cat([line_means(merge_heads(grid), mask) for grid in (q, k)], -1)
        return mean_maps(qk, q.shape[1], q.shape[2], scale, mask, bias)
    if merge == "pool":
        # `max` keeps only its indices for the backward pass, where the quicker `amax` would keep all of q and k.
        q, k = (x.max(-1, keepdim=True).values if x.requires_grad else x.amax(-1, keepdim=True) for x in (q, k))
    return merged_maps(q, k, head_dim, scale, mask, bias)


def merged_maps(
    q: Tensor, k: Tensor, head_dim: int, scale: str, mask: Tensor | None, bias: OffsetBias | None
) -> tuple[Tensor, Tensor]:
    """Both maps from q and k after the merge, so with D channels (`concat`) or one (`pool`)."""
    # Pooled scores share an offset that grows with the grid, and 16 bits would round their differences away.
    with _without_autocast(q.device.type):
        dtype = torch.promote_types(q.dtype, torch.float32)
        # With D between H and W, "everything in a row" and "everything in a column" are both plain views.
        q_BNHDW, k_BNHDW = (grid.transpose(-1, -2).contiguous().to(dtype) for grid in (q, k))
        height, width, channels = q.shape[2:]
        valid_rows = valid_columns = None
        if mask is not None:
            q_BNHDW, k_BNHDW = (grid.masked_fill(~mask[:, None, :, None], 0) for grid in (q_BNHDW, k_BNHDW))
            valid_rows, valid_columns = mask[:, None, None, :, 0], mask[:, None, None, 0, :]

        rows = q_BNHDW.flatten(3) @ k_BNHDW.flatten(3).mT
        columns = q_BNHDW.flatten(2, 3).mT @ k_BNHDW.flatten(2, 3)
        rows = rows * score_scale(scale, head_dim, _count(valid_columns, width, rows) * channels)
        columns = columns * score_scale(scale, head_dim, _count(valid_rows, height, columns) * channels)
        return maps_of_scores(rows, columns, bias, valid_rows, valid_columns)


def line_means(x: Tensor, mask: Tensor | None) -> Tensor:
    """The mean of each row and then of each column of a (B, H, W, C) grid, over an image's own cells: (B, H + W, C)."""
    if mask is None:
        return torch.cat([x.mean(2), x.mean(1)], 1)
    x = zero_padding(x, mask)
    own_height, own_width = mask[:, :, :1].sum(1, keepdim=True), mask[:, :1].sum(2, keepdim=True)
    return torch.cat([x.sum(2) / own_width, x.sum(1) / own_height], 1)


def mean_maps(
    qk: Tensor, heads: int, height: int, scale: str, mask: Tensor | None, bias: OffsetBias | None
) -> tuple[Tensor, Tensor]:
    """Both maps under `mean`, from the line means of q and k side by side: (B, H + W, 2C)."""
    with _without_autocast(qk.device.type):
        qk = qk.to(torch.promote_types(qk.dtype, torch.float32))
        q, k = qk.unflatten(-1, (2, heads, -1)).permute(2, 0, 3, 1, 4).unbind(0)
        q = q * score_scale(scale, q.shape[-1], q.shape[-1])
        rows, columns = (q[:, :, lines] @ k[:, :, lines].mT for lines in (slice(height), slice(height, None)))
        valid = () if mask is None else (mask[:, None, None, :, 0], mask[:, None, None, 0, :])
        return maps_of_scores(rows, columns, bias, *valid)


def maps_of_scores(
    rows: Tensor,
    columns: Tensor,
    bias: OffsetBias | None,
    valid_rows: Tensor | None = None,
    valid_columns: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Apply the offset bias, the padding and the softmax to scaled scores."""
    if bias is not None:
        rows = _biased(rows, bias.gain, bias.rows)
        columns = _biased(columns, bias.gain, bias.columns)
    return _softmax(rows, valid_rows), _softmax(columns, valid_columns)


def score_scale(scale: str, head_dim: int, terms: Any) -> Any:
    """The factor of scores that are sums of `terms` products. `terms` is a number, or a tensor of them."""
    return head_dim**-0.25 if scale == "paper" else terms**-0.5


def mix(rows: Tensor, columns: Tensor, v: Tensor) -> Tensor:
    """(rows kron columns) @ v as two batched products; neither map is broadcast over channels."""
    v_BNHDW = v.transpose(-1, -2).contiguous()
    by_rows = (rows.to(v.dtype) @ v_BNHDW.flatten(3)).view_as(v_BNHDW)
    by_both = (by_rows.flatten(2, 3) @ columns.to(v.dtype).mT).view_as(v_BNHDW)
    return by_both.transpose(-1, -2)


def merge_heads(grid_BNHWD: Tensor) -> Tensor:
    return grid_BNHWD.permute(0, 2, 3, 1, 4).flatten(3)


def split_heads(grid: Tensor, heads: int) -> Tensor:
    return grid.unflatten(-1, (heads, -1)).permute(0, 3, 1, 2, 4)


def with_term(mixed: Tensor, term: Tensor | None) -> Tensor:
    return mixed if term is None else mixed + term


def _without_autocast(device_type: str) -> contextlib.AbstractContextManager[object]:
    return contextlib.nullcontext() if device_type == "meta" else torch.autocast(device_type, enabled=False)


def _count(valid: Tensor | None, length: int, like: Tensor) -> Tensor:
    """Count the valid cells. The count is always a tensor, so that an exported graph follows its input's size."""
    return like.new_ones(length).sum() if valid is None else valid.sum(-1, keepdim=True, dtype=like.dtype)


def _biased(scores: Tensor, gain: Tensor, table: Tensor) -> Tensor:
    places = torch.arange(scores.shape[-1], device=scores.device)
    entries = _table_entries(places, scores.shape[-1], table)
    return gain[:, None, None] * scores + torch.einsum("qkr,nr->nqk", entries, table)


def _table_entries(queries: Tensor, keys: int, table: Tensor) -> Tensor:
    """(queries, keys, 2R + 1): one at the table's entry for each pair.

    A product with this picks the entries. Indexing would too, but its backward pass adds in no fixed order.
    """
    radius = table.shape[-1] // 2
    offsets = (torch.arange(keys, device=table.device) - queries[:, None]).clamp(-radius, radius)
    return (offsets[..., None] == torch.arange(-radius, radius + 1, device=table.device)).to(table.dtype)


def _softmax(scores: Tensor, valid_keys: Tensor | None) -> Tensor:
    if valid_keys is not None:
        scores = scores.masked_fill(~valid_keys, -torch.inf)
    return scores.softmax(-1)


class GridAttention(nn.Module):
    """The projections around an attention rule. Maps a (B, H, W, C) grid to another."""

    def __init__(self, dim: int, heads: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.heads = heads
        self.head_dim = dim // heads
        self.dropout = dropout
        self.qkv = nn.Linear(dim, 3 * dim)
        self.proj = nn.Linear(dim, dim)

    def split(self, qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """q, k and v as (B, N, H, W, D) views of the (B, H, W, 3C) product."""
        q, k, v = qkv.unflatten(-1, (3, self.heads, self.head_dim)).permute(3, 0, 4, 1, 2, 5).unbind(0)
        return q, k, v

    @property
    def active_dropout(self) -> float:
        return self.dropout if self.training else 0.0

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float) -> Tensor:
        raise NotImplementedError

    def value_term(self, qkv: Tensor, mask: Tensor | None) -> Tensor | None:
        """A (B, H, W, C) grid that is added to the attention's result before the projection, or None."""
        return None

    def from_qkv(self, qkv: Tensor, mask: Tensor | None) -> Tensor:
        mixed = merge_heads(self.attend(*self.split(qkv), mask, self.active_dropout))
        return self.proj(with_term(mixed, self.value_term(qkv, mask)))

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        return self.from_qkv(self.qkv(x), mask)


class CoupledAttention(GridAttention):
    def __init__(
        self,
        dim: int,
        heads: int,
        dropout: float = 0.0,
        merge: str = "pool",
        scale: str = "length",
        offset_bias: int = 0,
        value_conv: int = 0,
    ) -> None:
        super().__init__(dim, heads, dropout)
        self.merge = merge
        self.scale = scale
        self.radius = offset_bias
        if offset_bias:
            self.gain = nn.Parameter(torch.ones(heads))
            self.row_bias = nn.Parameter(torch.zeros(heads, 2 * offset_bias + 1))
            self.column_bias = nn.Parameter(torch.zeros(heads, 2 * offset_bias + 1))
        self.value_conv = None
        if value_conv:
            self.value_conv = nn.Conv2d(dim, dim, value_conv, padding=value_conv // 2, groups=dim, bias=False)
            nn.init.zeros_(self.value_conv.weight)

    def value_term(self, qkv: Tensor, mask: Tensor | None) -> Tensor | None:
        """`qkv` may also be v alone."""
        if self.value_conv is None:
            return None
        channels = self.heads * self.head_dim
        v = qkv if qkv.shape[-1] == channels else qkv[..., -channels:].contiguous()  # so that q and k can be freed
        return convolve(self.value_conv, zero_padding(v, mask))

    @property
    def offset_bias(self) -> OffsetBias | None:
        return OffsetBias(self.gain, self.row_bias, self.column_bias) if self.radius else None

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float) -> Tensor:
        return coupled_attention(q, k, v, self.merge, self.scale, mask=mask, dropout=dropout, bias=self.offset_bias)

    def split_projection(self) -> tuple[tuple[Tensor, Tensor], tuple[Tensor, Tensor]]:
        """The weight and bias of q and k together, and those of v."""
        weights, biases = (part.split(2 * self.heads * self.head_dim) for part in (self.qkv.weight, self.qkv.bias))
        return (weights[0], biases[0]), (weights[1], biases[1])

    def mean_maps(self, qk: Tensor, height: int, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        """The maps under `mean`, after dropout."""
        rows, columns = mean_maps(qk, self.heads, height, self.scale, mask, self.offset_bias)
        return F.dropout(rows, self.active_dropout), F.dropout(columns, self.active_dropout)

    def maps(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The row and column maps for a grid, for analysis."""
        q, k, _ = self.split(self.qkv(x))
        return coupled_maps(q, k, self.merge, self.scale, bias=self.offset_bias)

    def extra_repr(self) -> str:
        return f"heads={self.heads}, merge={self.merge}, scale={self.scale}, offset_bias={self.radius}"


class FullAttention(GridAttention):
    """Ordinary attention over all H * W cells, on PyTorch's fused kernel."""

    def __init__(self, dim: int, heads: int, dropout: float = 0.0, offset_bias: int = 0) -> None:
        super().__init__(dim, heads, dropout)
        self.radius = offset_bias
        if offset_bias:
            self.gain = nn.Parameter(torch.ones(heads))
            self.cell_bias = nn.Parameter(torch.zeros(heads, 2 * offset_bias + 1, 2 * offset_bias + 1))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float) -> Tensor:
        _, _, height, width, _ = q.shape
        keys = None if mask is None else mask.flatten(1)[:, None, None]
        k = k.flatten(2, 3)
        v = v.flatten(2, 3)

        def of_rows(q: Tensor, rows: slice) -> Tensor:
            added = keys
            if self.radius:
                q = self.with_gain(q[:, :, rows])
                bias = self.score_bias(height, width, rows).to(q.dtype)[None]
                added = bias if keys is None else torch.where(keys, bias, -torch.inf)
            # Padded batches differ in size, and cuDNN's attention builds a plan for each size that it meets.
            with sdpa_kernel(WITHOUT_CUDNN) if mask is not None and q.is_cuda else contextlib.nullcontext():
                return F.scaled_dot_product_attention(q.flatten(2, 3), k, v, added, dropout).unflatten(2, q.shape[2:4])

        is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
        if not self.radius or is_traced or self.heads * (height * width) ** 2 <= BIAS_AT_A_TIME:
            return of_rows(q, slice(None))
        # The bias has a number for each pair of cells. So it is made for a few rows at a time, and is not kept.
        count = max(1, BIAS_AT_A_TIME // (self.heads * height * width**2))
        pieces = (slice(first, first + count) for first in range(0, height, count))
        return torch.cat([checkpoint(of_rows, q, rows, use_reentrant=False) for rows in pieces], 2)

    def with_gain(self, q: Tensor) -> Tensor:
        return (q * self.gain[:, None, None, None]).to(q.dtype)

    def score_bias(self, height: int, width: int, rows: slice = slice(None)) -> Tensor:
        """Return what the offset bias adds to the scores of the queries in these rows: (N, queries, H * W)."""
        table = self.cell_bias
        row_entries = _table_entries(torch.arange(height, device=table.device)[rows], height, table)
        column_entries = _table_entries(torch.arange(width, device=table.device), width, table)
        by_columns = torch.einsum("nrs,jks->njrk", table, column_entries)
        return torch.einsum("imr,njrk->nijmk", row_entries, by_columns).flatten(3).flatten(1, 2)
