"""Triton kernels for layer norm, GELU and the residual sum. All compute in float32, whatever they read and write.

A tensor is `count` contiguous rows of WIDTH channels. A program takes ROWS of them at a time, each padded to PADDED.
A backward kernel also writes its forward result again, so that the forward pass need not keep it.
"""

import triton
import triton.language as tl


@triton.jit
def _tile(
    tile: tl.tensor, count: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr, PADDED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    rows = tile.to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    channels = tl.arange(0, PADDED)[None, :]
    return rows * WIDTH + channels, (rows < count) & (channels < WIDTH)


@triton.jit
def _per_channel(values: tl.tensor, WIDTH: tl.constexpr, PADDED: tl.constexpr) -> tl.tensor:
    channels = tl.arange(0, PADDED)[None, :]
    return tl.load(values + channels, channels < WIDTH, 0).to(tl.float32)


@triton.jit
def _standardised(x: tl.tensor, inside: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    centred = tl.where(inside, x - tl.sum(x, 1)[:, None] / WIDTH, 0.0)
    inverse_deviation = tl.rsqrt(tl.sum(centred * centred, 1)[:, None] / WIDTH + eps)
    return tl.where(inside, centred * inverse_deviation, 0.0), inverse_deviation


@triton.jit(do_not_specialize=["count"])
def norm(
    x: tl.tensor,
    gain: tl.tensor,
    shift: tl.tensor,
    normed: tl.tensor,
    count: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    at, inside = _tile(tl.program_id(0), count, WIDTH, ROWS, PADDED)
    unit, _ = _standardised(tl.load(x + at, inside, 0).to(tl.float32), inside, eps, WIDTH)
    tl.store(normed + at, unit * _per_channel(gain, WIDTH, PADDED) + _per_channel(shift, WIDTH, PADDED), inside)


@triton.jit(do_not_specialize=["count"])
def norm_backward(
    x: tl.tensor,
    gain: tl.tensor,
    shift: tl.tensor,
    normed_grad: tl.tensor,
    shortcut_grad: tl.tensor,
    x_grad: tl.tensor,
    normed: tl.tensor,
    partial_sums: tl.tensor,
    count: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """`shortcut_grad`, if not None, is what reached x past the norm.

    Each program sums the gradients of gain and shift over its own rows, into (programs, 2, WIDTH) `partial_sums`.
    """
    program = tl.program_id(0)
    gains = _per_channel(gain, WIDTH, PADDED)
    shifts = _per_channel(shift, WIDTH, PADDED)
    gain_grad = tl.zeros((ROWS, PADDED), tl.float32)
    shift_grad = tl.zeros((ROWS, PADDED), tl.float32)
    for turn in range(tl.cdiv(count, ROWS * tl.num_programs(0))):
        at, inside = _tile(turn * tl.num_programs(0) + program, count, WIDTH, ROWS, PADDED)
        unit, inverse_deviation = _standardised(tl.load(x + at, inside, 0).to(tl.float32), inside, eps, WIDTH)
        grad = tl.load(normed_grad + at, inside, 0).to(tl.float32)
        tl.store(normed + at, unit * gains + shifts, inside)
        gain_grad += grad * unit
        shift_grad += grad

        grad *= gains
        grad -= (tl.sum(grad, 1)[:, None] + unit * tl.sum(grad * unit, 1)[:, None]) / WIDTH
        grad *= inverse_deviation
        if shortcut_grad is not None:
            grad += tl.load(shortcut_grad + at, inside, 0).to(tl.float32)
        tl.store(x_grad + at, grad, inside)

    channels = tl.arange(0, PADDED)
    own = partial_sums + program * 2 * WIDTH + channels
    tl.store(own, tl.sum(gain_grad, 0), channels < WIDTH)
    tl.store(own + WIDTH, tl.sum(shift_grad, 0), channels < WIDTH)


@triton.jit(do_not_specialize=["count"])
def gelu_backward(
    hidden: tl.tensor,
    activated_grad: tl.tensor,
    hidden_grad: tl.tensor,
    activated: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count.to(tl.int64) * WIDTH
    x = tl.load(hidden + at, inside, 0).to(tl.float32)
    below = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)  # the normal distribution's share below x
    density = tl.exp(-0.5 * x * x) * 0.3989422804014327
    tl.store(activated + at, x * below, inside)
    tl.store(hidden_grad + at, tl.load(activated_grad + at, inside, 0).to(tl.float32) * (below + x * density), inside)


@triton.jit(do_not_specialize=["cells"])
def residual(
    shortcut: tl.tensor,
    branch: tl.tensor,
    bias: tl.tensor,
    kept: tl.tensor,
    out: tl.tensor,
    cells: tl.tensor,
    kept_scale: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """shortcut + (branch + bias) * kept * kept_scale, where drop path's `kept` is 0 or 1 for each image.

    Any of shortcut, bias and kept may be None. An image has `cells` rows.
    """
    blocks = tl.cdiv(cells * WIDTH, BLOCK)
    image = tl.program_id(0) // blocks
    within = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    inside = within < cells * WIDTH
    at = image.to(tl.int64) * cells * WIDTH + within

    total = tl.load(branch + at, inside, 0).to(tl.float32)
    if bias is not None:
        total += tl.load(bias + within % WIDTH).to(tl.float32)
    if kept is not None:
        total *= tl.load(kept + image).to(tl.float32) * kept_scale
    if shortcut is not None:
        total += tl.load(shortcut + at, inside, 0).to(tl.float32)
    tl.store(out + at, total, inside)
