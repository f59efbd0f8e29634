"""Triton kernels from the qkv product to the row and column maps, and back.

    qkv (B, H, W, 3, heads, D)  --merge-->  planes (B, heads, 2, PLANES, H, W)  --make_maps-->  maps (B, heads, ...)

The planes are q and k after the merge: one plane each for `pool`, and D for `concat`. Padded cells are zero there.
A head's two maps lie one after the other, the row map first. Each is a square whose side, the `pitch`, is the axis's
length rounded up to 16, and is zero beyond that length. This lets `mix` read it in whole vectors.

`extents`, for a padded batch, is (B, 4): an image's own height and width, and the scales of its two kinds of scores.
The offset bias is `gain`, `row_bias` and `column_bias`, which are all None in a model that has none.
"""

import triton
import triton.language as tl

from couplformer.backends.triton.kernels.mix import map_start, pitch_of, product


@triton.jit
def _head_cells(
    height: tl.tensor,
    width: tl.tensor,
    extents: tl.tensor,
    HEADS: tl.constexpr,
    CELLS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This program's image, head and cells, and which of those cells are the image's own."""
    program = tl.program_id(0)
    tiles = tl.cdiv(height * width, CELLS)
    image = program // (HEADS * tiles)
    cells = program // HEADS % tiles * CELLS + tl.arange(0, CELLS)
    is_own = cells < height * width
    if extents is not None:
        is_own &= (cells // width < tl.load(extents + 4 * image)) & (cells % width < tl.load(extents + 4 * image + 1))
    return image.to(tl.int64), program % HEADS, cells, is_own


@triton.jit(do_not_specialize=["height", "width"])
def merge(
    qkv: tl.tensor,
    extents: tl.tensor,
    planes: tl.tensor,
    largest: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    QKV_CELL: tl.constexpr,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    POOL: tl.constexpr,
    CELLS: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """`largest`, if not None, gets the channel that `pool` took: all that the backward pass needs of q and k."""
    image, head, cells, is_own = _head_cells(height, width, extents, HEADS, CELLS)
    area = height * width
    channels = tl.arange(0, PADDED)[None, :]
    inside = (cells < area)[:, None] & (channels < D)
    qkv += image * area * QKV_CELL + head * D
    for part in tl.static_range(2):
        values = tl.load(qkv + cells[:, None] * QKV_CELL + part * HEADS * D + channels, inside, float("-inf"))
        plane = (image * HEADS + head) * 2 + part
        if POOL:
            values = values.to(tl.float32)
            top = tl.max(values, 1)
            tl.store(planes + plane * area + cells, tl.where(is_own, top, 0.0), cells < area)
            if largest is not None:
                first = tl.min(tl.where(values == top[:, None], channels, D - 1), 1)
                tl.store(largest + plane * area + cells, first, cells < area)
        else:
            values = tl.where(is_own[:, None], values.to(tl.float32), 0.0)
            tl.store(planes + plane * D * area + (channels * area + cells[:, None]), values, inside)


@triton.jit(do_not_specialize=["height", "width"])
def merge_backward(
    planes_grad: tl.tensor,
    extents: tl.tensor,
    largest: tl.tensor,
    qkv_grad: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    QKV_CELL: tl.constexpr,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    POOL: tl.constexpr,
    CELLS: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    image, head, cells, is_own = _head_cells(height, width, extents, HEADS, CELLS)
    area = height * width
    channels = tl.arange(0, PADDED)[None, :]
    inside = (cells < area)[:, None] & (channels < D)
    qkv_grad += image * area * QKV_CELL + head * D
    for part in tl.static_range(2):
        plane = (image * HEADS + head) * 2 + part
        if POOL:
            pooled = tl.load(planes_grad + plane * area + cells, is_own, 0).to(tl.float32)
            taken = tl.load(largest + plane * area + cells, is_own, 0).to(tl.int32)
            grad = tl.where(channels == taken[:, None], pooled[:, None], 0.0)
        else:
            at = channels * area + cells[:, None]
            grad = tl.load(planes_grad + plane * D * area + at, inside & is_own[:, None], 0).to(tl.float32)
        tl.store(qkv_grad + cells[:, None] * QKV_CELL + part * HEADS * D + channels, grad, inside)


@triton.jit
def _map_tile(
    height: tl.tensor, width: tl.tensor, QUERIES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This program's head and axis, the axis's length, and its queries. A head has the row map's tiles first."""
    row_tiles = tl.cdiv(pitch_of(height), QUERIES)
    tiles = row_tiles + tl.cdiv(pitch_of(width), QUERIES)
    tile = tl.program_id(0) % tiles
    vertical = tile < row_tiles
    queries = tl.where(vertical, tile, tile - row_tiles) * QUERIES + tl.arange(0, QUERIES)
    return tl.program_id(0) // tiles, vertical, tl.where(vertical, height, width), queries


@triton.jit
def _scale(
    extents: tl.tensor, image: tl.tensor, vertical: tl.tensor, row_scale: tl.tensor, column_scale: tl.tensor
) -> tl.tensor:
    if extents is not None:
        scale = tl.load(extents + 4 * image + tl.where(vertical, 2, 3))
    else:
        scale = tl.where(vertical, row_scale, column_scale)
    return scale


@triton.jit
def _table_entries(queries: tl.tensor, keys: tl.tensor, RADIUS: tl.constexpr) -> tl.tensor:
    return tl.minimum(tl.maximum(keys[None, :] - queries[:, None], -RADIUS), RADIUS) + RADIUS


@triton.jit(do_not_specialize=["height", "width"])
def make_maps(
    planes: tl.tensor,
    extents: tl.tensor,
    gain: tl.tensor,
    row_bias: tl.tensor,
    column_bias: tl.tensor,
    dropout_factors: tl.tensor,
    softmax: tl.tensor,
    maps: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    row_scale: tl.tensor,
    column_scale: tl.tensor,
    HEADS: tl.constexpr,
    PLANES: tl.constexpr,
    RADIUS: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    TERMS: tl.constexpr,
) -> None:
    """Float32 scores and softmax for some queries and all keys of one axis.

    `maps` gets the result after dropout, in the type of v. `softmax`, if not None, gets it before, in float32.
    `dropout_factors`, if not None, is (B, heads, H * H + W * W).
    """
    head_of_batch, vertical, length, queries = _map_tile(height, width, QUERIES)
    keys = tl.arange(0, KEYS)
    area = height * width
    across = tl.where(vertical, width, height)
    place_step = tl.where(vertical, width, 1)
    line_step = tl.where(vertical, 1, width)

    q = planes + head_of_batch.to(tl.int64) * 2 * PLANES * area
    k = q + PLANES * area
    scores = tl.zeros((QUERIES, KEYS), tl.float32)
    for first in range(0, PLANES * across, TERMS):
        terms = first + tl.arange(0, TERMS)
        lines = terms * line_step if PLANES == 1 else terms // across * area + terms % across * line_step
        is_term = terms < PLANES * across
        q_tile = tl.load(
            q + (queries[:, None] * place_step + lines[None, :]), (queries < length)[:, None] & is_term[None, :], 0
        )
        k_tile = tl.load(
            k + (lines[:, None] + keys[None, :] * place_step), is_term[:, None] & (keys < length)[None, :], 0
        )
        scores = product(q_tile.to(tl.float32), k_tile.to(tl.float32), scores)

    image = head_of_batch // HEADS
    head = head_of_batch % HEADS
    scores *= _scale(extents, image, vertical, row_scale, column_scale)
    if gain is not None:
        table = row_bias
        if not vertical:
            table = column_bias
        bias = tl.load(table + head * (2 * RADIUS + 1) + _table_entries(queries, keys, RADIUS))
        scores = tl.load(gain + head).to(tl.float32) * scores + bias.to(tl.float32)

    own_keys = length
    if extents is not None:
        own_keys = tl.load(extents + 4 * image + tl.where(vertical, 0, 1)).to(tl.int32)
    scores = tl.where(keys[None, :] < own_keys, scores, float("-inf"))
    weights = tl.exp(scores - tl.max(scores, 1)[:, None])
    weights = tl.where(queries[:, None] < length, weights / tl.sum(weights, 1)[:, None], 0.0)

    pitch = pitch_of(length)
    start = map_start(head_of_batch, vertical, height, width)
    at = queries[:, None] * pitch + keys[None, :]
    in_map = (queries < pitch)[:, None] & (keys < pitch)[None, :]
    if softmax is not None:
        tl.store(softmax + start + at, weights, in_map)
    if dropout_factors is not None:
        dropout_factors += head_of_batch.to(tl.int64) * (height * height + width * width)
        dropout_factors += tl.where(vertical, 0, height * height)
        is_pair = (queries < length)[:, None] & (keys < length)[None, :]
        weights *= tl.load(dropout_factors + (queries[:, None] * length + keys[None, :]), is_pair, 0)
    tl.store(maps + start + at, weights, in_map)


@triton.jit(do_not_specialize=["height", "width"])
def softmax_backward(
    maps_grad: tl.tensor,
    softmax: tl.tensor,
    dropped_maps: tl.tensor,
    extents: tl.tensor,
    scores_grad: tl.tensor,
    bias_sums: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    row_scale: tl.tensor,
    column_scale: tl.tensor,
    kept_scale: tl.tensor,
    HEADS: tl.constexpr,
    RADIUS: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """The gradient of the unscaled scores, less the gain's factor: the gain's own gradient needs it so.

    With dropout, `dropped_maps` is the maps, whose zeros show what was dropped.
    `bias_sums`, if not None, is (programs, 2 * RADIUS + 1), and gets this program's part of its table's gradient.
    """
    head_of_batch, vertical, length, queries = _map_tile(height, width, QUERIES)
    keys = tl.arange(0, KEYS)
    pitch = pitch_of(length)
    start = map_start(head_of_batch, vertical, height, width)
    at = queries[:, None] * pitch + keys[None, :]
    in_map = (queries < pitch)[:, None] & (keys < pitch)[None, :]

    weights = tl.load(softmax + start + at, in_map, 0)
    grad = tl.load(maps_grad + start + at, in_map, 0)
    if dropped_maps is not None:
        grad = tl.where(tl.load(dropped_maps + start + at, in_map, 0).to(tl.float32) == 0, 0.0, grad * kept_scale)
    grad = weights * (grad - tl.sum(weights * grad, 1)[:, None])

    scale = _scale(extents, head_of_batch // HEADS, vertical, row_scale, column_scale)
    tl.store(scores_grad + start + at, grad * scale, in_map)
    if bias_sums is not None:
        entries = _table_entries(queries, keys, RADIUS)
        bias_sums += tl.program_id(0).to(tl.int64) * (2 * RADIUS + 1)
        for entry in range(2 * RADIUS + 1):
            tl.store(bias_sums + entry, tl.sum(tl.where(entries == entry, grad, 0.0)))


@triton.jit(do_not_specialize=["height", "width"])
def scores_backward(
    scores_grad: tl.tensor,
    planes: tl.tensor,
    gain: tl.tensor,
    planes_grad: tl.tensor,
    gain_sums: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    HEADS: tl.constexpr,
    PLANES: tl.constexpr,
    TILE: tl.constexpr,
    TERMS: tl.constexpr,
) -> None:
    """One (TILE, TILE) piece of one plane's gradient.

    With R and C the gradients of the row and the column scores, q's is R k + k C', and k's is R' q + q C.
    `gain_sums`, if not None, gets one number from each program: its part of the gain's gradient.
    """
    program = tl.program_id(0)
    row_tiles = tl.cdiv(height, TILE)
    column_tiles = tl.cdiv(width, TILE)
    columns = program % column_tiles * TILE + tl.arange(0, TILE)
    rows = program // column_tiles % row_tiles * TILE + tl.arange(0, TILE)
    plane = program // (row_tiles * column_tiles)
    head_of_batch = plane // (2 * PLANES)
    is_q = plane % (2 * PLANES) < PLANES
    other = planes + tl.where(is_q, plane + PLANES, plane - PLANES).to(tl.int64) * height * width

    total = tl.zeros((TILE, TILE), tl.float32)
    of_rows = scores_grad + map_start(head_of_batch, True, height, width)
    own_step = tl.where(is_q, pitch_of(height), 1)
    term_step = tl.where(is_q, 1, pitch_of(height))
    for first in range(0, height, TERMS):
        terms = first + tl.arange(0, TERMS)
        left_at = rows[:, None] * own_step + terms[None, :] * term_step
        left = tl.load(of_rows + left_at, (rows < height)[:, None] & (terms < height)[None, :], 0)
        right_at = terms[:, None] * width + columns[None, :]
        right = tl.load(other + right_at, (terms < height)[:, None] & (columns < width)[None, :], 0)
        total = product(left, right.to(tl.float32), total)

    of_columns = scores_grad + map_start(head_of_batch, False, height, width)
    own_step = tl.where(is_q, pitch_of(width), 1)
    term_step = tl.where(is_q, 1, pitch_of(width))
    for first in range(0, width, TERMS):
        terms = first + tl.arange(0, TERMS)
        left_at = rows[:, None] * width + terms[None, :]
        left = tl.load(other + left_at, (rows < height)[:, None] & (terms < width)[None, :], 0)
        right_at = terms[:, None] * term_step + columns[None, :] * own_step
        right = tl.load(of_columns + right_at, (terms < width)[:, None] & (columns < width)[None, :], 0)
        total = product(left.to(tl.float32), right, total)

    start = plane.to(tl.int64) * height * width
    at = rows[:, None] * width + columns[None, :]
    inside = (rows < height)[:, None] & (columns < width)[None, :]
    if gain is not None:
        # The scores are linear in q, so the sum of q times its gradient is the sum of the scores times theirs.
        own = tl.load(planes + start + at, inside & is_q, 0).to(tl.float32)
        tl.store(gain_sums + program, tl.sum(own * total))
        total *= tl.load(gain + head_of_batch % HEADS).to(tl.float32)
    tl.store(planes_grad + start + at, total, inside)
