"""The two random crops. Each takes its random numbers, uniform in [0, 1), as an argument."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from couplformer.preprocessing import Fill

ATTEMPTS = 10
CROP_DRAWS = 2 + 2 * ATTEMPTS
RATIO = 4 / 3


def shifted(picture: Image.Image, padding: int, drawn: list[float], fill: Fill = 0) -> Image.Image:
    """Shift a picture by up to `padding` pixels, which is the same as padding it with black and cropping it back."""
    left, top = (int(share * (2 * padding + 1)) - padding for share in drawn)
    if picture.mode == "F":  # at full depth, 0 may lie thousands of standard deviations from the values
        return picture.transform(picture.size, Image.Transform.AFFINE, (1, 0, left, 0, 1, top), fillcolor=fill)
    return picture.crop((left, top, left + picture.width, top + picture.height))


def resized_crop(picture: Image.Image, size: tuple[int, int], min_area: float, drawn: list[float]) -> Image.Image:
    cropped = picture.crop(crop_box(picture.size, size[1] / size[0], min_area, drawn))
    if picture.mode == "F":
        return cropped.resize(size[::-1], Image.Resampling.BICUBIC)
    part = np.array(cropped)
    # torch resamples channels-last bytes with SIMD, several times faster than Pillow and to within a grey level or two.
    resized = F.interpolate(torch.from_numpy(part)[None].permute(0, 3, 1, 2), size, mode="bicubic", antialias=True)
    return Image.fromarray(resized.permute(0, 2, 3, 1)[0].numpy())


def crop_box(size: tuple[int, int], aspect: float, min_area: float, drawn: list[float]) -> tuple[int, int, int, int]:
    """Choose Inception's crop: a random share of the area, within 3:4 and 4:3 of the target's aspect ratio."""
    full_width, full_height = size
    for area_draw, ratio_draw in zip(drawn[2::2], drawn[3::2], strict=True):
        area = full_width * full_height * (min_area + (1 - min_area) * area_draw)
        ratio = aspect * RATIO ** (2 * ratio_draw - 1)
        width = round(math.sqrt(area * ratio))
        height = round(math.sqrt(area / ratio))
        if 0 < width <= full_width and 0 < height <= full_height:
            break
    else:
        width = max(1, min(full_width, round(full_height * aspect * RATIO)))
        height = max(1, min(full_height, round(full_width / aspect * RATIO)))
    left = int(drawn[0] * (full_width - width + 1))
    top = int(drawn[1] * (full_height - height + 1))
    return left, top, left + width, top + height
