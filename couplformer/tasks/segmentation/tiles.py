"""Segmenting a picture of any size in bounded memory, by overlapping tiles."""

import itertools
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from couplformer.preprocessing import Picture, Preprocessing, part_of, size_of
from couplformer.tiling import Span, spans

PIECE_LOGITS = 1 << 24


@torch.no_grad()
def pieces(
    model: nn.Module, preprocessing: Preprocessing, framed: Picture, size: tuple[int, int], tile: int
) -> Iterator[tuple[slice, slice, Tensor]]:
    """Yield rows, columns and their (classes, rows, columns) logits, which cover a picture exactly once.

    `framed` is the picture as the model takes it, and `size` is the width and height at which the answer is wanted.
    """
    width, height = size_of(framed)
    device = next(model.parameters(), torch.empty(0)).device
    for down, across in itertools.product(spans(height, tile), spans(width, tile)):
        pixels = preprocessing.normalised(part_of(framed, across.start, down.start, across.stop, down.stop))
        logits = model(torch.from_numpy(pixels).to(device).permute(2, 0, 1)[None]).float()
        if size == (width, height):
            kept = [slice(span.kept_start - span.start, span.kept_stop - span.start) for span in (down, across)]
            rows, columns = (slice(span.kept_start, span.kept_stop) for span in (down, across))
            yield rows, columns, logits[0, :, kept[0], kept[1]]
            continue
        top, ys = _places(down, height, size[1], device)
        left, xs = _places(across, width, size[0], device)
        rows_at_once = max(1, PIECE_LOGITS // max(1, logits.shape[1] * len(xs)))
        for first in range(0, len(ys) if len(xs) else 0, rows_at_once):
            grid = torch.stack(torch.meshgrid(xs, ys[first : first + rows_at_once], indexing="xy"), 2)
            resized = F.grid_sample(logits, grid[None], padding_mode="border", align_corners=False)[0]
            yield slice(top + first, top + first + len(grid)), slice(left, left + len(xs)), resized


def _places(span: Span, length: int, wanted_length: int, device: torch.device) -> tuple[int, Tensor]:
    """Find the first of the answer's pixels that a span keeps, and where each one lies in the tile, from -1 to 1."""
    first, stop = (round(edge * wanted_length / length) for edge in (span.kept_start, span.kept_stop))
    centres = (torch.arange(first, stop, dtype=torch.float64) + 0.5) * length / wanted_length
    return first, (2 * (centres - span.start) / (span.stop - span.start) - 1).float().to(device)
