"""Triton kernels for the scores of the `mean` merge, and back.

`means` is (B, H + W, 2, heads, D): q and k of each row's mean, and then of each column's. Scores are as in `maps.py`.
"""

import triton
import triton.language as tl

from couplformer.backends.triton.kernels.maps import map_tile
from couplformer.backends.triton.kernels.mix import pitch_of, product

TERMS = tl.constexpr(16)


@triton.jit
def _first_line(
    head_of_batch: tl.tensor,
    vertical: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    HEADS: tl.constexpr,
    D: tl.constexpr,
) -> tl.tensor:
    """Where this head's q starts for this axis. Its k lies HEADS * D further, and the next line twice that."""
    line = (head_of_batch // HEADS).to(tl.int64) * (height + width) + tl.where(vertical, 0, height)
    return (line * 2 * HEADS + head_of_batch % HEADS) * D


@triton.jit
def _lines(
    lines: tl.tensor, channels: tl.tensor, length: tl.tensor, HEADS: tl.constexpr, D: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    return lines[:, None] * 2 * HEADS * D + channels[None, :], (lines < length)[:, None] & (channels < D)[None, :]


@triton.jit(do_not_specialize=["height", "width"])
def mean_scores(
    means: tl.tensor,
    scores: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """The scores of some queries and all keys of one axis."""
    head_of_batch, vertical, queries, start, at, in_map = map_tile(height, width, QUERIES, KEYS)
    length = tl.where(vertical, height, width)
    means += _first_line(head_of_batch, vertical, height, width, HEADS, D)
    total = tl.zeros((QUERIES, KEYS), tl.float32)
    for first in range(0, D, TERMS):
        channels = first + tl.arange(0, TERMS)
        q_at, is_q = _lines(queries, channels, length, HEADS, D)
        k_at, is_k = _lines(tl.arange(0, KEYS), channels, length, HEADS, D)
        total = product(tl.load(means + q_at, is_q, 0), tl.trans(tl.load(means + HEADS * D + k_at, is_k, 0)), total)
    tl.store(scores + start + at, total, in_map)


@triton.jit(do_not_specialize=["height", "width"])
def mean_scores_backward(
    scores_grad: tl.tensor,
    means: tl.tensor,
    means_grad: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """With G the scores' gradient, q's is G k and k's is G' q. A program writes both for some lines of one axis."""
    head_of_batch, vertical, own, start, _, _ = map_tile(height, width, QUERIES, KEYS)
    length = tl.where(vertical, height, width)
    pitch = pitch_of(length)
    scores_grad += start
    q = _first_line(head_of_batch, vertical, height, width, HEADS, D)
    k = q + HEADS * D
    for first_channel in range(0, D, 2 * TERMS):
        channels = first_channel + tl.arange(0, 2 * TERMS)
        q_total = tl.zeros((QUERIES, 2 * TERMS), tl.float32)
        k_total = tl.zeros((QUERIES, 2 * TERMS), tl.float32)
        for first in range(0, length, TERMS):
            others = first + tl.arange(0, TERMS)
            as_query = tl.load(scores_grad + (own[:, None] * pitch + others[None, :]), (own < pitch)[:, None], 0)
            as_key = tl.load(scores_grad + (own[:, None] + others[None, :] * pitch), (own < pitch)[:, None], 0)
            at, inside = _lines(others, channels, length, HEADS, D)
            q_total = product(as_query, tl.load(means + k + at, inside, 0), q_total)
            k_total = product(as_key, tl.load(means + q + at, inside, 0), k_total)
        own_at, is_own = _lines(own, channels, length, HEADS, D)
        tl.store(means_grad + q + own_at, q_total, is_own)
        tl.store(means_grad + k + own_at, k_total, is_own)
