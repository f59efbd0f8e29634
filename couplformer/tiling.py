"""Cover a picture of any size with overlapping tiles. Segmentation and detection lay them alike."""

import itertools
from typing import NamedTuple

from couplformer.models.backbone import STRIDES

GRID = STRIDES[-1]  # tiles start on the backbone's coarsest grid, so that their cells are those of a single pass
USUAL_MARGIN = 64


class Span(NamedTuple):
    """Along one axis: the pixels that a tile sees, and the middle ones whose answers are kept."""

    start: int
    stop: int
    kept_start: int
    kept_stop: int


def spans(length: int, tile: int, overlap: int | None = None) -> list[Span]:
    """Cover an axis with tiles. Neighbours share at least `overlap` pixels, and each answers for half of those."""
    if overlap is None:
        overlap = 2 * min(max(USUAL_MARGIN, tile // 8), tile // 4)
    step = max(GRID, (tile - overlap) // GRID * GRID)
    last = max(0, -(-(length - tile) // GRID) * GRID)
    starts = [*range(0, last, step), last]
    seams = [0, *((later + earlier + tile) // 2 for earlier, later in itertools.pairwise(starts)), length]
    return [Span(start, min(length, start + tile), *seams[n : n + 2]) for n, start in enumerate(starts)]
