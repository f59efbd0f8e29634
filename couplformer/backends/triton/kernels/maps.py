"""Triton kernels from the scores to the row and column maps, and back.

A head's two maps lie one after the other, the row map first. Each is a square whose side, the `pitch`, is the axis's
length rounded up to 16, and is zero beyond that length. This lets `mix` read it in whole vectors. The scores, which are
float32 and not yet scaled, and all gradients of maps are laid out in the same way.

`sides`, for a padded batch, is (B, 2): each image's own height and width. With BY_LENGTH the scale follows them.
The offset bias is `gain`, `row_bias` and `column_bias`, which are all None in a model that has none.
"""

import triton
import triton.language as tl

from couplformer.backends.triton.kernels.mix import map_start, own_sides, pitch_of


@triton.jit
def map_tile(
    height: tl.tensor, width: tl.tensor, QUERIES: tl.constexpr, KEYS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This program's head and axis, its queries, and where their rows of the map start, lie and end.

    A head has the row map's tiles first.
    """
    row_tiles = tl.cdiv(pitch_of(height), QUERIES)
    tiles = row_tiles + tl.cdiv(pitch_of(width), QUERIES)
    head_of_batch = tl.program_id(0) // tiles
    tile = tl.program_id(0) % tiles
    vertical = tile < row_tiles
    queries = tl.where(vertical, tile, tile - row_tiles) * QUERIES + tl.arange(0, QUERIES)
    keys = tl.arange(0, KEYS)
    pitch = pitch_of(tl.where(vertical, height, width))
    at = queries[:, None] * pitch + keys[None, :]
    in_map = (queries < pitch)[:, None] & (keys < pitch)[None, :]
    return head_of_batch, vertical, queries, map_start(head_of_batch, vertical, height, width), at, in_map


@triton.jit
def table_entries(offsets: tl.tensor, RADIUS: tl.constexpr) -> tl.tensor:
    return tl.minimum(tl.maximum(offsets, -RADIUS), RADIUS) + RADIUS


@triton.jit
def _softmax(
    scores: tl.tensor,
    sides: tl.tensor,
    gain: tl.tensor,
    row_bias: tl.tensor,
    column_bias: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    row_scale: tl.tensor,
    column_scale: tl.tensor,
    HEADS: tl.constexpr,
    RADIUS: tl.constexpr,
    BY_LENGTH: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's rows of the map before dropout, their scaled scores, and the scale."""
    head_of_batch, vertical, queries, start, at, in_map = map_tile(height, width, QUERIES, KEYS)
    keys = tl.arange(0, KEYS)[None, :]
    own_height, own_width = own_sides(sides, head_of_batch // HEADS, height, width)
    scale = tl.where(vertical, row_scale, column_scale)
    if BY_LENGTH and sides is not None:
        scale *= tl.sqrt(tl.where(vertical, width / own_width, height / own_height))
    scaled = tl.load(scores + start + at, in_map, 0) * scale

    logits = scaled
    if gain is not None:
        head = head_of_batch % HEADS
        table = row_bias
        if not vertical:
            table = column_bias
        bias = tl.load(table + head * (2 * RADIUS + 1) + table_entries(keys - queries[:, None], RADIUS))
        logits = tl.load(gain + head).to(tl.float32) * scaled + bias.to(tl.float32)
    logits = tl.where(keys < tl.where(vertical, own_height, own_width), logits, float("-inf"))
    weights = tl.exp(logits - tl.max(logits, 1)[:, None])
    is_query = queries[:, None] < tl.where(vertical, height, width)
    return tl.where(is_query, weights * (1.0 / tl.sum(weights, 1))[:, None], 0.0), scaled, scale


@triton.jit(do_not_specialize=["height", "width"])
def make_maps(
    scores: tl.tensor,
    sides: tl.tensor,
    gain: tl.tensor,
    row_bias: tl.tensor,
    column_bias: tl.tensor,
    dropout_factors: tl.tensor,
    maps: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    row_scale: tl.tensor,
    column_scale: tl.tensor,
    HEADS: tl.constexpr,
    RADIUS: tl.constexpr,
    BY_LENGTH: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """The softmax for some queries and all keys of one axis. `dropout_factors` is (B, heads, H * H + W * W) or None."""
    head_of_batch, vertical, queries, start, at, in_map = map_tile(height, width, QUERIES, KEYS)
    weights, _, _ = _softmax(
        scores, sides, gain, row_bias, column_bias, height, width, row_scale, column_scale,
        HEADS, RADIUS, BY_LENGTH, QUERIES, KEYS,
    )  # fmt: skip
    if dropout_factors is not None:
        keys = tl.arange(0, KEYS)
        length = tl.where(vertical, height, width)
        dropout_factors += head_of_batch.to(tl.int64) * (height * height + width * width)
        dropout_factors += tl.where(vertical, 0, height * height)
        is_pair = (queries < length)[:, None] & (keys < length)[None, :]
        weights *= tl.load(dropout_factors + (queries[:, None] * length + keys[None, :]), is_pair, 0)
    tl.store(maps + start + at, weights, in_map)


@triton.jit(do_not_specialize=["height", "width"])
def maps_backward(
    scores: tl.tensor,
    sides: tl.tensor,
    gain: tl.tensor,
    row_bias: tl.tensor,
    column_bias: tl.tensor,
    maps_grad: tl.tensor,
    dropped_maps: tl.tensor,
    scores_grad: tl.tensor,
    bias_sums: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    row_scale: tl.tensor,
    column_scale: tl.tensor,
    kept_scale: tl.tensor,
    HEADS: tl.constexpr,
    RADIUS: tl.constexpr,
    BY_LENGTH: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """The gradient of the scores. With dropout, `dropped_maps` is the maps, whose zeros show what was dropped.

    With an offset bias, `bias_sums` is (programs, 2 * RADIUS + 2). It gets this program's part of its table's gradient,
    and then of the gain's.
    """
    head_of_batch, _, queries, start, at, in_map = map_tile(height, width, QUERIES, KEYS)
    weights, scaled, scale = _softmax(
        scores, sides, gain, row_bias, column_bias, height, width, row_scale, column_scale,
        HEADS, RADIUS, BY_LENGTH, QUERIES, KEYS,
    )  # fmt: skip
    grad = tl.load(maps_grad + start + at, in_map, 0)
    if dropped_maps is not None:
        grad = tl.where(tl.load(dropped_maps + start + at, in_map, 0).to(tl.float32) == 0, 0.0, grad * kept_scale)
    grad = weights * (grad - tl.sum(weights * grad, 1)[:, None])

    if gain is not None:
        scale *= tl.load(gain + head_of_batch % HEADS).to(tl.float32)
        bias_sums += tl.program_id(0).to(tl.int64) * (2 * RADIUS + 2)
        tl.store(bias_sums + 2 * RADIUS + 1, tl.sum(grad * scaled))
        entries = table_entries(tl.arange(0, KEYS)[None, :] - queries[:, None], RADIUS)
        for entry in range(2 * RADIUS + 1):
            tl.store(bias_sums + entry, tl.sum(tl.where(entries == entry, grad, 0.0)))
    tl.store(scores_grad + start + at, grad * scale, in_map)
