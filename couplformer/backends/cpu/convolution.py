"""A pooled stem's 3x3 convolution and the max pooling after it, as one step. The unpooled grid is never written."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_weight

from couplformer.backends.cpu.library import LANES, call
from couplformer.backends.protocol import Gradients, saved_tensors

WINOGRAD = ((1, 0, 0), (0.5, 0.5, 0.5), (0.5, -0.5, 0.5), (0, 0, 1))  # turns a filter's 3 taps into 4 points


def takes_convolution(x: Tensor, weight: Tensor) -> bool:
    """Whether the weight fits the (B, H, W, C) grid."""
    return weight.is_cpu and weight.dtype == x.dtype and weight.shape[1:] == (x.shape[3], 3, 3)


def convolve_and_pool(x: Tensor, weight: Tensor, pools: bool) -> Tensor:
    """The grid's sides must be even."""
    channels, depth = weight.shape[:2]
    if depth % LANES:
        x = F.pad(x, (0, -depth % LANES))
    weight = F.pad(weight, (0, 0, 0, 0, 0, -depth % LANES, 0, -channels % LANES))
    y = _ConvolveAndPool.apply(x.contiguous(), weight, pools)
    return y[..., :channels].contiguous() if channels % LANES else y


def _convolve(x: Tensor, x_places: Tensor | None, weight: Tensor, y: Tensor, y_places: Tensor | None) -> None:
    channels, depth = weight.shape[:2]
    transform = weight.new_tensor(WINOGRAD)
    points = torch.kron(transform, transform) @ weight.permute(2, 3, 1, 0).reshape(9, -1)
    unpooled = x if x_places is None else y
    call("convolve", x, x_places, points, y, y_places, *unpooled.shape[:3], depth, channels)


def _pooled_weight_gradient(x: Tensor, grad: Tensor, places: Tensor) -> Tensor:
    channels = grad.shape[3]
    partials = x.new_zeros(torch.get_num_threads(), x.shape[3] // LANES, channels, 3, 3, LANES)
    call("pooled_weight_gradient", x, grad, places, partials, *x.shape, channels)
    return partials.sum(0).permute(1, 0, 4, 2, 3).flatten(1, 2)


class _ConvolveAndPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, pools: bool) -> Tensor:
        batch, height, width, _ = x.shape
        stride = 2 if pools else 1
        y = x.new_empty(batch, height // stride, width // stride, len(weight))
        places = torch.empty_like(y, dtype=torch.uint8) if pools else None
        _convolve(x, None, weight, y, places)
        ctx.save_for_backward(x, weight, places)
        return y

    @staticmethod
    @torch.autocast("cpu", enabled=False)
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        x, weight, places = saved_tensors(ctx)
        wants_x, wants_weight, _ = ctx.needs_input_grad
        grad = grad.contiguous()
        x_grad = weight_grad = None
        if wants_x:
            x_grad = torch.empty_like(x)
            _convolve(grad, places, weight.flip(2, 3).transpose(0, 1), x_grad, None)
        if wants_weight and places is not None:
            weight_grad = _pooled_weight_gradient(x, grad, places)
        elif wants_weight:
            x, grad = (grid.permute(0, 3, 1, 2) for grid in (x, grad))
            weight_grad = conv2d_weight(x, weight.shape, grad, padding=1)
        return x_grad, weight_grad, None
