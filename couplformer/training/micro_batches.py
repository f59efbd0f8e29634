"""Split a batch for gradient accumulation, and find how large its pieces can be."""

import math
from collections.abc import Callable
from typing import Any

from couplformer.hardware import is_out_of_memory

LEAST_GROWTH = 1.25
CLOSE_ENOUGH = 1.05


def split(batch: dict[str, Any], most: int | None) -> list[dict[str, Any]]:
    """Split a batch into as few pieces as `most` allows, of nearly equal size."""
    count = len(batch["images"])
    pieces = -(-count // (most or count))
    bounds = [count * piece // pieces for piece in range(pieces + 1)]
    return [{name: values[a:b] for name, values in batch.items()} for a, b in zip(bounds, bounds[1:], strict=False)]


def largest_fitting(most: int, room: float, bytes_for: Callable[[int], int]) -> int:
    """Find how many images, up to `most`, fit in `room` bytes. `bytes_for` tries a number of them.

    A host that runs out of memory kills the process. So the search climbs from below, in steps that would overshoot
    `room` only a little even if all of the memory grew with the images. If nothing fits, the answer is 1.
    """
    fits = 1
    too_many = most + 1
    size = min(2, most)  # batch norm cannot train on one image
    while size > fits:
        try:
            used: float = max(1, bytes_for(size))
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            used = math.inf
        if used <= room:
            fits = size
            size = min(most, math.ceil(size * max(LEAST_GROWTH, room / used)))
        else:
            too_many = size
        if size >= too_many:
            size = (fits + too_many) // 2
        if size < min(most, CLOSE_ENOUGH * fits):
            break
    return fits
