"""Pillow's resize and crop, with the same bits, in a fraction of its time."""

import numpy as np
from PIL import Image

from couplformer.backends.cpu import library

FILTERS = (Image.Resampling.BILINEAR, Image.Resampling.BICUBIC)
MOST_PIXELS = 1 << 24  # the kernel reads a copy of the picture


def resize_and_crop(
    picture: Image.Image, size: tuple[int, int], resampling: Image.Resampling, box: tuple[int, int, int, int]
) -> Image.Image:
    """Return `picture.resize(size, resampling).crop(box)`. It never builds the kernels only for this."""
    left, top, right, bottom = box
    fits = picture.mode == "RGB" and picture.width * picture.height <= MOST_PIXELS and resampling in FILTERS
    # Pillow may resample a tall picture's columns before its rows, which rounds differently.
    is_tall = picture.height - size[1] > 2 * max(0, picture.width - size[0])
    is_inside = 0 <= left < right <= size[0] and 0 <= top < bottom <= size[1]
    if is_tall or not (fits and is_inside and library.is_loaded()):
        return picture.resize(size, resampling).crop(box)
    kept_size = right - left, bottom - top
    pixels = np.frombuffer(picture.tobytes("raw", "RGBX"), np.uint32)
    kept = np.empty(kept_size[::-1], np.uint32)
    is_cubic = resampling == Image.Resampling.BICUBIC
    addresses = pixels.ctypes.data, kept.ctypes.data
    library.call("resize_and_crop", *addresses, *picture.size, *size, left, top, *kept_size, is_cubic)
    return Image.frombytes("RGB", kept_size, kept.data, "raw", "RGBX")
