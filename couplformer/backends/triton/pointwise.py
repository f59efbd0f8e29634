"""Layer norm, GELU and the residual sum as operators. Each launches one kernel of `kernels/pointwise.py`."""

import torch
from torch import Tensor

from couplformer.backends.triton.launching import ceil_div, launch, operator, power_of_two, shapes_of

BLOCK = 1024  # numbers a program: eight for each thread of four warps, which is one 16-byte load in 16 bits
# Fixed, and not taken from the card, so that the sums come out the same on every card.
NORM_BACKWARD_PROGRAMS = 1024


def _norm_tiles(width: int) -> dict[str, int]:
    padded = power_of_two(width)
    return {"WIDTH": width, "PADDED": padded, "ROWS": max(1, BLOCK // padded), "num_warps": max(4, padded // 256)}


@operator
def norm(x: Tensor, gain: Tensor, shift: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
    """Layer norm over the last axis, written in `dtype`."""
    normed = x.new_empty(x.shape, dtype=dtype)
    count = x.numel() // x.shape[-1]
    tiles = _norm_tiles(x.shape[-1])
    inputs = x.contiguous(), gain.contiguous(), shift.contiguous()
    launch("pointwise.norm", ceil_div(count, tiles["ROWS"]), *inputs, normed, count, eps, **tiles)
    return normed


@shapes_of(norm)
def _(x: Tensor, gain: Tensor, shift: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
    return x.new_empty(x.shape, dtype=dtype)


@operator
def norm_backward(
    x: Tensor, gain: Tensor, shift: Tensor, eps: float, normed_grad: Tensor, shortcut_grad: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Return x's gradient with `shortcut_grad` added, the forward result, and the gradients of gain and shift."""
    x_grad = x.new_empty(x.shape)
    normed = normed_grad.new_empty(x.shape)
    count = x.numel() // x.shape[-1]
    tiles = _norm_tiles(x.shape[-1])
    programs = min(NORM_BACKWARD_PROGRAMS, ceil_div(count, tiles["ROWS"]))
    partial_sums = x.new_empty(programs, 2, x.shape[-1], dtype=torch.float32)
    inputs = map(contiguous, (x, gain, shift, normed_grad, shortcut_grad))
    launch("pointwise.norm_backward", programs, *inputs, x_grad, normed, partial_sums, count, eps, **tiles)
    return x_grad, normed, partial_sums.sum(0)


@shapes_of(norm_backward)
def _(
    x: Tensor, gain: Tensor, shift: Tensor, eps: float, normed_grad: Tensor, shortcut_grad: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    return x.new_empty(x.shape), normed_grad.new_empty(x.shape), x.new_empty(2, x.shape[-1], dtype=torch.float32)


@operator
def gelu_backward(hidden: Tensor, activated_grad: Tensor) -> tuple[Tensor, Tensor]:
    """Return the gradient of `hidden`, and the forward result."""
    outputs = hidden.new_empty(hidden.shape), hidden.new_empty(hidden.shape)
    inputs = hidden.contiguous(), activated_grad.contiguous()
    width = hidden.shape[-1]
    programs = ceil_div(hidden.numel(), BLOCK)
    launch("pointwise.gelu_backward", programs, *inputs, *outputs, hidden.numel() // width, WIDTH=width, BLOCK=BLOCK)
    return outputs


@shapes_of(gelu_backward)
def _(hidden: Tensor, activated_grad: Tensor) -> tuple[Tensor, Tensor]:
    return hidden.new_empty(hidden.shape), hidden.new_empty(hidden.shape)


@operator
def residual(
    shortcut: Tensor | None,
    branch: Tensor,
    bias: Tensor | None,
    kept: Tensor | None,
    kept_scale: float,
    dtype: torch.dtype,
) -> Tensor:
    """shortcut + (branch + bias) * kept * kept_scale on (B, H, W, C) grids. `kept` is 0 or 1 for each image."""
    batch, height, width, channels = branch.shape
    out = branch.new_empty(branch.shape, dtype=dtype)
    programs = batch * ceil_div(height * width * channels, BLOCK)
    inputs = map(contiguous, (shortcut, branch, bias, kept))
    launch("pointwise.residual", programs, *inputs, out, height * width, kept_scale, WIDTH=channels, BLOCK=BLOCK)
    return out


@shapes_of(residual)
def _(
    shortcut: Tensor | None,
    branch: Tensor,
    bias: Tensor | None,
    kept: Tensor | None,
    kept_scale: float,
    dtype: torch.dtype,
) -> Tensor:
    return branch.new_empty(branch.shape, dtype=dtype)


def contiguous(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous()
