"""A block's steps with their gradients: our operators around cuBLAS's products.

A block is `NormLinear` (under `mean`, `MeansAndValues`), one kind of attention, and `EndBlock`. `dtype` is the type of
the products. The weights are cast to it here, and not by autocast, so that the casts are no nodes of their own in the
backward pass.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from couplformer.backends.protocol import Gradients, saved_tensors
from couplformer.backends.triton import coupled, full, linear, pointwise

WIDEST_RECOMPUTED = 256  # up to this width, computing the hidden layer again takes less time than reading it back


def _outside_autocast(backward: Callable[..., Gradients]) -> Callable[..., Gradients]:
    """Keep a backward pass to its forward pass's types, even if it is called inside another autocast block."""

    def guarded(ctx: Any, *grads: Tensor | None) -> Gradients:
        if not torch._C._is_any_autocast_enabled():
            return backward(ctx, *grads)
        with torch.autocast("cuda", enabled=False), torch.autocast("cpu", enabled=False):
            return backward(ctx, *grads)

    return guarded


class Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, shift: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(x, gain, shift)
        ctx.eps = eps
        return pointwise.norm(x, gain, shift, eps, dtype)

    @staticmethod
    @_outside_autocast
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        x, gain, shift = saved_tensors(ctx)
        x_grad, norm_grads = pointwise.norm_backward(
            x, gain, shift, ctx.eps, grad, None, None, None, None, 1.0, False, None
        )
        return x_grad, *norm_grads.unbind(), None, None


class NormLinear(torch.autograd.Function):
    """Returns `x` too. The caller goes on with that, so that the backward pass adds its two gradients in one kernel."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        gain: Tensor,
        shift: Tensor,
        eps: float,
        dtype: torch.dtype,
        weight: Tensor,
        bias: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        layer = _cast([weight] if bias is None else [weight, bias], dtype)
        ctx.set_materialize_grads(False)  # patch merging has no shortcut, and zeros for it would be written and read
        ctx.save_for_backward(x, gain, shift, layer[0])
        ctx.eps = eps
        product = F.linear(pointwise.norm(x, gain, shift, eps, dtype), *layer)
        return x.view_as(x), product.view(*pointwise.normed_shape(x, gain)[:3], weight.shape[0])

    @staticmethod
    @_outside_autocast
    def backward(ctx: Any, shortcut_grad: Tensor | None, grad: Tensor | None) -> Gradients:
        if grad is None:
            return shortcut_grad, *[None] * 6
        x, gain, shift, weight = saved_tensors(ctx)
        grad = grad.flatten(0, 2)
        ones = _ones_for(*ctx.needs_input_grad[-2:])
        x_grad, norm_grads, *normed = pointwise.norm_backward(
            x, gain, shift, ctx.eps, torch.mm(grad, weight), shortcut_grad, None, None, None, 1.0, False, ones
        )
        layer_grads = (None, None) if ones is None else _layer_gradients(grad, normed[0], ones)
        return x_grad, *norm_grads.unbind(), None, None, *layer_grads


class MeansAndValues(torch.autograd.Function):
    """`NormLinear` under `mean`. Returns `x`, q and k of the line means as (B * (H + W), 2C), and v."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        sides: Tensor | None,
        gain: Tensor,
        shift: Tensor,
        eps: float,
        dtype: torch.dtype,
        weight: Tensor,
        bias: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor]:
        batch, height, width, channels = x.shape
        weight, bias = _cast([weight, bias], dtype)
        qk_weight, v_weight = weight.split(2 * channels)
        qk_bias, v_bias = bias.split(2 * channels)
        normed = pointwise.norm(x, gain, shift, eps, dtype)
        means = pointwise.line_means(normed, sides, batch, height, width)
        ctx.save_for_backward(x, sides, gain, shift, means, qk_weight, v_weight)
        ctx.eps = eps
        return x.view_as(x), F.linear(means, qk_weight, qk_bias), F.linear(normed, v_weight, v_bias).view(x.shape)

    @staticmethod
    @_outside_autocast
    def backward(ctx: Any, shortcut_grad: Tensor, qk_grad: Tensor, v_grad: Tensor) -> Gradients:
        x, sides, gain, shift, means, qk_weight, v_weight = saved_tensors(ctx)
        v_grad = v_grad.flatten(0, 2)
        normed_grad, means_grad = torch.mm(v_grad, v_weight), torch.mm(qk_grad, qk_weight)
        ones = _ones_for(*ctx.needs_input_grad[-2:])
        x_grad, norm_grads, *normed = pointwise.norm_backward(
            x, gain, shift, ctx.eps, normed_grad, shortcut_grad, means_grad, sides, None, 1.0, False, ones
        )
        weight_grad = bias_grad = None
        if ones is not None:
            weight_grad, bias_grad = _layer_gradients(v_grad, normed[0], ones)
            weight_grad = torch.cat([linear.weight_gradient(qk_grad, means), weight_grad])
            bias_grad = None if bias_grad is None else torch.cat([qk_grad.sum(0, dtype=torch.float32), bias_grad])
        return x_grad, None, *norm_grads.unbind(), None, None, weight_grad, bias_grad


