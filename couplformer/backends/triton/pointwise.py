"""Layer norm and the residual sum as operators. Each launches one kernel of `kernels/pointwise.py`.

The residual stream `x` is a (B, H, W, C) grid. What goes into a product or comes out of one is (B * H * W, C).
A norm whose gain has 4C numbers is patch merging's, and takes each 2 x 2 window of `x` as one cell.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from couplformer.backends.triton.launching import ceil_div, contiguous, launch, operator, power_of_two, shapes_of, warps

BLOCK = 1024  # numbers a program: eight for each thread of four warps, which is one 16-byte load in 16 bits
# For kernels that leave partial sums. Fixed, and not taken from the card, so that every card adds in the same order.
MOST_SUMMING_PROGRAMS = 1024
FEWEST_SUMMED_ROWS = 16  # with fewer, the partial sums would be as large as the grid
ONES = 8  # columns, so that rows of 16-bit numbers still start at multiples of 16 bytes


@functools.cache
def _tiles(width: int) -> dict[str, int]:
    padded = power_of_two(width)
    return {"WIDTH": width, "PADDED": padded, "ROWS": max(1, BLOCK // padded)} | warps(max(4, padded // 256))


def _summing_programs(count: int, width: int) -> int:
    return min(MOST_SUMMING_PROGRAMS, ceil_div(count, max(FEWEST_SUMMED_ROWS, _tiles(width)["ROWS"])))


def normed_shape(x: Tensor, gain: Tensor | None) -> tuple[int, int, int, int]:
    batch, height, width, channels = x.shape
    if gain is None or gain.shape[0] == channels:
        return batch, height, width, channels
    return batch, height // 2, width // 2, 4 * channels


def _rows_like(x: Tensor, gain: Tensor | None, dtype: torch.dtype, more_columns: int = 0) -> Tensor:
    batch, height, width, channels = normed_shape(x, gain)
    return x.new_empty(batch * height * width, channels + more_columns, dtype=dtype)


@operator
def add_norm(
    x: Tensor,
    branch: Tensor | None,
    bias: Tensor | None,
    kept: Tensor | None,
    kept_scale: float,
    gain: Tensor | None,
    shift: Tensor | None,
    eps: float,
    dtype: torch.dtype,
) -> list[Tensor]:
    """Return `x + drop_path(branch + bias)` if there is a branch, then its norm in `dtype` if there is a gain."""
    batch, height, width, channels = normed_shape(x, gain)
    summed, normed = _new_sum_and_norm(x, branch, gain, dtype)
    count = batch * height * width
    tiles = _tiles(channels)
    tensors = x.contiguous(), branch, contiguous(bias), kept, contiguous(gain), contiguous(shift), summed, normed
    numbers = count, height, width, kept_scale, eps
    programs = ceil_div(count, tiles["ROWS"])
    launch("pointwise.add_norm", programs, tensors, numbers, **tiles, WINDOWS=channels != x.shape[3])
    return [result for result in (summed, normed) if result is not None]


@shapes_of(add_norm)
def _(x: Tensor, branch: Tensor | None, *arguments: Any) -> list[Tensor]:
    *_, gain, _, _, dtype = arguments
    return [result for result in _new_sum_and_norm(x, branch, gain, dtype) if result is not None]


def _new_sum_and_norm(
    x: Tensor, branch: Tensor | None, gain: Tensor | None, dtype: torch.dtype
) -> tuple[Tensor | None, Tensor | None]:
    summed = None if branch is None else x.new_empty(x.shape, dtype=torch.promote_types(x.dtype, branch.dtype))
    return summed, None if gain is None else _rows_like(x, gain, dtype)


def norm(x: Tensor, gain: Tensor, shift: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
    return add_norm(x, None, None, None, 1.0, gain, shift, eps, dtype)[0]


@operator
def branch_backward(grad: Tensor, kept: Tensor | None, kept_scale: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """From the gradient of a residual sum, those of its branch and of the branch's bias."""
    _, height, width, channels = grad.shape
    branch_grad = _rows_like(grad, None, dtype)
    count = branch_grad.shape[0]
    programs = _summing_programs(count, channels)
    partial_sums = grad.new_empty(programs, channels, dtype=torch.float32)
    tensors = grad.contiguous(), kept, branch_grad, partial_sums
    launch("pointwise.branch_backward", programs, tensors, (count, height * width, kept_scale), **_tiles(channels))
    return branch_grad, partial_sums.sum(0)


@shapes_of(branch_backward)
def _(grad: Tensor, kept: Tensor | None, kept_scale: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    return _rows_like(grad, None, dtype), grad.new_empty(grad.shape[-1], dtype=torch.float32)


@operator
def norm_backward(
    x: Tensor,
    gain: Tensor,
    shift: Tensor,
    eps: float,
    normed_grad: Tensor,
    shortcut_grad: Tensor | None,
    means_grad: Tensor | None,
    sides: Tensor | None,
    kept: Tensor | None,
    kept_scale: float,
    has_branch: bool,
    ones: int | None,
) -> list[Tensor]:
    """Return x's gradient, and the stacked gradients of gain and shift. The kernel explains the arguments.

    With `has_branch`, the bias's gradient joins that stack, and the branch's gradient follows.
    Unless `ones` is None, the last result is the norm again, with that many columns of ones.
    """
    batch, height, width, channels = normed_shape(x, gain)
    count = batch * height * width
    programs = _summing_programs(count, channels)
    x_grad = x.new_empty(x.shape)
    partial_sums = x.new_empty(programs, 2 + has_branch, channels, dtype=torch.float32)
    branch_grad, normed = _new_branch_and_norm(x, gain, normed_grad.dtype, has_branch, ones)
    inputs = x.contiguous(), gain.contiguous(), shift.contiguous(), normed_grad.contiguous(), contiguous(shortcut_grad)
    launch(
        "pointwise.norm_backward",
        programs,
        (*inputs, means_grad, sides, kept, x_grad, normed, branch_grad, partial_sums),
        (count, height, width, kept_scale, eps),
        **_tiles(channels),
        WINDOWS=channels != x.shape[3],
        ONES=ones or 0,
    )
    return [result for result in (x_grad, partial_sums.sum(0), branch_grad, normed) if result is not None]


@shapes_of(norm_backward)
def _(x: Tensor, gain: Tensor, shift: Tensor, eps: float, normed_grad: Tensor, *arguments: Any) -> list[Tensor]:
    *_, has_branch, ones = arguments
    sums = x.new_empty(2 + has_branch, gain.shape[0], dtype=torch.float32)
    results = x.new_empty(x.shape), sums, *_new_branch_and_norm(x, gain, normed_grad.dtype, has_branch, ones)
    return [result for result in results if result is not None]


def _new_branch_and_norm(
    x: Tensor, gain: Tensor, dtype: torch.dtype, has_branch: bool, ones: int | None
) -> tuple[Tensor | None, Tensor | None]:
    return _rows_like(x, gain, dtype) if has_branch else None, None if ones is None else _rows_like(
        x, gain, dtype, ones
    )


@operator
def line_means(normed: Tensor, sides: Tensor | None, batch: int, height: int, width: int) -> Tensor:
    """The means of each image's rows and then of its columns, as (B * (H + W), C)."""
    means = normed.new_empty(batch * (height + width), normed.shape[1])
    launch("pointwise.line_means", means.shape[0], (normed, sides, means), (height, width), **_tiles(normed.shape[1]))
    return means


@shapes_of(line_means)
def _(normed: Tensor, sides: Tensor | None, batch: int, height: int, width: int) -> Tensor:
    return normed.new_empty(batch * (height + width), normed.shape[1])
