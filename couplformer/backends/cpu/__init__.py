"""The back end on our C++ kernels, for float32 on a CPU. A step whose sizes they do not fit runs in the lean form."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from couplformer.backends.cpu import autograd, library, operators
from couplformer.backends.cpu.library import LANES
from couplformer.backends.eager import Lean
from couplformer.backends.protocol import Attention, is_transformed, takes_means
from couplformer.models.attention import (
    CoupledAttention,
    coupled_maps,
    maps_of_scores,
    merge_heads,
    merged_maps,
    mix,
    score_scale,
    split_heads,
    with_term,
)

NOT_COMPILED = "torch.compile cannot trace its kernels"
LARGEST_HEAD = 256  # the place of a head's largest channel is kept in one byte
PIECE_BYTES = 4 << 20  # of an MLP's hidden layer
FEWEST_CELLS = 2048  # in a piece; with fewer the products would be slow, since each reads the whole weight


class Cpu(Lean):
    name = "cpu"

    def declines(self, x: Tensor) -> str | None:
        if torch.compiler.is_compiling():
            return NOT_COMPILED
        if not x.is_cpu or x.dtype != torch.float32 or torch.is_autocast_enabled("cpu"):
            return "it computes only in float32 on a CPU"
        if type(x) is not Tensor or is_transformed() or torch._C._len_torch_dispatch_stack():
            return "its kernels read memory directly, which whatever is watching the operators would miss"
        if x.numel() == 0:
            return "the batch is empty"
        return library.why_unavailable()

    def norm(self, x: Tensor, norm: nn.LayerNorm) -> Tensor:
        if torch.is_grad_enabled() or not _fits(x, norm.weight, norm.bias):
            return norm(x)
        return operators.norm(x, norm.weight, norm.bias, norm.eps)

    def norm_linear(self, x: Tensor, norm: nn.LayerNorm, linear: nn.Linear) -> Tensor:
        if not _fits(x, norm.weight, norm.bias):
            return super().norm_linear(x, norm, linear)
        return autograd.NormLinear.apply(x, norm.weight, norm.bias, norm.eps, linear.weight, linear.bias)

    def means_and_values(
        self, x: Tensor, norm: nn.LayerNorm, weight: Tensor, bias: Tensor, mask: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        if mask is not None or not _fits(x, norm.weight, norm.bias):
            return super().means_and_values(x, norm, weight, bias, mask)
        return autograd.MeansAndValues.apply(x, norm.weight, norm.bias, norm.eps, weight, bias)

    def mix_linear(self, rows: Tensor, columns: Tensor, v: Tensor, term: Tensor | None, linear: nn.Linear) -> Tensor:
        if v.shape[-1] // rows.shape[1] % LANES:
            return super().mix_linear(rows, columns, v, term, linear)
        return autograd.MixLinear.apply(rows, columns, v, term, linear.weight, linear.bias)

    def attention(self, qkv: Tensor, attn: Attention, mask: Tensor | None) -> Tensor:
        if not attn.active_dropout and not torch.is_grad_enabled():
            return attn.proj(mixed_without_gradients(qkv, attn, mask))
        if not isinstance(attn, CoupledAttention) or attn.head_dim % LANES or attn.head_dim > LARGEST_HEAD:
            return super().attention(qkv, attn, mask)

        if attn.merge == "pool":
            pooled, v = autograd.Pool.apply(qkv, attn.heads)
            q, k = pooled.unsqueeze(-1).unbind(0)
            maps = merged_maps(q, k, attn.head_dim, attn.scale, mask, attn.offset_bias)
        elif attn.merge == "concat" and mask is None:
            row_scores, column_scores, v = autograd.ConcatScores.apply(qkv, attn.heads)
            maps = _concat_maps(row_scores, column_scores, attn)
        else:
            q, k, v = attn.split(qkv)
            maps = coupled_maps(q, k, attn.merge, attn.scale, mask, attn.offset_bias)
            v = merge_heads(v).contiguous()
        rows, columns = (F.dropout(weights, attn.active_dropout) for weights in maps)
        return self.mix_linear(rows, columns, v, attn.value_term(qkv, mask), attn.proj)

    def mlp(self, x: Tensor, norm: nn.LayerNorm, mlp: Any) -> Tensor:
        """Goes through the cells in pieces, forwards and backwards, so that the hidden layer stays in the cache."""
        cells = x.flatten(0, 2)
        count = round(len(cells) / max(FEWEST_CELLS, PIECE_BYTES // (4 * mlp.fc1.out_features)))
        if count < 2:
            return super().mlp(x, norm, mlp)
        return torch.cat([Lean.mlp(self, piece, norm, mlp) for piece in cells.chunk(count)]).view(x.shape)

    def gelu_linear(self, hidden: Tensor, linear: nn.Linear) -> Tensor:
        if not _fits(hidden):
            return super().gelu_linear(hidden, linear)
        return autograd.GeluLinear.apply(hidden, linear.weight, linear.bias)


def mixed_without_gradients(qkv: Tensor, attn: Attention, mask: Tensor | None) -> Tensor:
    """Attention up to its last projection. With no backward pass to come, v need not be copied."""
    if mask is None and operators.takes_attention(attn) and not takes_means(attn):
        return operators.attend(qkv, attn)
    q, k, v = attn.split(qkv)
    if not isinstance(attn, CoupledAttention):
        return merge_heads(attn.attend(q, k, v, mask, 0.0))
    return mixed_values(*coupled_maps(q, k, attn.merge, attn.scale, mask, attn.offset_bias), qkv, attn, mask)


def mixed_values(rows: Tensor, columns: Tensor, qkv: Tensor, attn: CoupledAttention, mask: Tensor | None) -> Tensor:
    """Apply the maps to v and add its term, without gradients. `qkv` may also be v alone."""
    v = qkv[..., -attn.heads * attn.head_dim :]
    if attn.head_dim % LANES:
        mixed = merge_heads(mix(rows, columns, split_heads(v, attn.heads)))
    else:
        mixed = operators.mix(columns, operators.mix(rows, v, vertical=True), vertical=False)
    return with_term(mixed, attn.value_term(v, mask))


def _concat_maps(rows: Tensor, columns: Tensor, attn: CoupledAttention) -> tuple[Tensor, Tensor]:
    """Turn unscaled scores into maps, for a batch without padding."""
    height, width = rows.shape[-1], columns.shape[-1]
    rows = rows * score_scale(attn.scale, attn.head_dim, width * attn.head_dim)
    columns = columns * score_scale(attn.scale, attn.head_dim, height * attn.head_dim)
    return maps_of_scores(rows, columns, attn.offset_bias)


def _fits(x: Tensor, *weights: Tensor) -> bool:
    alike = all(weight.is_cpu and weight.dtype == x.dtype and weight.shape[-1] == x.shape[-1] for weight in weights)
    return alike and x.shape[-1] % LANES == 0


CPU = Cpu()