class Rule(NamedTuple):
    heads: int
    merge: str
    scale: str
    dropout: float
    returns_v: bool
    for_backward: bool


class CoupledAttention(torch.autograd.Function):
    """Returns the mixed values, and a contiguous copy of qkv's v if the rule asks for it."""

    @staticmethod
    def forward(
        ctx: Any,
        product: Tensor,
        v: Tensor | None,
        gain: Tensor | None,
        row_bias: Tensor | None,
        column_bias: Tensor | None,
        sides: Tensor | None,
        dropout_factors: Tensor | None,
        rule: Rule,
    ) -> tuple[Tensor, Tensor | None]:
        pools = rule.merge == "pool"
        copies_v = rule.returns_v or (pools and rule.for_backward)
        inputs = product, v, sides, gain, row_bias, column_bias, dropout_factors
        mixed, v_copy, *kept = coupled.coupled_attention(
            *inputs, rule.heads, rule.merge, rule.scale, copies_v, rule.for_backward
        )
        sources = (None, v_copy) if pools else (product, v)
        ctx.save_for_backward(*sources, sides, gain, row_bias, column_bias, *kept)
        ctx.rule = rule
        return mixed, v_copy if rule.returns_v else None

    @staticmethod
    @_outside_autocast
    def backward(ctx: Any, mixed_grad: Tensor, v_grad: Tensor | None) -> Gradients:
        product, v, sides, gain, row_bias, column_bias, *kept = saved_tensors(ctx)
        rule = ctx.rule
        inputs = mixed_grad, v_grad, product, v, kept, sides, gain, row_bias, column_bias
        product_grad, *others = coupled.coupled_attention_backward(
            *inputs, rule.dropout, rule.heads, rule.merge, rule.scale
        )
        own_v_grad = others.pop(0) if rule.merge == "mean" else None
        offset_bias_grads = others or (None, None, None)
        return product_grad, own_v_grad, *offset_bias_grads, None, None, None


class FullAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, gain: Tensor, table: Tensor, sides: Tensor | None) -> Tensor:
        mixed, log_sums = full.full_attention(qkv, sides, gain, table)
        ctx.save_for_backward(qkv, sides, gain, table, mixed, log_sums)
        return mixed

    @staticmethod
    @_outside_autocast
    def backward(ctx: Any, mixed_grad: Tensor) -> Gradients:
        return *full.full_attention_backward(mixed_grad, *saved_tensors(ctx)), None


