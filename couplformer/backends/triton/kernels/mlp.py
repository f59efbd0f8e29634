"""Triton kernels for the MLP's products in 16 bits, with GELU applied while the sums are still in registers.

A program writes a (ROWS, COLUMNS) tile of the hidden layer, and sums TERMS of the WIDTH channels at a time.
`weight` is fc1's (HIDDEN, WIDTH), and `second_weight` is fc2's (WIDTH, HIDDEN).
"""

import triton
import triton.language as tl

from couplformer.backends.triton.kernels.mix import product
from couplformer.backends.triton.kernels.pointwise import dropped, per_channel, standardised


@triton.jit
def _normal(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The normal distribution's share below x, and its density there. GELU is x times that share.

    This is formula 26.2.17 of Abramowitz and Stegun, which is off by less than 1e-7. `tl.erf` would take twice the
    instructions, and these kernels would then wait for arithmetic and not for memory.
    """
    density = tl.exp2(x * x * -0.7213475204444817 - 1.3257480647361593)  # exp(-x * x / 2) / sqrt(2 pi)
    divisor = 1.0 + 0.2316419 * tl.abs(x)
    t = tl.rsqrt(divisor * divisor)  # one instruction, where a division takes several
    tail = density * t * (0.319381530 + t * (-0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429))))
    return tl.where(x > 0, 1.0 - tail, tail), density


@triton.jit
def _tile(HIDDEN: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Programs that run together share their rows, so that those are read from memory once."""
    row_tile = tl.program_id(0) // tl.cdiv(HIDDEN, COLUMNS)
    columns = tl.program_id(0) % tl.cdiv(HIDDEN, COLUMNS) * COLUMNS + tl.arange(0, COLUMNS)
    return row_tile, row_tile.to(tl.int64) * ROWS, columns


@triton.jit
def _times_weight(
    grid: tl.tensor,
    weight: tl.tensor,
    rows_left: tl.tensor,
    columns: tl.tensor,
    WIDTH: tl.constexpr,
    HIDDEN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TERMS: tl.constexpr,
    IS_SECOND: tl.constexpr,
) -> tl.tensor:
    """The product of a grid's first rows with some hidden channels' weights."""
    rows = tl.arange(0, ROWS)[:, None]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, WIDTH, TERMS):
        terms = first + tl.arange(0, TERMS)
        left = tl.load(grid + (rows * WIDTH + terms[None, :]), (rows < rows_left) & (terms < WIDTH)[None, :], 0)
        at = terms[:, None] * HIDDEN + columns[None, :] if IS_SECOND else terms[:, None] + columns[None, :] * WIDTH
        total = product(left, tl.load(weight + at, (terms < WIDTH)[:, None] & (columns < HIDDEN)[None, :], 0), total)
    return total


@triton.jit(do_not_specialize=["count"])
def linear_gelu(
    normed: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    hidden: tl.tensor,
    activated: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    HIDDEN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TERMS: tl.constexpr,
) -> None:
    """activated = gelu(fc1(normed)). `hidden`, if not None, gets GELU's input."""
    row_tile, top, columns = _tile(HIDDEN, ROWS, COLUMNS)
    rows_left = count - row_tile * ROWS
    x = _times_weight(normed + top * WIDTH, weight, rows_left, columns, WIDTH, HIDDEN, ROWS, COLUMNS, TERMS, False)
    x += tl.load(bias + columns, columns < HIDDEN, 0).to(tl.float32)[None, :]

    rows = tl.arange(0, ROWS)[:, None]
    at = rows * HIDDEN + columns[None, :]
    inside = (rows < rows_left) & (columns < HIDDEN)[None, :]
    if hidden is not None:
        tl.store(hidden + top * HIDDEN + at, x, inside)
    below, _ = _normal(x)
    tl.store(activated + top * HIDDEN + at, x * below, inside)


