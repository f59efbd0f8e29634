"""A block's arithmetic with less kept for the backward pass. `Block.forward` is the plain form that it must equal.

Norms, GELU and the mixed values are computed again instead of being kept; no linear layer is. Each step runs on our
CPU kernels where it can, and otherwise on PyTorch's operators under `checkpoint`, which stops recomputing once it has
the linear layer's input.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from couplformer import kernels
from couplformer.kernels import autograd, operators
from couplformer.models.attention import CoupledAttention, FullAttention, coupled_maps, merge_heads, merged_maps, mix

LARGEST_HEAD = 256  # the place of a head's largest channel is kept in one byte


def has_hooks(part: nn.Module) -> bool:
    hooks = part._forward_hooks or part._forward_pre_hooks or part._backward_hooks or part._backward_pre_hooks
    return bool(hooks) or "forward" in vars(part)


def is_untouched(part: Any, *kinds: type, biased: bool = False) -> bool:
    """Whether a part is as it was built. One that was replaced or given a hook has to be called."""
    return type(part) in kinds and not has_hooks(part) and not (biased and part.bias is None)


def _fits(x: Tensor, native: bool, *weights: Tensor) -> bool:
    alike = all(weight.is_cpu and weight.dtype == x.dtype and weight.shape[-1] == x.shape[-1] for weight in weights)
    return native and alike and x.shape[-1] % kernels.LANES == 0


def _recomputed(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    if not torch.is_grad_enabled():
        return function(*inputs)
    return checkpoint(function, *inputs, use_reentrant=False, preserve_rng_state=False)


def norm_linear(x: Tensor, norm: nn.LayerNorm, linear: nn.Linear, native: bool) -> Tensor:
    if _fits(x, native, norm.weight, norm.bias):
        return autograd.NormLinear.apply(x, norm.weight, norm.bias, norm.eps, linear.weight, linear.bias)
    return _recomputed(lambda x: linear(norm(x)), x)


def gelu_linear(hidden: Tensor, linear: nn.Linear, native: bool) -> Tensor:
    if _fits(hidden, native):
        return autograd.GeluLinear.apply(hidden, linear.weight, linear.bias)
    return _recomputed(lambda hidden: linear(F.gelu(hidden)), hidden)


def attention(qkv: Tensor, attn: CoupledAttention | FullAttention, mask: Tensor | None, native: bool) -> Tensor:
    dropout = attn.dropout if attn.training else 0.0
    if native and not dropout and not torch.is_grad_enabled():
        return attn.proj(mixed_without_gradients(qkv, attn, mask))
    if isinstance(attn, FullAttention):
        return attn.proj(merge_heads(attn.attend(*attn.split(qkv), mask, dropout)))

    native = native and attn.head_dim % kernels.LANES == 0 and attn.head_dim <= LARGEST_HEAD
    if native and attn.merge == "pool":
        pooled, v = autograd.Pool.apply(qkv, attn.heads)
        q, k = pooled.unsqueeze(-1).unbind(0)
        maps = merged_maps(q, k, attn.head_dim, attn.scale, mask)
    else:
        q, k, v = attn.split(qkv)
        maps = coupled_maps(q, k, attn.merge, attn.scale, mask)
        # A copy in the layout that is about to be used, so that the rest of qkv can be freed.
        v = merge_heads(v).contiguous() if native else v.transpose(-1, -2).contiguous().transpose(-1, -2)
    rows, columns = (F.dropout(weights, dropout) for weights in maps)
    if native:
        return autograd.MixLinear.apply(rows, columns, v, attn.proj.weight, attn.proj.bias)
    return _recomputed(lambda *grids: attn.proj(merge_heads(mix(*grids))), rows, columns, v)


def mixed_without_gradients(qkv: Tensor, attn: CoupledAttention | FullAttention, mask: Tensor | None) -> Tensor:
    """Attention on the kernels, up to its last projection. With no backward pass to come, v need not be copied."""
    if isinstance(attn, FullAttention) or attn.head_dim % kernels.LANES:
        return merge_heads(attn.attend(*attn.split(qkv), mask, 0.0))
    if attn.merge == "pool" and mask is None:
        scales = [attn.head_dim**-0.25] * 2 if attn.scale == "paper" else [qkv.shape[2] ** -0.5, qkv.shape[1] ** -0.5]
        rows, columns = operators.pooled_maps(operators.pool(qkv, attn.heads, keep_places=False)[0], *scales)
    else:
        q, k, _ = attn.split(qkv)
        rows, columns = coupled_maps(q, k, attn.merge, attn.scale, mask)
    return operators.mix(columns, operators.mix(rows, qkv.chunk(3, -1)[2], vertical=True), vertical=False)
