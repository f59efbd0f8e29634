"""A block's three steps with their gradients: our operators around cuBLAS's products.

Each step keeps only the input of its cheap operation. The backward pass gets the linear layer's input again from a
kernel that it has to run anyway. `dtype` is the type of the products. The weights are cast to it here, and not by
autocast, so that the casts are no nodes of their own in the backward pass.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from couplformer.backends.protocol import Gradients, saved_tensors
from couplformer.backends.triton import attention, linear, pointwise
from couplformer.models.attention import with_term


class NormLinear(torch.autograd.Function):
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
        if bias is None or weight.dtype == bias.dtype == dtype:
            weight = weight.to(dtype)
        else:
            weight, bias = linear.cast_parameters(weight, bias, dtype)
        ctx.set_materialize_grads(False)  # patch merging has no shortcut, and zeros for it would be written and read
        ctx.save_for_backward(x, gain, shift, weight)
        ctx.eps = eps
        normed = pointwise.norm(x, gain, shift, eps, dtype)
        return x.view_as(x), F.linear(normed, weight, bias)

    @staticmethod
    def backward(ctx: Any, shortcut_grad: Tensor | None, grad: Tensor | None) -> Gradients:
        if grad is None:
            return shortcut_grad, *[None] * 6
        x, gain, shift, weight = saved_tensors(ctx)
        normed_grad = _input_gradient(grad, weight)
        x_grad, normed, norm_grads = pointwise.norm_backward(x, gain, shift, ctx.eps, normed_grad, shortcut_grad)
        return x_grad, norm_grads[0], norm_grads[1], None, None, *_parameter_gradients(ctx, grad, normed)


class AddGeluLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, hidden: Tensor, kept: Tensor | None, kept_scale: float, weight: Tensor, bias: Tensor
    ) -> Tensor:
        weight = weight.to(hidden.dtype)
        ctx.save_for_backward(hidden, kept, weight)
        ctx.kept_scale = kept_scale
        return _add_linear(x, F.gelu(hidden), kept, kept_scale, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        hidden, kept, weight = saved_tensors(ctx)
        branch_grad = _branch_gradient(grad, kept, ctx.kept_scale, weight.dtype)
        hidden_grad, activated = pointwise.gelu_backward(hidden, _input_gradient(branch_grad, weight))
        return grad, hidden_grad, None, None, *_parameter_gradients(ctx, branch_grad, activated)


class Rule(NamedTuple):
    heads: int
    merge: str
    scale: str
    dropout: float
    for_backward: bool


class AddAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        qkv: Tensor,
        term: Tensor | None,
        gain: Tensor | None,
        row_bias: Tensor | None,
        column_bias: Tensor | None,
        mask: Tensor | None,
        dropout_factors: Tensor | None,
        rule: Rule,
        kept: Tensor | None,
        kept_scale: float,
        weight: Tensor,
        bias: Tensor,
    ) -> Tensor:
        weight = weight.to(qkv.dtype)
        mixed, *saved = attention.coupled_attention(
            qkv,
            mask,
            gain,
            row_bias,
            column_bias,
            dropout_factors,
            rule.heads,
            rule.merge,
            rule.scale,
            rule.for_backward,
        )
        ctx.save_for_backward(term, mask, gain, kept, weight, *saved)
        ctx.rule = rule
        ctx.radius = 0 if row_bias is None else row_bias.shape[1] // 2
        ctx.kept_scale = kept_scale
        return _add_linear(x, with_term(mixed, term), kept, kept_scale, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        term, mask, gain, kept, weight, *saved = saved_tensors(ctx)
        rule = ctx.rule
        branch_grad = _branch_gradient(grad, kept, ctx.kept_scale, weight.dtype)
        mixed_grad = _input_gradient(branch_grad, weight)
        qkv_grad, mixed, *bias_grads = attention.coupled_attention_backward(
            mixed_grad, saved, mask, gain, ctx.radius, rule.dropout, rule.heads, rule.merge, rule.scale
        )
        offset_bias_grads = bias_grads or (None, None, None)
        term_grad = None if term is None else mixed_grad
        parameter_grads = _parameter_gradients(ctx, branch_grad, with_term(mixed, term))
        return grad, qkv_grad, term_grad, *offset_bias_grads, *[None] * 5, *parameter_grads


def _add_linear(
    x: Tensor, inputs: Tensor, kept: Tensor | None, kept_scale: float, weight: Tensor, bias: Tensor
) -> Tensor:
    dtype = torch.promote_types(x.dtype, inputs.dtype)
    return pointwise.residual(x, F.linear(inputs, weight), bias, kept, kept_scale, dtype)


def _branch_gradient(grad: Tensor, kept: Tensor | None, kept_scale: float, dtype: torch.dtype) -> Tensor:
    return grad.to(dtype) if kept is None else pointwise.residual(None, grad, None, kept, kept_scale, dtype)


def _input_gradient(grad: Tensor, weight: Tensor) -> Tensor:
    # The cast does nothing, unless the backward pass is inside an autocast block that the forward pass was not.
    return (grad @ weight).to(weight.dtype)


def _parameter_gradients(ctx: Any, grad: Tensor, inputs: Tensor) -> Gradients:
    """Compute the float32 gradients of the linear layer whose weight and bias were the last two arguments."""
    wants_weight, wants_bias = ctx.needs_input_grad[-2:]
    grad = grad.flatten(0, -2)
    weight_grad = linear.weight_gradient(grad, inputs.flatten(0, -2)) if wants_weight else None
    return weight_grad, grad.sum(0, dtype=torch.float32) if wants_bias else None
