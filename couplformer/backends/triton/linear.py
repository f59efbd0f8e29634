"""Operators for linear layers with float32 parameters and 16-bit products."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from couplformer.backends.triton.launching import ceil_div, launch, operator, power_of_two, shapes_of

MLP_ROWS = 128
MLP_COLUMNS = 64
WIDEST_END = 128  # `end_block` holds whole rows in registers


@operator
def cast_parameters(parameters: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """Cast them all in one launch."""
    cast = [torch.empty_like(parameter, dtype=dtype, memory_format=torch.contiguous_format) for parameter in parameters]
    torch._foreach_copy_(cast, parameters)
    return cast


@shapes_of(cast_parameters)
def _(parameters: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    return [parameter.new_empty(parameter.shape, dtype=dtype) for parameter in parameters]


@operator
def weight_gradient(grad: Tensor, inputs: Tensor) -> Tensor:
    """grad' @ inputs in float32. cuBLAS sums in float32 anyway, so it writes that, and no cast follows."""
    if grad.is_cuda and grad.dtype != torch.float32:
        return torch.mm(grad.t(), inputs, out_dtype=torch.float32)
    with torch.autocast(grad.device.type, enabled=False):
        return grad.t().float() @ inputs.float()  # a CPU has no `out_dtype`


@shapes_of(weight_gradient)
def _(grad: Tensor, inputs: Tensor) -> Tensor:
    return grad.new_empty(grad.shape[1], inputs.shape[1], dtype=torch.float32)


def _mlp_launch(kernel: str, tensors: tuple[Tensor | None, ...], count: int, weight: Tensor) -> None:
    hidden, width = weight.shape
    launch(
        kernel,
        ceil_div(count, MLP_ROWS) * ceil_div(hidden, MLP_COLUMNS),
        tensors,
        (count,),
        WIDTH=width,
        HIDDEN=hidden,
        ROWS=MLP_ROWS,
        COLUMNS=MLP_COLUMNS,
        TERMS=64 if width > 512 else 32,  # the other way round, some widths spill registers on sm_80
        num_warps=8,
        num_stages=3,
        maxnreg=128,  # so that two programs share a processor, and one loads while the other computes
    )


@operator
def linear_gelu(normed: Tensor, weight: Tensor, bias: Tensor, keeps_hidden: bool) -> list[Tensor]:
    """Return `gelu(linear(normed))` for (rows, C) inputs, followed by GELU's input if `keeps_hidden`."""
    if normed.dtype == torch.float32:  # on many cards, cuBLAS's exact product is quicker than three in TF32
        hidden = F.linear(normed, weight, bias.float())
        return [F.gelu(hidden), hidden][: 1 + keeps_hidden]
    count = normed.shape[0]
    results = [normed.new_empty(count, weight.shape[0]) for _ in range(1 + keeps_hidden)]
    tensors = normed, weight, bias.contiguous(), results[1] if keeps_hidden else None, results[0]
    _mlp_launch("mlp.linear_gelu", tensors, count, weight)
    return results


@shapes_of(linear_gelu)
def _(normed: Tensor, weight: Tensor, bias: Tensor, keeps_hidden: bool) -> list[Tensor]:
    return [normed.new_empty(normed.shape[0], weight.shape[0]) for _ in range(1 + keeps_hidden)]


@operator
def linear_gelu_backward(
    branch_grad: Tensor,
    second_weight: Tensor,
    hidden: Tensor | None,
    normed: Tensor | None,
    weight: Tensor,
    bias: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """From the gradient of fc2's result: GELU's result again, and the gradients of fc1's result and of its bias.

    One of `hidden` and `normed` is given. In float32 it is `hidden`.
    """
    if branch_grad.dtype == torch.float32:
        assert hidden is not None
        hidden_grad = torch.ops.aten.gelu_backward(branch_grad @ second_weight, hidden)
        return F.gelu(hidden), hidden_grad, hidden_grad.sum(0)
    count, channels = branch_grad.shape[0], weight.shape[0]
    activated, hidden_grad = branch_grad.new_empty(count, channels), branch_grad.new_empty(count, channels)
    partial_sums = branch_grad.new_empty(ceil_div(count, MLP_ROWS), channels, dtype=torch.float32)
    first_layer = (normed, weight, bias.contiguous()) if hidden is None else (None, None, None)
    tensors = branch_grad, second_weight, hidden, *first_layer, activated, hidden_grad, partial_sums
    _mlp_launch("mlp.linear_gelu_backward", tensors, count, weight)
    return activated, hidden_grad, partial_sums.sum(0)


@shapes_of(linear_gelu_backward)
def _(branch_grad: Tensor, second_weight: Tensor, *_: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    count, channels = branch_grad.shape[0], second_weight.shape[1]
    bias_grad = branch_grad.new_empty(channels, dtype=torch.float32)
    return branch_grad.new_empty(count, channels), branch_grad.new_empty(count, channels), bias_grad


@operator
def end_block(
    x: Tensor,
    mixed: Tensor,
    kept: Tensor | None,
    mlp_kept: Tensor | None,
    kept_scale: float,
    eps: float,
    for_backward: bool,
    parameters: list[Tensor],
) -> list[Tensor]:
    """A narrow block's result in one launch. If `for_backward`, the input and the result of its second norm follow.

    `parameters` are as `steps.EndBlock` takes them, with the weights in 16 bits.
    """
    batch, height, width, channels = x.shape
    count = batch * height * width
    results = _new_ends(x, mixed, for_backward)
    inputs = x.contiguous(), mixed.contiguous(), kept, mlp_kept, *(part.contiguous() for part in parameters)
    launch(
        "mlp.end_block",
        ceil_div(count, MLP_ROWS),
        (*inputs, *results, *[None] * (3 - len(results))),
        (count, height * width, kept_scale, eps),
        WIDTH=channels,
        HIDDEN=parameters[-1].shape[1],
        ROWS=MLP_ROWS,
        COLUMNS=32,
        PADDED=max(16, power_of_two(channels)),
        num_warps=8,
        num_stages=2,
    )
    return results


@shapes_of(end_block)
def _(x: Tensor, mixed: Tensor, *arguments: Any) -> list[Tensor]:
    return _new_ends(x, mixed, for_backward=arguments[-2])


def _new_ends(x: Tensor, mixed: Tensor, for_backward: bool) -> list[Tensor]:
    batch, height, width, channels = x.shape
    result = x.new_empty(x.shape, dtype=torch.promote_types(x.dtype, mixed.dtype))
    if not for_backward:
        return [result]
    return [result, torch.empty_like(result), mixed.new_empty(batch * height * width, channels)]
