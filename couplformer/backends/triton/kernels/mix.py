"""Triton kernels that apply a row map or a column map to a grid, on the grid's own (B, H, W, heads * D) layout.

A map acts along one axis, which has `length` places. Everything else of a head (the other axis and the D channels)
is flattened into `terms`, so that applying the map is one (length x length) by (length x terms) product.
`maps.py` describes how the maps are stored.

A grid may be one part of wider cells, as q is of qkv: its cells then lie CELL numbers apart. With `sides`, padded cells
count as zero.
"""

import triton
import triton.language as tl

# The interpreter multiplies the bits of bf16 numbers as if they were integers, so there they are widened first.
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def product(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """total + a @ b on the tensor cores. Float32 takes three TF32 products, which together keep its precision."""
    if a.dtype == tl.float32 or INTERPRETED:
        total = tl.dot(a.to(tl.float32), b.to(tl.float32), total, input_precision="tf32x3")
    else:
        total = tl.dot(a, b, total)
    return total


@triton.jit
def pitch_of(length: tl.tensor) -> tl.tensor:
    return (length + 15) // 16 * 16


@triton.jit
def map_start(head_of_batch: tl.tensor, vertical: tl.tensor, height: tl.tensor, width: tl.tensor) -> tl.tensor:
    row_map = pitch_of(height) * pitch_of(height)
    column_map = pitch_of(width) * pitch_of(width)
    return head_of_batch.to(tl.int64) * (row_map + column_map) + tl.where(vertical, 0, row_map)


@triton.jit
def own_sides(sides: tl.tensor, image: tl.tensor, height: tl.tensor, width: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """An image's height and width without padding. `sides` is (B, 2), or None for a batch that has no padding."""
    if sides is not None:
        height = tl.load(sides + 2 * image).to(tl.int32)
        width = tl.load(sides + 2 * image + 1).to(tl.int32)
    return height, width


@triton.jit
def _term_count(height: tl.tensor, width: tl.tensor, D: tl.constexpr, VERTICAL: tl.constexpr) -> tl.tensor:
    return (width if VERTICAL else height) * D


@triton.jit
def _is_inside(
    places: tl.tensor,
    terms: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    D: tl.constexpr,
    VERTICAL: tl.constexpr,
) -> tl.tensor:
    is_term = terms < _term_count(height, width, D, VERTICAL)
    return (places < (height if VERTICAL else width))[:, None] & is_term[None, :]


@triton.jit
def _cells(
    grid: tl.tensor,
    head_of_batch: tl.tensor,
    places: tl.tensor,
    terms: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    CELL: tl.constexpr,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    VERTICAL: tl.constexpr,
) -> tl.tensor:
    """The addresses of a head's (places, terms) tile."""
    start = (head_of_batch // HEADS).to(tl.int64) * height * width * CELL + head_of_batch % HEADS * D
    if VERTICAL:
        at = places[:, None] * width * CELL + (terms // D * CELL + terms % D)[None, :]
    else:
        at = places[:, None] * CELL + (terms // D * width * CELL + terms % D)[None, :]
    return grid + start + at


@triton.jit(do_not_specialize=["height", "width"])
def mix(
    maps: tl.tensor,
    source: tl.tensor,
    addend: tl.tensor,
    sides: tl.tensor,
    target: tl.tensor,
    source_copy: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    SOURCE_CELL: tl.constexpr,
    TARGET_CELL: tl.constexpr,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    VERTICAL: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    PLACES: tl.constexpr,
    TERMS: tl.constexpr,
    ONE_TILE: tl.constexpr,
) -> None:
    """target[i] = addend[i] + the sum over m of map[i, m] * source[m]. A program writes one (PLACES, TERMS) tile.

    `addend` and `source_copy` are contiguous, or None. Made here, the copy finds the source in the cache.
    """
    length = height if VERTICAL else width
    pitch = pitch_of(length)
    # Programs that run together share an image, so that what one of them reads is in the cache for the next.
    place_tiles = tl.cdiv(length, PLACES)
    term_tiles = tl.cdiv(_term_count(height, width, D, VERTICAL), TERMS)
    program = tl.program_id(0)
    queries = program % place_tiles * PLACES + tl.arange(0, PLACES)
    terms = program // place_tiles % term_tiles * TERMS + tl.arange(0, TERMS)
    head = program // (place_tiles * term_tiles)  # counted over the batch
    own_height, own_width = own_sides(sides, head // HEADS, height, width)

    maps += map_start(head, VERTICAL, height, width)
    total = tl.zeros((PLACES, TERMS), tl.float32)
    for tile in range(1 if ONE_TILE else place_tiles):
        keys = tile * PLACES + tl.arange(0, PLACES)
        entries = queries[:, None] + keys[None, :] * pitch if TRANSPOSED else queries[:, None] * pitch + keys[None, :]
        weights = tl.load(maps + entries, (queries < pitch)[:, None] & (keys < pitch)[None, :], 0)
        at = _cells(source, head, keys, terms, height, width, SOURCE_CELL, HEADS, D, VERTICAL)
        values = tl.load(at, _is_inside(keys, terms, own_height, own_width, D, VERTICAL), 0)
        total = product(weights, values, total)

    inside = _is_inside(queries, terms, height, width, D, VERTICAL)
    if sides is not None:
        total = tl.where(_is_inside(queries, terms, own_height, own_width, D, VERTICAL), total, 0.0)
    if addend is not None:
        at = _cells(addend, head, queries, terms, height, width, HEADS * D, HEADS, D, VERTICAL)
        total += tl.load(at, inside, 0).to(tl.float32)
    tl.store(_cells(target, head, queries, terms, height, width, TARGET_CELL, HEADS, D, VERTICAL), total, inside)
    if source_copy is not None:
        at = _cells(source, head, queries, terms, height, width, SOURCE_CELL, HEADS, D, VERTICAL)
        copy_at = _cells(source_copy, head, queries, terms, height, width, HEADS * D, HEADS, D, VERTICAL)
        tl.store(copy_at, tl.load(at, inside), inside)


@triton.jit(do_not_specialize=["height", "width"])
def correlate(
    left: tl.tensor,
    right: tl.tensor,
    sides: tl.tensor,
    products: tl.tensor,
    maps: tl.tensor,
    addend: tl.tensor,
    target: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    LEFT_CELL: tl.constexpr,
    RIGHT_CELL: tl.constexpr,
    TARGET_CELL: tl.constexpr,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    VERTICAL: tl.constexpr,
    PLACES: tl.constexpr,
    TERMS: tl.constexpr,
) -> None:
    """products[i, m] = the sum of left[i] * right[m] over all terms. A program sums a whole tile, so needs no atomics.

    Of q and k, these are the scores. Of a mix's gradient and its source, they are the gradient of its map. If one tile
    holds the whole map, the same pass can also do the transposed `mix` of `left`, for the gradient of the source.
    `maps`, `addend` and `target` are for that, or None.
    """
    length = height if VERTICAL else width
    pitch = pitch_of(length)
    tiles = tl.cdiv(length, PLACES)
    program = tl.program_id(0)
    keys = program % tiles * PLACES + tl.arange(0, PLACES)
    queries = program // tiles % tiles * PLACES + tl.arange(0, PLACES)
    head = program // (tiles * tiles)  # counted over the batch
    own_height, own_width = own_sides(sides, head // HEADS, height, width)
    start = map_start(head, VERTICAL, height, width)
    in_map = (queries < pitch)[:, None] & (keys < pitch)[None, :]
    if target is not None:
        transposed = tl.load(maps + start + (queries[:, None] + keys[None, :] * pitch), in_map, 0)

    total = tl.zeros((PLACES, PLACES), tl.float32)
    for first in range(0, _term_count(own_height, own_width, D, VERTICAL), TERMS):
        terms = first + tl.arange(0, TERMS)
        inside = _is_inside(queries, terms, own_height, own_width, D, VERTICAL)
        lefts = tl.load(_cells(left, head, queries, terms, height, width, LEFT_CELL, HEADS, D, VERTICAL), inside, 0)
        at = _cells(right, head, keys, terms, height, width, RIGHT_CELL, HEADS, D, VERTICAL)
        rights = tl.load(at, _is_inside(keys, terms, own_height, own_width, D, VERTICAL), 0)
        total = product(lefts, tl.trans(rights), total)
        if target is not None:
            mixed = product(transposed, lefts, tl.zeros((PLACES, TERMS), tl.float32))
            if addend is not None:
                at = _cells(addend, head, queries, terms, height, width, HEADS * D, HEADS, D, VERTICAL)
                mixed += tl.load(at, inside, 0).to(tl.float32)
            at = _cells(target, head, queries, terms, height, width, TARGET_CELL, HEADS, D, VERTICAL)
            tl.store(at, mixed, inside)
    tl.store(products + start + (queries[:, None] * pitch + keys[None, :]), total, in_map)
