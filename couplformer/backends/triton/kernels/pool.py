"""Triton kernels for the scores of the `pool` merge, and back.

    qkv (B, H, W, 3, heads, D)  --pool-->  planes (B, heads, 2, H, W)  --plane_scores-->  scores, as in `maps.py`

The planes are each head's largest channel of q and of k. Padded cells are zero there.
"""

import triton
import triton.language as tl

from couplformer.backends.triton.kernels.maps import map_tile
from couplformer.backends.triton.kernels.mix import map_start, own_sides, pitch_of, product


@triton.jit
def _head_cells(
    height: tl.tensor, width: tl.tensor, sides: tl.tensor, HEADS: tl.constexpr, CELLS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This program's image, head and cells, and which of those cells are the image's own."""
    program = tl.program_id(0)
    tiles = tl.cdiv(height * width, CELLS)
    image = program // (HEADS * tiles)
    cells = program // HEADS % tiles * CELLS + tl.arange(0, CELLS)
    is_own = cells < height * width
    if sides is not None:
        own_height, own_width = own_sides(sides, image, height, width)
        is_own = (cells // width < own_height) & (cells % width < own_width)
    return image.to(tl.int64), program % HEADS, cells, is_own


@triton.jit(do_not_specialize=["height", "width"])
def pool(
    qkv: tl.tensor,
    sides: tl.tensor,
    planes: tl.tensor,
    largest: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    CELLS: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """`largest`, if not None, gets the channel that was taken: all that the backward pass needs of q and k."""
    image, head, cells, is_own = _head_cells(height, width, sides, HEADS, CELLS)
    area = height * width
    channels = tl.arange(0, PADDED)[None, :]
    inside = (cells < area)[:, None] & (channels < D)
    qkv += (image * area * 3 * HEADS + head) * D
    for part in tl.static_range(2):
        at = (cells[:, None] * 3 + part) * HEADS * D + channels
        values = tl.load(qkv + at, inside, float("-inf")).to(tl.float32)
        plane = (image * HEADS + head) * 2 + part
        top = tl.max(values, 1)
        tl.store(planes + plane * area + cells, tl.where(is_own, top, 0.0), cells < area)
        if largest is not None:
            first = tl.min(tl.where(values == top[:, None], channels, D - 1), 1)
            tl.store(largest + plane * area + cells, first, cells < area)


@triton.jit(do_not_specialize=["height", "width"])
def pool_backward(
    planes_grad: tl.tensor,
    sides: tl.tensor,
    largest: tl.tensor,
    qkv_grad: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    CELLS: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    image, head, cells, is_own = _head_cells(height, width, sides, HEADS, CELLS)
    area = height * width
    channels = tl.arange(0, PADDED)[None, :]
    inside = (cells < area)[:, None] & (channels < D)
    qkv_grad += (image * area * 3 * HEADS + head) * D
    for part in tl.static_range(2):
        plane = (image * HEADS + head) * 2 + part
        pooled = tl.load(planes_grad + plane * area + cells, is_own, 0).to(tl.float32)
        taken = tl.load(largest + plane * area + cells, is_own, 0).to(tl.int32)
        grad = tl.where(channels == taken[:, None], pooled[:, None], 0.0)
        tl.store(qkv_grad + (cells[:, None] * 3 + part) * HEADS * D + channels, grad, inside)


@triton.jit(do_not_specialize=["height", "width"])
def plane_scores(
    planes: tl.tensor,
    scores: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    TERMS: tl.constexpr,
) -> None:
    """The scores of some queries and all keys of one axis: q k' for the rows, and q' k for the columns."""
    head_of_batch, vertical, queries, start, at, in_map = map_tile(height, width, QUERIES, KEYS)
    keys = tl.arange(0, KEYS)
    length = tl.where(vertical, height, width)
    across = tl.where(vertical, width, height)
    place_step = tl.where(vertical, width, 1)
    term_step = tl.where(vertical, 1, width)

    q = planes + head_of_batch.to(tl.int64) * 2 * height * width
    k = q + height * width
    total = tl.zeros((QUERIES, KEYS), tl.float32)
    for first in range(0, across, TERMS):
        terms = first + tl.arange(0, TERMS)
        q_at = queries[:, None] * place_step + terms[None, :] * term_step
        k_at = terms[:, None] * term_step + keys[None, :] * place_step
        q_tile = tl.load(q + q_at, (queries < length)[:, None] & (terms < across)[None, :], 0)
        k_tile = tl.load(k + k_at, (terms < across)[:, None] & (keys < length)[None, :], 0)
        total = product(q_tile, k_tile, total)
    tl.store(scores + start + at, total, in_map)


@triton.jit(do_not_specialize=["height", "width"])
def plane_scores_backward(
    scores_grad: tl.tensor,
    planes: tl.tensor,
    planes_grad: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    TILE: tl.constexpr,
    TERMS: tl.constexpr,
) -> None:
    """One (TILE, TILE) piece of one plane's gradient.

    With R and C the gradients of the row and the column scores, q's is R k + k C', and k's is R' q + q C.
    These products are float32: a plane's large offset cancels only if the rows of R and C still sum to zero.
    """
    program = tl.program_id(0)
    row_tiles = tl.cdiv(height, TILE)
    column_tiles = tl.cdiv(width, TILE)
    columns = program % column_tiles * TILE + tl.arange(0, TILE)
    rows = program // column_tiles % row_tiles * TILE + tl.arange(0, TILE)
    plane = program // (row_tiles * column_tiles)
    is_q = plane % 2 == 0
    other = planes + (plane ^ 1).to(tl.int64) * height * width

    total = tl.zeros((TILE, TILE), tl.float32)
    of_rows = scores_grad + map_start(plane // 2, True, height, width)
    own_step = tl.where(is_q, pitch_of(height), 1)
    term_step = tl.where(is_q, 1, pitch_of(height))
    for first in range(0, height, TERMS):
        terms = first + tl.arange(0, TERMS)
        left_at = rows[:, None] * own_step + terms[None, :] * term_step
        left = tl.load(of_rows + left_at, (rows < height)[:, None] & (terms < height)[None, :], 0)
        right_at = terms[:, None] * width + columns[None, :]
        right = tl.load(other + right_at, (terms < height)[:, None] & (columns < width)[None, :], 0)
        total = product(left, right.to(tl.float32), total)

    of_columns = scores_grad + map_start(plane // 2, False, height, width)
    own_step = tl.where(is_q, pitch_of(width), 1)
    term_step = tl.where(is_q, 1, pitch_of(width))
    for first in range(0, width, TERMS):
        terms = first + tl.arange(0, TERMS)
        left_at = rows[:, None] * width + terms[None, :]
        left = tl.load(other + left_at, (rows < height)[:, None] & (terms < width)[None, :], 0)
        right_at = terms[:, None] * term_step + columns[None, :] * own_step
        right = tl.load(of_columns + right_at, (terms < width)[:, None] & (columns < width)[None, :], 0)
        total = product(left.to(tl.float32), right, total)

    at = plane.to(tl.int64) * height * width + (rows[:, None] * width + columns[None, :])
    tl.store(planes_grad + at, total, (rows < height)[:, None] & (columns < width)[None, :])