class EndBlock(torch.autograd.Function):
    """The block from attention's projection on. `kept` and `mlp_kept` are drop path's draws for the two branches."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        mixed: Tensor,
        kept: Tensor | None,
        mlp_kept: Tensor | None,
        kept_scale: float,
        eps: float,
        for_backward: bool,
        gain: Tensor,
        shift: Tensor,
        proj_bias: Tensor,
        fc1_bias: Tensor,
        fc2_bias: Tensor,
        proj: Tensor,
        fc1: Tensor,
        fc2: Tensor,
    ) -> Tensor:
        dtype = mixed.dtype
        proj, fc1, fc2 = _cast([proj, fc1, fc2], dtype)
        hidden = None
        if x.shape[3] <= linear.WIDEST_END and dtype != torch.float32:
            parameters = [gain, shift, proj_bias, fc1_bias, fc2_bias, proj, fc1, fc2]
            result, *left = linear.end_block(x, mixed, kept, mlp_kept, kept_scale, eps, for_backward, parameters)
            x, normed = left or (x, None)
        else:
            attended = F.linear(mixed.flatten(0, 2), proj)
            x, normed = pointwise.add_norm(x, attended, proj_bias, kept, kept_scale, gain, shift, eps, dtype)
            keeps_hidden = for_backward and (x.shape[3] > WIDEST_RECOMPUTED or dtype == torch.float32)
            activated, *left = linear.linear_gelu(normed, fc1, fc1_bias, keeps_hidden)
            if keeps_hidden:
                hidden, normed = left[0], None
            branch = F.linear(activated, fc2)
            (result,) = pointwise.add_norm(x, branch, fc2_bias, mlp_kept, kept_scale, None, None, 0.0, dtype)
        ctx.save_for_backward(x, mixed, hidden, normed, kept, mlp_kept, gain, shift, fc1_bias, proj, fc1, fc2)
        ctx.kept_scale = kept_scale
        ctx.eps = eps
        return result

    @staticmethod
    @_outside_autocast
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        x, mixed, hidden, normed, kept, mlp_kept, gain, shift, fc1_bias, proj, fc1, fc2 = saved_tensors(ctx)
        wants_proj, wants_fc1, wants_fc2 = ctx.needs_input_grad[-3:]
        branch_grad, fc2_bias_grad = pointwise.branch_backward(grad, mlp_kept, ctx.kept_scale, mixed.dtype)
        activated, hidden_grad, fc1_bias_grad = linear.linear_gelu_backward(
            branch_grad, fc2, hidden, normed, fc1, fc1_bias
        )
        fc2_grad = linear.weight_gradient(branch_grad, activated) if wants_fc2 else None
        del activated, branch_grad  # the step's memory peaks here

        ones = 0 if wants_fc1 and normed is None else None
        x_grad, sums, attended_grad, *normed_again = pointwise.norm_backward(
            x, gain, shift, ctx.eps, torch.mm(hidden_grad, fc1), grad, None, None, kept, ctx.kept_scale, True, ones
        )
        normed = normed_again[0] if normed_again else normed
        fc1_grad = linear.weight_gradient(hidden_grad, normed) if wants_fc1 else None
        del hidden_grad, normed, normed_again

        proj_grad = linear.weight_gradient(attended_grad, mixed.flatten(0, 2)) if wants_proj else None
        mixed_grad = torch.mm(attended_grad, proj).view(mixed.shape)
        parameter_grads = *sums.unbind(), fc1_bias_grad, fc2_bias_grad, proj_grad, fc1_grad, fc2_grad
        return x_grad, mixed_grad, *[None] * 5, *parameter_grads


def _cast(parameters: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    if all(parameter.dtype == dtype for parameter in parameters):
        return [parameter.contiguous() for parameter in parameters]
    return linear.cast_parameters(parameters, dtype)


def _ones_for(wants_weight: bool, wants_bias: bool) -> int | None:
    """How many columns of ones a layer's input needs for its gradients, or None if the input is not needed."""
    return pointwise.ONES if wants_bias else 0 if wants_weight else None


def _layer_gradients(grad: Tensor, inputs: Tensor, ones: int) -> tuple[Tensor, Tensor | None]:
    """A bias is the weight of an input that is always one. So one product gives both, with no second pass over grad."""
    both = linear.weight_gradient(grad, inputs)
    return (both[:, :-ones], both[:, -1]) if ones else (both, None)