@triton.jit(do_not_specialize=["count"])
def linear_gelu_backward(
    branch_grad: tl.tensor,
    second_weight: tl.tensor,
    hidden: tl.tensor,
    normed: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    activated: tl.tensor,
    hidden_grad: tl.tensor,
    partial_sums: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    HIDDEN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TERMS: tl.constexpr,
) -> None:
    """From the gradient of fc2's result to that of fc1's. `activated` gets the forward result again.

    If `hidden` is None, it is computed again from `normed`. `partial_sums` is (row tiles, HIDDEN), for fc1's bias.
    """
    row_tile, top, columns = _tile(HIDDEN, ROWS, COLUMNS)
    rows_left = count - row_tile * ROWS
    branch_grad += top * WIDTH
    grad = _times_weight(branch_grad, second_weight, rows_left, columns, WIDTH, HIDDEN, ROWS, COLUMNS, TERMS, True)
    grad = grad.to(hidden_grad.dtype.element_ty)  # as the plain form rounds it, and in half the registers

    rows = tl.arange(0, ROWS)[:, None]
    at = rows * HIDDEN + columns[None, :]
    inside = (rows < rows_left) & (columns < HIDDEN)[None, :]
    if hidden is None:
        x = _times_weight(normed + top * WIDTH, weight, rows_left, columns, WIDTH, HIDDEN, ROWS, COLUMNS, TERMS, False)
        x += tl.load(bias + columns, columns < HIDDEN, 0).to(tl.float32)[None, :]
    else:
        x = tl.load(hidden + top * HIDDEN + at, inside, 0).to(tl.float32)
    below, density = _normal(x)
    tl.store(activated + top * HIDDEN + at, x * below, inside)
    grad = grad.to(tl.float32) * (below + x * density)
    tl.store(hidden_grad + top * HIDDEN + at, grad, inside)
    tl.store(partial_sums + row_tile.to(tl.int64) * HIDDEN + columns, tl.sum(grad, 0), columns < HIDDEN)


@triton.jit(do_not_specialize=["count", "cells"])
def end_block(
    x: tl.tensor,
    mixed: tl.tensor,
    kept: tl.tensor,
    mlp_kept: tl.tensor,
    gain: tl.tensor,
    shift: tl.tensor,
    proj_bias: tl.tensor,
    bias: tl.tensor,
    second_bias: tl.tensor,
    proj: tl.tensor,
    weight: tl.tensor,
    second_weight: tl.tensor,
    result: tl.tensor,
    summed: tl.tensor,
    normed: tl.tensor,
    count: tl.tensor,
    cells: tl.tensor,
    kept_scale: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    HIDDEN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """A narrow block from attention's projection to its end. A program holds whole rows, so no hidden layer is written.

    `summed` and `normed`, if not None, get the input and the result of the MLP's norm, for the backward pass.
    """
    top = tl.program_id(0) * ROWS
    rows = top + tl.arange(0, ROWS)[:, None]
    channels = tl.arange(0, PADDED)
    is_channel = channels < WIDTH
    start = top.to(tl.int64) * WIDTH
    at = tl.arange(0, ROWS)[:, None] * WIDTH + channels[None, :]
    inside = (rows < count) & is_channel[None, :]

    projection = tl.load(
        proj + (channels[:, None] + channels[None, :] * WIDTH), is_channel[:, None] & is_channel[None, :], 0
    )
    branch = product(tl.load(mixed + start + at, inside, 0), projection, tl.zeros((ROWS, PADDED), tl.float32))
    branch = dropped(branch + per_channel(proj_bias, WIDTH, PADDED), kept, kept_scale, rows, count, cells)
    stream = (tl.load(x + start + at, inside, 0).to(tl.float32) + branch).to(result.dtype.element_ty)
    unit, _ = standardised(stream.to(tl.float32), inside, eps, WIDTH)
    inputs = (unit * per_channel(gain, WIDTH, PADDED) + per_channel(shift, WIDTH, PADDED)).to(weight.dtype.element_ty)
    if summed is not None:
        tl.store(summed + start + at, stream, inside)
        tl.store(normed + start + at, inputs, inside)

    # The MLP's products are added straight to the stream, which spares the registers of a second tile.
    factors = dropped(tl.full((ROWS, 1), 1.0, tl.float32), mlp_kept, kept_scale, rows, count, cells)
    total = stream.to(tl.float32) + factors * per_channel(second_bias, WIDTH, PADDED)
    for first in range(0, HIDDEN, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)
        is_column = columns < HIDDEN
        into = tl.load(
            weight + (channels[:, None] + columns[None, :] * WIDTH), is_channel[:, None] & is_column[None, :], 0
        )
        hidden = product(inputs, into, tl.zeros((ROWS, COLUMNS), tl.float32))
        hidden += tl.load(bias + columns, is_column, 0).to(tl.float32)[None, :]
        below, _density = _normal(hidden)
        out_of = tl.load(
            second_weight + (columns[:, None] + channels[None, :] * HIDDEN), is_column[:, None] & is_channel[None, :], 0
        )
        total = product((hidden * factors * below).to(out_of.dtype), out_of, total)
    tl.store(result + start + at, total, inside)
