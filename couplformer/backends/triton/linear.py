"""Two operators for a linear layer with float32 parameters and 16-bit products. Each saves a launch."""

import torch
from torch import Tensor

from couplformer.backends.triton.launching import on_cpu, operator, shapes_of


@operator
def cast_parameters(weight: Tensor, bias: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    cast = weight.new_empty(weight.shape, dtype=dtype), bias.new_empty(bias.shape, dtype=dtype)
    torch._foreach_copy_(cast, (weight, bias))
    return cast


@shapes_of(cast_parameters)
def _(weight: Tensor, bias: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    return weight.new_empty(weight.shape, dtype=dtype), bias.new_empty(bias.shape, dtype=dtype)


@operator
def weight_gradient(grad: Tensor, inputs: Tensor) -> Tensor:
    """grad' @ inputs in float32. cuBLAS sums in float32 anyway, so it writes that, and no cast follows."""
    return grad.T @ inputs if grad.dtype == torch.float32 else torch.mm(grad.T, inputs, out_dtype=torch.float32)


@on_cpu(weight_gradient)
def _(grad: Tensor, inputs: Tensor) -> Tensor:
    with torch.autocast("cpu", enabled=False):
        return grad.T.float() @ inputs.float()  # a CPU has no `out_dtype`


@shapes_of(weight_gradient)
def _(grad: Tensor, inputs: Tensor) -> Tensor:
    return grad.new_empty(grad.shape[1], inputs.shape[1], dtype=torch.float32)
