"""Telling a mask from a photograph by its pixels."""

import os
from pathlib import Path

import numpy as np
from PIL import Image

from data_prep.images import UnreadableImageError, is_deep, open_image
from data_prep.mask_files import is_lossy

MOST_LEVELS = 64  # a grey photograph has more
EXTREME = 16  # the levels this near to black or white
LEAST_EXTREME_IN_A_MASK = 0.85  # of the pixels, where its edges are soft
MOST_EXTREME_IN_A_PHOTOGRAPH = 0.7


def like_a_mask(path: str) -> bool:
    """Tell whether an image has few values, or is black and white but for its edges."""
    opened = _open(path)
    return opened is not None and _is_a_mask(*opened)


def belong(mask: str, image: str) -> bool:
    """Tell whether a file that looks like a mask is that of its namesake, and not a drawing in a class of its own."""
    first, second = _open(mask), _open(image)
    if first is None or second is None or sorted(first[0].size) != sorted(second[0].size):
        return False
    if os.path.dirname(mask) == os.path.dirname(image):
        return not _is_a_mask(*second)
    return not _is_a_mask(*second) and _extreme_share(second[0]) < MOST_EXTREME_IN_A_PHOTOGRAPH


def _open(path: str) -> tuple[Image.Image, bool] | None:
    """Return an image, and whether its format is lossy."""
    try:
        data = Path(path).read_bytes() if os.path.isfile(path) else b""
        return open_image(data), is_lossy(data)
    except (OSError, UnreadableImageError):
        return None


def _is_a_mask(image: Image.Image, is_jpeg: bool) -> bool:
    if is_deep(image):
        return len(np.unique(np.asarray(image))) <= MOST_LEVELS
    has_few_colours = image.convert("RGB").getcolors(MOST_LEVELS) is not None
    return (has_few_colours and not is_jpeg) or _extreme_share(image) >= LEAST_EXTREME_IN_A_MASK


def _extreme_share(image: Image.Image) -> float:
    if is_deep(image):
        return 0.0
    levels = image.convert("L").histogram()
    return (sum(levels[:EXTREME]) + sum(levels[-EXTREME:])) / sum(levels)
