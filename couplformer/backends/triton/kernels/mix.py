"""Triton kernels that apply a row map or a column map to a grid, on the grid's own (B, H, W, heads * D) layout.

A map acts along one axis, which has `length` places. Everything else of a head (the other axis and the D channels)
is flattened into `terms`, so that applying the map is one (length x length) by (length x terms) product.
`maps.py` describes how the maps are stored.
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
def _cells(
    head_of_batch: tl.tensor,
    places: tl.tensor,
    terms: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    CELL: tl.constexpr,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    VERTICAL: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Where a head starts, and its (places, terms) tile from there, in a grid whose cells lie CELL numbers apart."""
    start = (head_of_batch // HEADS).to(tl.int64) * height * width * CELL + head_of_batch % HEADS * D
    if VERTICAL:
        at = places[:, None] * width * CELL + (terms // D * CELL + terms % D)[None, :]
        inside = (places < height)[:, None] & (terms < width * D)[None, :]
    else:
        at = places[:, None] * CELL + (terms // D * width * CELL + terms % D)[None, :]
        inside = (places < width)[:, None] & (terms < height * D)[None, :]
    return start, at, inside


@triton.jit(do_not_specialize=["height", "width"])
def mix(
    maps: tl.tensor,
    source: tl.tensor,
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
    """target[i] = the sum over m of map[i, m] * source[m]. A program writes one (PLACES, TERMS) tile.

    `source_copy`, if not None, is laid out as the target. Made here, the copy finds the source in the cache.
    """
    length = height if VERTICAL else width
    pitch = pitch_of(length)
    # Programs that run together share an image, so that what one of them reads is in the cache for the next.
    place_tiles = tl.cdiv(length, PLACES)
    term_tiles = tl.cdiv((width if VERTICAL else height) * D, TERMS)
    program = tl.program_id(0)
    queries = program % place_tiles * PLACES + tl.arange(0, PLACES)
    terms = program // place_tiles % term_tiles * TERMS + tl.arange(0, TERMS)
    head_of_batch = program // (place_tiles * term_tiles)

    maps += map_start(head_of_batch, VERTICAL, height, width)
    total = tl.zeros((PLACES, TERMS), tl.float32)
    for tile in range(1 if ONE_TILE else place_tiles):
        keys = tile * PLACES + tl.arange(0, PLACES)
        entries = queries[:, None] + keys[None, :] * pitch if TRANSPOSED else queries[:, None] * pitch + keys[None, :]
        weights = tl.load(maps + entries, (queries < pitch)[:, None] & (keys < pitch)[None, :], 0)
        start, at, inside = _cells(head_of_batch, keys, terms, height, width, SOURCE_CELL, HEADS, D, VERTICAL)
        total = product(weights, tl.load(source + start + at, inside, 0), total)

    start, at, inside = _cells(head_of_batch, queries, terms, height, width, TARGET_CELL, HEADS, D, VERTICAL)
    tl.store(target + start + at, total, inside)
    if source_copy is not None:
        old_start, old_at, _ = _cells(head_of_batch, queries, terms, height, width, SOURCE_CELL, HEADS, D, VERTICAL)
        tl.store(source_copy + start + at, tl.load(source + old_start + old_at, inside), inside)


@triton.jit
def _correlate_tile(
    program: tl.tensor,
    target_grad: tl.tensor,
    source: tl.tensor,
    maps_grad: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    VERTICAL: tl.constexpr,
    PLACES: tl.constexpr,
    TERMS: tl.constexpr,
) -> None:
    length = height if VERTICAL else width
    pitch = pitch_of(length)
    tiles = tl.cdiv(length, PLACES)
    keys = program % tiles * PLACES + tl.arange(0, PLACES)
    queries = program // tiles % tiles * PLACES + tl.arange(0, PLACES)
    head_of_batch = program // (tiles * tiles)

    total = tl.zeros((PLACES, PLACES), tl.float32)
    for first in range(0, (width if VERTICAL else height) * D, TERMS):
        terms = first + tl.arange(0, TERMS)
        start, at, inside = _cells(head_of_batch, queries, terms, height, width, HEADS * D, HEADS, D, VERTICAL)
        grads = tl.load(target_grad + start + at, inside, 0)
        start, at, inside = _cells(head_of_batch, keys, terms, height, width, HEADS * D, HEADS, D, VERTICAL)
        total = product(grads, tl.trans(tl.load(source + start + at, inside, 0)), total)

    maps_grad += map_start(head_of_batch, VERTICAL, height, width)
    in_map = (queries < pitch)[:, None] & (keys < pitch)[None, :]
    tl.store(maps_grad + queries[:, None] * pitch + keys[None, :], total, in_map)


@triton.jit(do_not_specialize=["height", "width", "row_programs"])
def correlate(
    by_rows_grad: tl.tensor,
    v: tl.tensor,
    mixed_grad: tl.tensor,
    by_rows: tl.tensor,
    maps_grad: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    row_programs: tl.tensor,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    PLACES: tl.constexpr,
    TERMS: tl.constexpr,
) -> None:
    """The gradients of both mixes with respect to their maps. The first `row_programs` programs take the row maps.

    A program sums all terms of one tile, so it needs no atomics.
    """
    program = tl.program_id(0)
    if program < row_programs:
        _correlate_tile(program, by_rows_grad, v, maps_grad, height, width, HEADS, D, True, PLACES, TERMS)
    else:
        program -= row_programs
        _correlate_tile(program, mixed_grad, by_rows, maps_grad, height, width, HEADS, D, False, PLACES, TERMS)
