"""Triton kernels for layer norm and the residual sum. All compute in float32, whatever they read and write.

A grid is `count` contiguous rows of WIDTH channels, and an image has `cells` of them. A program takes ROWS rows at a
time, each padded to PADDED. Drop path's `kept` is 0 or 1 for each image, or None.
With WINDOWS, a row of x is a 2 x 2 window of a grid with twice the height and width, as patch merging takes it.
`sides`, for a padded batch, is (B, 2): each image's own height and width.
"""

import triton
import triton.language as tl

from couplformer.backends.triton.kernels.mix import own_sides


@triton.jit
def _tile(
    tile: tl.tensor, count: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr, PADDED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    rows = tile * ROWS + tl.arange(0, ROWS)[:, None]
    channels = tl.arange(0, PADDED)[None, :]
    return rows, rows.to(tl.int64) * WIDTH + channels, (rows < count) & (channels < WIDTH)


@triton.jit
def _in_windows(rows: tl.tensor, width: tl.tensor, WIDTH: tl.constexpr, PADDED: tl.constexpr) -> tl.tensor:
    """The first half of a window's channels lies in one row of the finer grid, and the second half in the next."""
    channels = tl.arange(0, PADDED)[None, :]
    halves = (rows + rows // width * width).to(tl.int64) + channels // (WIDTH // 2) * width
    return halves * (WIDTH // 2) + channels % (WIDTH // 2)


@triton.jit
def per_channel(values: tl.tensor, WIDTH: tl.constexpr, PADDED: tl.constexpr) -> tl.tensor:
    channels = tl.arange(0, PADDED)[None, :]
    return tl.load(values + channels, channels < WIDTH, 0).to(tl.float32)


@triton.jit
def standardised(x: tl.tensor, inside: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    centred = tl.where(inside, x - tl.sum(x, 1)[:, None] * (1 / WIDTH), 0.0)
    inverse_deviation = tl.rsqrt(tl.sum(centred * centred, 1)[:, None] * (1 / WIDTH) + eps)
    return tl.where(inside, centred * inverse_deviation, 0.0), inverse_deviation


@triton.jit
def dropped(
    branch: tl.tensor, kept: tl.tensor, kept_scale: tl.tensor, rows: tl.tensor, count: tl.tensor, cells: tl.tensor
) -> tl.tensor:
    if kept is not None:
        branch *= tl.load(kept + rows // cells, rows < count, 0).to(tl.float32) * kept_scale
    return branch


@triton.jit
def _store_sums(sums: tl.tensor, values: tl.tensor, WIDTH: tl.constexpr, PADDED: tl.constexpr) -> None:
    channels = tl.arange(0, PADDED)
    tl.store(sums + channels, tl.sum(values, 0), channels < WIDTH)


@triton.jit(do_not_specialize=["count", "height", "width"])
def add_norm(
    x: tl.tensor,
    branch: tl.tensor,
    bias: tl.tensor,
    kept: tl.tensor,
    gain: tl.tensor,
    shift: tl.tensor,
    summed: tl.tensor,
    normed: tl.tensor,
    count: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    kept_scale: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    PADDED: tl.constexpr,
    WINDOWS: tl.constexpr,
) -> None:
    """summed = x + drop_path(branch + bias), and normed = its layer norm. Either half is left out if that is None."""
    rows, at, inside = _tile(tl.program_id(0), count, WIDTH, ROWS, PADDED)
    x_at = _in_windows(rows, width, WIDTH, PADDED) if WINDOWS else at
    total = tl.load(x + x_at, inside, 0).to(tl.float32)
    if summed is not None:
        added = tl.load(branch + at, inside, 0).to(tl.float32) + per_channel(bias, WIDTH, PADDED)
        # The norm sees the sum as it is stored, since the backward pass will.
        rounded = (total + dropped(added, kept, kept_scale, rows, count, height * width)).to(summed.dtype.element_ty)
        tl.store(summed + at, rounded, inside)
        total = rounded.to(tl.float32)
    if normed is not None:
        unit, _ = standardised(total, inside, eps, WIDTH)
        tl.store(normed + at, unit * per_channel(gain, WIDTH, PADDED) + per_channel(shift, WIDTH, PADDED), inside)


@triton.jit(do_not_specialize=["count", "cells"])
def branch_backward(
    grad: tl.tensor,
    kept: tl.tensor,
    branch_grad: tl.tensor,
    partial_sums: tl.tensor,
    count: tl.tensor,
    cells: tl.tensor,
    kept_scale: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """The gradient of a sum's branch. Each program sums that of the bias over its own rows, into (programs, WIDTH)."""
    program = tl.program_id(0)
    bias_grad = tl.zeros((ROWS, PADDED), tl.float32)
    for turn in range(tl.cdiv(count, ROWS * tl.num_programs(0))):
        rows, at, inside = _tile(turn * tl.num_programs(0) + program, count, WIDTH, ROWS, PADDED)
        part = dropped(tl.load(grad + at, inside, 0).to(tl.float32), kept, kept_scale, rows, count, cells)
        tl.store(branch_grad + at, part, inside)
        bias_grad += part
    _store_sums(partial_sums + program * WIDTH, bias_grad, WIDTH, PADDED)


@triton.jit
def _gradient_through_means(
    means_grad: tl.tensor,
    sides: tl.tensor,
    rows: tl.tensor,
    count: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> tl.tensor:
    """What reaches each cell from the mean of its row and the mean of its column."""
    image = tl.minimum(rows, count - 1) // (height * width)
    row = rows // width - image * height
    column = rows % width
    own_height, own_width = own_sides(sides, image, height, width)
    channels = tl.arange(0, PADDED)[None, :]
    is_own = (row < own_height) & (column < own_width) & (channels < WIDTH)
    lines = means_grad + (image.to(tl.int64) * (height + width) * WIDTH + channels)
    from_row = tl.load(lines + row * WIDTH, is_own, 0).to(tl.float32)
    from_column = tl.load(lines + (height + column) * WIDTH, is_own, 0).to(tl.float32)
    return from_row * (1.0 / own_width) + from_column * (1.0 / own_height)


@triton.jit(do_not_specialize=["count", "height", "width"])
def norm_backward(
    x: tl.tensor,
    gain: tl.tensor,
    shift: tl.tensor,
    normed_grad: tl.tensor,
    shortcut_grad: tl.tensor,
    means_grad: tl.tensor,
    sides: tl.tensor,
    kept: tl.tensor,
    x_grad: tl.tensor,
    normed: tl.tensor,
    branch_grad: tl.tensor,
    partial_sums: tl.tensor,
    count: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    kept_scale: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    PADDED: tl.constexpr,
    WINDOWS: tl.constexpr,
    ONES: tl.constexpr,
) -> None:
    """x's gradient, and whatever else can be had in the same pass. Each of these may be None:

    `shortcut_grad` is what reached x past the norm, and `means_grad` what reached the norm's line means.
    `normed` gets the forward result again, so that it need not be kept, with ONES ones after each row.
    `branch_grad` gets the gradient of the branch whose sum x is.

    Each program sums over its own rows, into `partial_sums`: the gradients of gain, of shift and of the branch's bias.
    """
    program = tl.program_id(0)
    gains = per_channel(gain, WIDTH, PADDED)
    shifts = per_channel(shift, WIDTH, PADDED)
    gain_grad = tl.zeros((ROWS, PADDED), tl.float32)
    shift_grad = tl.zeros((ROWS, PADDED), tl.float32)
    bias_grad = tl.zeros((ROWS, PADDED), tl.float32)
    for turn in range(tl.cdiv(count, ROWS * tl.num_programs(0))):
        rows, at, inside = _tile(turn * tl.num_programs(0) + program, count, WIDTH, ROWS, PADDED)
        x_at = _in_windows(rows, width, WIDTH, PADDED) if WINDOWS else at
        unit, inverse_deviation = standardised(tl.load(x + x_at, inside, 0).to(tl.float32), inside, eps, WIDTH)
        grad = tl.load(normed_grad + at, inside, 0).to(tl.float32)
        if means_grad is not None:
            grad += _gradient_through_means(means_grad, sides, rows, count, height, width, WIDTH, PADDED)
        if normed is not None:
            row_starts = normed + rows.to(tl.int64) * (WIDTH + ONES)
            tl.store(row_starts + tl.arange(0, PADDED)[None, :], unit * gains + shifts, inside)
            if ONES:
                tl.store(row_starts + WIDTH + tl.arange(0, ONES)[None, :], 1.0, rows < count)
        gain_grad += grad * unit
        shift_grad += grad

        grad *= gains
        grad -= (tl.sum(grad, 1)[:, None] + unit * tl.sum(grad * unit, 1)[:, None]) * (1 / WIDTH)
        grad = tl.where(inside, grad * inverse_deviation, 0.0)
        if shortcut_grad is not None:
            grad += tl.load(shortcut_grad + at, inside, 0).to(tl.float32)
        tl.store(x_grad + x_at, grad, inside)
        if branch_grad is not None:
            grad = dropped(grad, kept, kept_scale, rows, count, height * width)
            tl.store(branch_grad + at, grad, inside)
            bias_grad += grad

    own = partial_sums + program * (2 if branch_grad is None else 3) * WIDTH
    _store_sums(own, gain_grad, WIDTH, PADDED)
    _store_sums(own + WIDTH, shift_grad, WIDTH, PADDED)
    if branch_grad is not None:
        _store_sums(own + 2 * WIDTH, bias_grad, WIDTH, PADDED)


@triton.jit(do_not_specialize=["height", "width"])
def line_means(
    grid: tl.tensor,
    sides: tl.tensor,
    means: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """A program takes one row or column. An image's programs run together, so its columns are read from the cache."""
    image = tl.program_id(0) // (height + width)
    line = tl.program_id(0) % (height + width)
    own_height, own_width = own_sides(sides, image, height, width)
    is_row = line < height
    length = tl.where(is_row, own_width, own_height)
    is_own = tl.where(is_row, line < own_height, line - height < own_width)
    grid += (image.to(tl.int64) * height * width + tl.where(is_row, line * width, line - height)) * WIDTH
    step = tl.where(is_row, 1, width)

    channels = tl.arange(0, PADDED)[None, :]
    total = tl.zeros((ROWS, PADDED), tl.float32)
    for first in range(0, length, ROWS):
        cells = first + tl.arange(0, ROWS)[:, None]
        inside = (cells < length) & is_own & (channels < WIDTH)
        total += tl.load(grid + cells * step * WIDTH + channels, inside, 0).to(tl.float32)
    _store_sums(means + tl.program_id(0).to(tl.int64) * WIDTH, total * (1.0 / length), WIDTH, PADDED)
