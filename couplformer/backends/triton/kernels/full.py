"""Triton kernels for full attention with an offset bias. Neither the scores nor the bias are ever written.

The softmax is built up over tiles of keys, as in FlashAttention (Dao and others, 2022). A tile is a square of 8 x 8
cells, so that the table's gradient can be summed by row offset and by column offset with two small products.
qkv is (B, H, W, 3, heads, D). `log_sums` and `drifts` have one float32 for each head and cell.
"""

import triton
import triton.language as tl

from couplformer.backends.triton.kernels.maps import table_entries
from couplformer.backends.triton.kernels.mix import own_sides, product

SIDE = tl.constexpr(8)
CELLS = tl.constexpr(64)


@triton.jit
def _tile_count(height: tl.tensor, width: tl.tensor) -> tl.tensor:
    return tl.cdiv(height, SIDE) * tl.cdiv(width, SIDE)


@triton.jit
def _tile(tile: tl.tensor, width: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The row and the column of each of a tile's cells."""
    cells = tl.arange(0, CELLS)
    across = tl.cdiv(width, SIDE)
    return tile // across * SIDE + cells // SIDE, tile % across * SIDE + cells % SIDE


@triton.jit
def _channels(
    cells: tl.tensor, is_cell: tl.tensor, CELL: tl.constexpr, D: tl.constexpr, PADDED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    channels = tl.arange(0, PADDED)[None, :]
    return cells[:, None] * CELL + channels, is_cell[:, None] & (channels < D)


@triton.jit
def _bias(table: tl.tensor, row_offsets: tl.tensor, column_offsets: tl.tensor, RADIUS: tl.constexpr) -> tl.tensor:
    at = table_entries(row_offsets, RADIUS) * (2 * RADIUS + 1) + table_entries(column_offsets, RADIUS)
    return tl.load(table + at).to(tl.float32)


@triton.jit
def _tile_bias(
    table: tl.tensor, query_tile: tl.tensor, key_tile: tl.tensor, width: tl.tensor, RADIUS: tl.constexpr
) -> tl.tensor:
    query_rows, query_columns = _tile(query_tile, width)
    key_rows, key_columns = _tile(key_tile, width)
    return _bias(table, key_rows[None, :] - query_rows[:, None], key_columns[None, :] - query_columns[:, None], RADIUS)


@triton.jit
def _cells(
    tile: tl.tensor, width: tl.tensor, rows_end: tl.tensor, columns_end: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """A tile's cells, numbered within the image, and which of them lie before both ends."""
    rows, columns = _tile(tile, width)
    return rows * width + columns, (rows < rows_end) & (columns < columns_end)


@triton.jit
def _dots(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return product(a, tl.trans(b), tl.zeros((CELLS, CELLS), tl.float32))


@triton.jit
def _logits(a: tl.tensor, b: tl.tensor, bias: tl.tensor, is_key: tl.tensor) -> tl.tensor:
    """The products start from the bias. Added afterwards, it would cost the softmax its place in the registers."""
    return product(a, tl.trans(b), tl.where(is_key, bias, float("-inf")))


@triton.jit
def _scaled(q: tl.tensor, factor: tl.tensor) -> tl.tensor:
    return (q.to(tl.float32) * factor).to(q.dtype)


@triton.jit(do_not_specialize=["height", "width"])
def attend(
    qkv: tl.tensor,
    sides: tl.tensor,
    gain: tl.tensor,
    table: tl.tensor,
    mixed: tl.tensor,
    log_sums: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    PADDED: tl.constexpr,
    RADIUS: tl.constexpr,
) -> None:
    """A program takes one tile of queries of one head. `log_sums` gets the logarithm of each softmax's divisor."""
    tiles = _tile_count(height, width)
    head_of_batch, query_tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    image, head = head_of_batch // HEADS, head_of_batch % HEADS
    own_height, own_width = own_sides(sides, image, height, width)
    first_cell = image.to(tl.int64) * height * width
    qkv += (first_cell * 3 * HEADS + head) * D
    table += head * (2 * RADIUS + 1) * (2 * RADIUS + 1)
    factor = scale * tl.load(gain + head).to(tl.float32)

    queries, is_query = _cells(query_tile, width, height, width)
    at, inside = _channels(queries, is_query, 3 * HEADS * D, D, PADDED)
    q = _scaled(tl.load(qkv + at, inside, 0), factor)
    top = tl.full((CELLS,), float("-inf"), tl.float32)  # finite after the first tile, which has the image's first cell
    divisor = tl.zeros((CELLS,), tl.float32)
    total = tl.zeros((CELLS, PADDED), tl.float32)
    for key_tile in range(tiles):
        keys, is_key = _cells(key_tile, width, own_height, own_width)
        key_at, key_inside = _channels(keys, is_key, 3 * HEADS * D, D, PADDED)
        k = tl.load(qkv + HEADS * D + key_at, key_inside, 0)
        v = tl.load(qkv + 2 * HEADS * D + key_at, key_inside, 0)
        logits = _logits(q, k, _tile_bias(table, query_tile, key_tile, width, RADIUS), is_key[None, :])
        new_top = tl.maximum(top, tl.max(logits, 1))
        weights = tl.exp(logits - new_top[:, None])
        shrink = tl.exp(top - new_top)
        divisor = divisor * shrink + tl.sum(weights, 1)
        total = product(weights.to(v.dtype), v, total * shrink[:, None])
        top = new_top

    at, inside = _channels(queries, is_query, HEADS * D, D, PADDED)
    tl.store(mixed + (first_cell * HEADS + head) * D + at, total * (1.0 / divisor)[:, None], inside)
    tl.store(log_sums + head_of_batch.to(tl.int64) * height * width + queries, top + tl.log(divisor), is_query)


@triton.jit
def _add_by_offset(
    sums: tl.tensor,
    logits_grad: tl.tensor,
    query_tile: tl.tensor,
    key_tile: tl.tensor,
    width: tl.tensor,
    RADIUS: tl.constexpr,
    ENTRIES: tl.constexpr,
) -> tl.tensor:
    """Add each gradient of a tile's logits to its entry of the (ENTRIES, ENTRIES) `sums`."""
    # From (query, key) to (pair of rows, pair of columns). Each pair has one offset, so a product can pick it.
    by_pairs = tl.reshape(tl.permute(tl.reshape(logits_grad, (SIDE, SIDE, SIDE, SIDE)), (0, 2, 1, 3)), (CELLS, CELLS))
    pairs = tl.arange(0, CELLS)
    within = pairs % SIDE - pairs // SIDE
    across = tl.cdiv(width, SIDE)
    row_entries = table_entries((key_tile // across - query_tile // across) * SIDE + within, RADIUS)
    column_entries = table_entries((key_tile % across - query_tile % across) * SIDE + within, RADIUS)
    entries = tl.arange(0, ENTRIES)
    column_picks = tl.where(column_entries[:, None] == entries[None, :], 1.0, 0.0).to(by_pairs.dtype)
    row_picks = tl.where(entries[:, None] == row_entries[None, :], 1.0, 0.0).to(by_pairs.dtype)
    by_columns = product(by_pairs, column_picks, tl.zeros((CELLS, ENTRIES), tl.float32))
    return product(row_picks, by_columns.to(by_pairs.dtype), sums)


@triton.jit(do_not_specialize=["height", "width"])
def queries_backward(
    qkv: tl.tensor,
    sides: tl.tensor,
    gain: tl.tensor,
    table: tl.tensor,
    mixed: tl.tensor,
    mixed_grad: tl.tensor,
    log_sums: tl.tensor,
    q_grad: tl.tensor,
    drifts: tl.tensor,
    bias_sums: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    PADDED: tl.constexpr,
    RADIUS: tl.constexpr,
    ENTRIES: tl.constexpr,
) -> None:
    """The gradient of a tile of q. `drifts` gets what the softmax's backward pass subtracts in each query's row.

    `bias_sums` is (programs, the table's size + 1): this program's part of the table's gradient, then of the gain's.
    """
    tiles = _tile_count(height, width)
    head_of_batch, query_tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    image, head = head_of_batch // HEADS, head_of_batch % HEADS
    own_height, own_width = own_sides(sides, image, height, width)
    first_cell = image.to(tl.int64) * height * width
    qkv += (first_cell * 3 * HEADS + head) * D
    table += head * (2 * RADIUS + 1) * (2 * RADIUS + 1)
    factor = scale * tl.load(gain + head).to(tl.float32)

    queries, is_query = _cells(query_tile, width, height, width)
    at, inside = _channels(queries, is_query, HEADS * D, D, PADDED)
    grad = tl.load(mixed_grad + (first_cell * HEADS + head) * D + at, inside, 0)
    result = tl.load(mixed + (first_cell * HEADS + head) * D + at, inside, 0)
    drift = tl.sum(grad.to(tl.float32) * result.to(tl.float32), 1)
    per_query = head_of_batch.to(tl.int64) * height * width + queries
    tl.store(drifts + per_query, drift, is_query)
    log_sum = tl.load(log_sums + per_query, is_query, float("inf"))
    at, inside = _channels(queries, is_query, 3 * HEADS * D, D, PADDED)
    q = tl.load(qkv + at, inside, 0)
    scaled_q = _scaled(q, factor)

    total = tl.zeros((CELLS, PADDED), tl.float32)
    sums = tl.zeros((ENTRIES, ENTRIES), tl.float32)
    for key_tile in range(tiles):
        keys, is_key = _cells(key_tile, width, own_height, own_width)
        key_at, key_inside = _channels(keys, is_key, 3 * HEADS * D, D, PADDED)
        k = tl.load(qkv + HEADS * D + key_at, key_inside, 0)
        v = tl.load(qkv + 2 * HEADS * D + key_at, key_inside, 0)
        logits = _logits(scaled_q, k, _tile_bias(table, query_tile, key_tile, width, RADIUS), is_key[None, :])
        weights = tl.exp(logits - log_sum[:, None])
        logits_grad = (weights * (_dots(grad, v) - drift[:, None])).to(k.dtype)
        total = product(logits_grad, k, total)
        sums = _add_by_offset(sums, logits_grad, query_tile, key_tile, width, RADIUS, ENTRIES)

    tl.store(q_grad + (first_cell * 3 * HEADS + head) * D + at, total * factor, inside)
    side: tl.constexpr = 2 * RADIUS + 1
    bias_sums += tl.program_id(0).to(tl.int64) * (side * side + 1)
    entries = tl.arange(0, ENTRIES)
    is_entry = (entries < side)[:, None] & (entries < side)[None, :]
    tl.store(bias_sums + entries[:, None] * side + entries[None, :], sums, is_entry)
    # The scores are linear in q, so the sum of q times its gradient is the sum of the scores times theirs.
    tl.store(bias_sums + side * side, tl.sum(total * q.to(tl.float32)) * scale)


@triton.jit(do_not_specialize=["height", "width"])
def keys_backward(
    qkv: tl.tensor,
    sides: tl.tensor,
    gain: tl.tensor,
    table: tl.tensor,
    mixed_grad: tl.tensor,
    log_sums: tl.tensor,
    drifts: tl.tensor,
    kv_grad: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    PADDED: tl.constexpr,
    RADIUS: tl.constexpr,
) -> None:
    """The gradients of a tile of k and of v. Here a tile's logits are transposed, with a row for each key."""
    tiles = _tile_count(height, width)
    head_of_batch, key_tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    image, head = head_of_batch // HEADS, head_of_batch % HEADS
    own_height, own_width = own_sides(sides, image, height, width)
    first_cell = image.to(tl.int64) * height * width
    qkv += (first_cell * 3 * HEADS + head) * D
    mixed_grad += (first_cell * HEADS + head) * D
    table += head * (2 * RADIUS + 1) * (2 * RADIUS + 1)
    factor = scale * tl.load(gain + head).to(tl.float32)

    key_rows, key_columns = _tile(key_tile, width)
    keys, is_key = _cells(key_tile, width, own_height, own_width)
    key_at, key_inside = _channels(keys, is_key, 3 * HEADS * D, D, PADDED)
    k = tl.load(qkv + HEADS * D + key_at, key_inside, 0)
    v = tl.load(qkv + 2 * HEADS * D + key_at, key_inside, 0)
    k_total = tl.zeros((CELLS, PADDED), tl.float32)
    v_total = tl.zeros((CELLS, PADDED), tl.float32)
    for query_tile in range(tiles):
        queries, is_query = _cells(query_tile, width, height, width)
        at, inside = _channels(queries, is_query, 3 * HEADS * D, D, PADDED)
        q = _scaled(tl.load(qkv + at, inside, 0), factor)
        at, inside = _channels(queries, is_query, HEADS * D, D, PADDED)
        grad = tl.load(mixed_grad + at, inside, 0)
        per_query = head_of_batch.to(tl.int64) * height * width + queries
        log_sum = tl.load(log_sums + per_query, is_query, float("inf"))
        drift = tl.load(drifts + per_query, is_query, 0)

        rows, columns = _tile(query_tile, width)
        bias = _bias(table, key_rows[:, None] - rows[None, :], key_columns[:, None] - columns[None, :], RADIUS)
        weights = tl.exp(_logits(k, q, bias, is_key[:, None]) - log_sum[None, :])
        v_total = product(weights.to(grad.dtype), grad, v_total)
        k_total = product((weights * (_dots(v, grad) - drift[None, :])).to(q.dtype), q, k_total)

    keys, is_cell = _cells(key_tile, width, height, width)
    key_at, key_inside = _channels(keys, is_cell, 3 * HEADS * D, D, PADDED)
    kv_grad += (first_cell * 3 * HEADS + head) * D
    tl.store(kv_grad + key_at, k_total, key_inside)
    tl.store(kv_grad + HEADS * D + key_at, v_total, key_inside)
