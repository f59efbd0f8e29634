"""A cheap operation and the linear layer after it, as one step that keeps only the cheap operation's input.

The backward pass gets the linear layer's input again from the kernel that it has to run anyway. It may be
called inside an autocast block that the forward pass was outside of, and must stay in float32 all the same.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from couplformer.backends.cpu import operators
from couplformer.backends.protocol import Gradients, saved_tensors
from couplformer.models.attention import line_means, with_term

FEWEST_ROWS = 512  # for oneDNN, which lays the weight out anew first
HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"


def _flat(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


def _takes_our_product(*sides: int) -> bool:
    """Without AVX-512, our products beat those of MKL, which PyTorch calls."""
    return not HAS_AVX512 and not any(side % operators.PANEL for side in sides)


def _linear(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    fits = weight.is_cpu and weight.dtype == x.dtype and weight.shape[1] == x.shape[-1]
    if not fits or not any(ctx.needs_input_grad):
        return F.linear(x, weight, bias)
    if _takes_our_product(*weight.shape):
        return operators.linear(x, weight, bias)
    has_onednn = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    if HAS_AVX512 and has_onednn and x.numel() >= FEWEST_ROWS * x.shape[-1]:  # on AMD's processors it beats MKL too
        return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, bias, "none", [], "")
    return F.linear(x, weight, bias)


def _parameter_gradients(ctx: Any, grad: Tensor, inputs: Tensor) -> Gradients:
    """Compute the gradients of the linear layer whose weight and bias were the step's last two arguments."""
    wants_weight, wants_bias = ctx.needs_input_grad[-2:]
    grad = _flat(grad)
    if wants_weight and _takes_our_product(grad.shape[1], inputs.shape[-1]):
        weight, bias = operators.parameter_gradients(grad, inputs)
        return weight, bias if wants_bias else None
    return grad.T @ _flat(inputs) if wants_weight else None, grad.sum(0) if wants_bias else None


class NormLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, gain: Tensor, shift: Tensor, eps: float, weight: Tensor, bias: Tensor | None
    ) -> Tensor:
        ctx.save_for_backward(x, gain, shift, weight)
        ctx.eps = eps
        return _linear(ctx, operators.norm(x, gain, shift, eps), weight, bias)

    @staticmethod
    @torch.autocast("cpu", enabled=False)
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        x, gain, shift, weight = saved_tensors(ctx)
        x_grad = _linear(ctx, _flat(grad), weight.T)
        normed, gain_grad, shift_grad = operators.norm_backward(x, gain, shift, ctx.eps, x_grad)
        return x_grad.view(x.shape), gain_grad, shift_grad, None, *_parameter_gradients(ctx, grad, normed)


class MeansAndValues(torch.autograd.Function):
    """`NormLinear` that also returns the norm's line means."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, gain: Tensor, shift: Tensor, eps: float, weight: Tensor, bias: Tensor
    ) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(x, gain, shift, weight)
        ctx.eps = eps
        normed = operators.norm(x, gain, shift, eps)
        return line_means(normed, None), _linear(ctx, normed, weight, bias)

    @staticmethod
    @torch.autocast("cpu", enabled=False)
    def backward(ctx: Any, means_grad: Tensor, grad: Tensor) -> Gradients:
        x, gain, shift, weight = saved_tensors(ctx)
        _, height, width, _ = x.shape
        x_grad = _linear(ctx, _flat(grad), weight.T).view(x.shape)
        x_grad += means_grad[:, :height, None] / width
        x_grad += means_grad[:, None, height:] / height
        normed, gain_grad, shift_grad = operators.norm_backward(x, gain, shift, ctx.eps, x_grad)
        return x_grad, gain_grad, shift_grad, None, *_parameter_gradients(ctx, grad, normed)


class GeluLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(hidden, weight)
        return _linear(ctx, operators.gelu(hidden), weight, bias)

    @staticmethod
    @torch.autocast("cpu", enabled=False)
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        hidden, weight = saved_tensors(ctx)
        hidden_grad = _linear(ctx, _flat(grad), weight.T).view(hidden.shape)
        activated = operators.gelu_backward(hidden, hidden_grad)
        return hidden_grad, *_parameter_gradients(ctx, grad, activated)


class Pool(torch.autograd.Function):
    """Splits qkv into pooled q and k and a copy of v, so that qkv itself can be freed."""

    @staticmethod
    def forward(ctx: Any, qkv: Tensor, heads: int) -> tuple[Tensor, Tensor]:
        pooled, places = operators.pool(qkv, heads, keep_places=ctx.needs_input_grad[0])
        ctx.save_for_backward(places)
        return pooled, qkv.chunk(3, -1)[2].clone(memory_format=torch.contiguous_format)

    @staticmethod
    @torch.autocast("cpu", enabled=False)
    def backward(ctx: Any, pooled_grad: Tensor, v_grad: Tensor) -> Gradients:
        return operators.pool_backward(pooled_grad, saved_tensors(ctx)[0], v_grad), None


class ConcatScores(torch.autograd.Function):
    """Turns qkv into both axes' scores and v, with no transposed copy of q or k."""

    @staticmethod
    def forward(ctx: Any, qkv: Tensor, heads: int) -> tuple[Tensor, Tensor, Tensor]:
        ctx.save_for_backward(qkv)
        return *operators.concat_scores(qkv, heads), qkv.chunk(3, -1)[2]

    @staticmethod
    @torch.autocast("cpu", enabled=False)
    def backward(ctx: Any, rows_grad: Tensor, columns_grad: Tensor, v_grad: Tensor) -> Gradients:
        q, k, _ = saved_tensors(ctx)[0].chunk(3, -1)
        q_grad, k_grad = (
            operators.mix(rows_grad, other, True, transposed).add_(
                operators.mix(columns_grad, other, False, transposed)
            )
            for other, transposed in ((k, False), (q, True))
        )
        return torch.cat([q_grad, k_grad, v_grad], -1), None


class MixLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, columns: Tensor, v: Tensor, term: Tensor | None, weight: Tensor, bias: Tensor
    ) -> Tensor:
        ctx.save_for_backward(rows, columns, v, term, weight)
        mixed = operators.mix(columns, operators.mix(rows, v, vertical=True), vertical=False)
        return _linear(ctx, with_term(mixed, term), weight, bias)

    @staticmethod
    @torch.autocast("cpu", enabled=False)
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        rows, columns, v, term, weight = saved_tensors(ctx)
        by_rows = operators.mix(rows, v, vertical=True)
        parameters = _parameter_gradients(ctx, grad, with_term(operators.mix(columns, by_rows, vertical=False), term))
        mixed_grad = _linear(ctx, _flat(grad), weight.T).view(v.shape)
        by_rows_grad = operators.mix(columns, mixed_grad, vertical=False, transposed=True)
        rows_grad = operators.correlate(by_rows_grad, v, rows.shape[1], vertical=True)
        columns_grad = operators.correlate(mixed_grad, by_rows, rows.shape[1], vertical=False)
        v_grad = operators.mix(rows, by_rows_grad, vertical=True, transposed=True)
        return rows_grad, columns_grad, v_grad, None if term is None else mixed_grad, *parameters
