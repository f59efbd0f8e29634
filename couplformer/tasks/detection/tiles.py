"""Finding the objects in a picture of any size, at the scale of training."""

import functools
import itertools
import logging
import math
from collections.abc import Callable

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from couplformer.errors import TooLargeError
from couplformer.preprocessing import Preprocessing
from couplformer.tasks.detection.centres import Objects, chosen, without_repeats
from couplformer.tiling import spans

log = logging.getLogger(__name__)

# Two tiles may disagree on which side of their seam a centre lies, so each looks this share of the overlap beyond it.
SEAM_SLACK = 1 / 8
MUCH_SHRINKING = 6
MOST_PIXELS = 1_000_000_000  # after resizing; so many take hours


def find(
    detect: Callable[[Tensor], Objects], preprocessing: Preprocessing, picture: Image.Image, size: tuple[int, int]
) -> Objects:
    """Resize a picture to a width and height, and return its objects in those pixels, the surest first.

    `detect` takes one tile's (H, W, 3) pixels. The tiles overlap by more than an object is long. So the tile that
    answers for an object's centre sees all of it, and the piece that another tile sees has its centre elsewhere.
    """
    if math.prod(size) > MOST_PIXELS:
        raise TooLargeError(
            f"resized, the image would have {size[0]:,} x {size[1]:,} pixels, past the limit of {MOST_PIXELS:,}"
        )
    overlap = preprocessing.overlap or 0
    columns, rows = (spans(length, preprocessing.tile or length, overlap) for length in size)
    steps = np.divide(picture.size, size).tolist() * 2
    parts = []
    for down, across in itertools.product(rows, columns):
        edges = np.multiply([across.start, down.start, across.stop, down.stop], steps)
        box = tuple(np.minimum(edges, picture.size * 2).tolist())
        tile = picture.resize((across.stop - across.start, down.stop - down.start), preprocessing.resampling, box)
        objects = detect(torch.from_numpy(np.array(tile)))
        boxes = objects["boxes"].float()
        boxes = boxes + boxes.new_tensor([across.start, down.start] * 2)
        centres = (boxes[:, :2] + boxes[:, 2:]) / 2
        first = boxes.new_tensor([across.kept_start, down.kept_start]) - SEAM_SLACK * overlap
        last = boxes.new_tensor([across.kept_stop, down.kept_stop]) + SEAM_SLACK * overlap
        parts.append(chosen(objects | {"boxes": boxes}, ((centres >= first) & (centres <= last)).all(1)))
    if len(parts) == 1:
        return parts[0]
    return without_repeats({kind: torch.cat([part[kind] for part in parts]) for kind in parts[0]})


def warn_of_shrinking(preprocessing: Preprocessing, size: tuple[int, int]) -> None:
    if preprocessing.scale is None and max(size) > MUCH_SHRINKING * max(preprocessing.size_within(*size)):
        _warn_once(preprocessing.size)


@functools.cache
def _warn_once(size: tuple[int, int]) -> None:
    log.warning(
        "This detector shrinks each image to fit %d x %d pixels, here more than %d times, which loses small objects. "
        "One that is trained with a detection.scale searches large images tile by tile.",
        *size,
        MUCH_SHRINKING,
    )
