"""The back ends on PyTorch's own operators. They take any input."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from couplformer.backends.protocol import Attention
from couplformer.models.attention import CoupledAttention, coupled_maps, merge_heads, mix, with_term


class Plain:
    """The textbook form, which every other back end must equal."""

    name = "plain"

    def declines(self, x: Tensor) -> str | None:
        return None

    def norm_linear(self, x: Tensor, norm: nn.LayerNorm, linear: nn.Linear) -> tuple[Tensor, Tensor]:
        return x, linear(norm(x))

    def add_attention(
        self, x: Tensor, qkv: Tensor, attn: Attention, mask: Tensor | None, drop_path: nn.Module
    ) -> Tensor:
        return x + drop_path(self.attention(qkv, attn, mask))

    def add_gelu_linear(self, x: Tensor, hidden: Tensor, linear: nn.Linear, drop_path: nn.Module) -> Tensor:
        return x + drop_path(self.gelu_linear(hidden, linear))

    def attention(self, qkv: Tensor, attn: Attention, mask: Tensor | None) -> Tensor:
        return attn.from_qkv(qkv, mask)

    def gelu_linear(self, hidden: Tensor, linear: nn.Linear) -> Tensor:
        return linear(F.gelu(hidden))


class Lean(Plain):
    """Keeps less for the backward pass, which computes norms, GELU and the mixed values again.

    No linear layer is computed again: `checkpoint` stops once it has that layer's input.
    """

    name = "lean"

    def norm_linear(self, x: Tensor, norm: nn.LayerNorm, linear: nn.Linear) -> tuple[Tensor, Tensor]:
        return x, _recomputed(lambda x: linear(norm(x)), x)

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

    def gelu_linear(self, hidden: Tensor, linear: nn.Linear) -> Tensor:
        return _recomputed(lambda hidden: PLAIN.gelu_linear(hidden, linear), hidden)


def _recomputed(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    if not torch.is_grad_enabled():
        return function(*inputs)
    return checkpoint(function, *inputs, use_reentrant=False, preserve_rng_state=False)


PLAIN = Plain()
LEAN = Lean()
