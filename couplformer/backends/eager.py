"""The back ends on PyTorch's own operators. They take any input."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from couplformer.backends.protocol import Attention, takes_means
from couplformer.models.attention import (
    CoupledAttention,
    coupled_maps,
    line_means,
    merge_heads,
    mix,
    split_heads,
    with_term,
)
from couplformer.models.grids import windows


class Plain:
    """The textbook form, which every other back end must equal. They override the steps that they do better."""

    name = "plain"

    def declines(self, x: Tensor) -> str | None:
        return None

    def block(self, x: Tensor, block: Any, mask: Tensor | None) -> Tensor:
        attn = block.attn
        if takes_means(attn):
            qk_layer, v_layer = attn.split_projection()
            means, v = self.means_and_values(x, block.norm1, *v_layer, mask)
            rows, columns = attn.mean_maps(F.linear(means, *qk_layer), x.shape[1], mask)
            attended = self.mix_linear(rows, columns, v, attn.value_term(v, mask), attn.proj)
        else:
            attended = self.attention(self.norm_linear(x, block.norm1, attn.qkv), attn, mask)
        x = x + block.drop_path(attended)
        return x + block.drop_path(self.mlp(x, block.norm2, block.mlp))

    def mlp(self, x: Tensor, norm: nn.LayerNorm, mlp: Any) -> Tensor:
        return self.gelu_linear(self.norm_linear(x, norm, mlp.fc1), mlp.fc2)

    def norm(self, x: Tensor, norm: nn.LayerNorm) -> Tensor:
        return norm(x)

    def merge_windows(self, x: Tensor, norm: nn.LayerNorm, linear: nn.Linear) -> Tensor:
        return self.norm_linear(windows(x), norm, linear)

    def norm_linear(self, x: Tensor, norm: nn.LayerNorm, linear: nn.Linear) -> Tensor:
        return linear(norm(x))

    def attention(self, qkv: Tensor, attn: Attention, mask: Tensor | None) -> Tensor:
        return attn.from_qkv(qkv, mask)

    def means_and_values(
        self, x: Tensor, norm: nn.LayerNorm, weight: Tensor, bias: Tensor, mask: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        normed = norm(x)
        return line_means(normed, mask), F.linear(normed, weight, bias)

    def mix_linear(self, rows: Tensor, columns: Tensor, v: Tensor, term: Tensor | None, linear: nn.Linear) -> Tensor:
        return linear(with_term(merge_heads(mix(rows, columns, split_heads(v, rows.shape[1]))), term))

    def gelu_linear(self, hidden: Tensor, linear: nn.Linear) -> Tensor:
        return linear(F.gelu(hidden))


class Lean(Plain):
    """Keeps less for the backward pass, which computes norms, GELU and the mixed values again.

    No linear layer is computed again: `checkpoint` stops once it has that layer's input.
    """

    name = "lean"

    def norm_linear(self, x: Tensor, norm: nn.LayerNorm, linear: nn.Linear) -> Tensor:
        return _recomputed(lambda x: linear(norm(x)), x)

    def attention(self, qkv: Tensor, attn: Attention, mask: Tensor | None) -> Tensor:
        if not isinstance(attn, CoupledAttention):
            return PLAIN.attention(qkv, attn, mask)
        q, k, v = attn.split(qkv)
        maps = coupled_maps(q, k, attn.merge, attn.scale, mask, attn.offset_bias)
        rows, columns = (F.dropout(weights, attn.active_dropout) for weights in maps)
        # A copy in the layout that `mix` is about to use, so that the rest of qkv can be freed.
        v = v.transpose(-1, -2).contiguous().transpose(-1, -2)
        term = attn.value_term(qkv, mask)
        return _recomputed(lambda *grids: attn.proj(with_term(merge_heads(mix(*grids)), term)), rows, columns, v)

    def means_and_values(
        self, x: Tensor, norm: nn.LayerNorm, weight: Tensor, bias: Tensor, mask: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        return _recomputed(lambda x: PLAIN.means_and_values(x, norm, weight, bias, mask), x)

    def mix_linear(self, rows: Tensor, columns: Tensor, v: Tensor, term: Tensor | None, linear: nn.Linear) -> Tensor:
        return _recomputed(lambda rows, columns, v: PLAIN.mix_linear(rows, columns, v, term, linear), rows, columns, v)

    def gelu_linear(self, hidden: Tensor, linear: nn.Linear) -> Tensor:
        return _recomputed(lambda hidden: PLAIN.gelu_linear(hidden, linear), hidden)


def _recomputed(function: Callable[..., Any], *inputs: Tensor) -> Any:
    if not torch.is_grad_enabled():
        return function(*inputs)
    return checkpoint(function, *inputs, use_reentrant=False, preserve_rng_state=False)


PLAIN = Plain()
LEAN = Lean()
