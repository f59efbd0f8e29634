"""From pictures to a batch of uint8 (B, H, W, 3) images. The task normalises them on the device."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from couplformer.preprocessing import Preprocessing
from couplformer.training import draws
from couplformer.training.settings import AugmentSettings

SMALL_SIDE = 64  # up to here `crop: true` shifts the image; above, it takes a resized crop
CROP_ATTEMPTS = 10
CROP_RATIO = 4 / 3


@dataclass(frozen=True)
class EvaluationTransform:
    preprocessing: Preprocessing

    def __call__(self, pictures: Iterable[Image.Image], labels: np.ndarray, positions: np.ndarray) -> dict[str, Tensor]:
        images = np.stack([np.asarray(self.preprocessing.frame(picture)) for picture in pictures])
        return {"images": torch.from_numpy(images), "labels": torch.from_numpy(labels)}


@dataclass(frozen=True)
class TrainingTransform:
    """What happens to a sample depends only on the seed and on its position in the order."""

    settings: AugmentSettings
    preprocessing: Preprocessing
    seed: int

    def __call__(self, pictures: Iterable[Image.Image], labels: np.ndarray, positions: np.ndarray) -> dict[str, Tensor]:
        images = self._cropped(pictures, positions)
        if self.settings.flip:
            flipped = draws.uniforms(self.seed, "flip", positions, 1)[:, 0] < 0.5
            images[flipped] = images[flipped, :, ::-1]
        return {"images": torch.from_numpy(images), "labels": torch.from_numpy(labels)}

    def _cropped(self, pictures: Iterable[Image.Image], positions: np.ndarray) -> np.ndarray:
        crop, (height, width) = self.settings.crop, self.preprocessing.size
        if crop is True:
            crop = "pad" if max(height, width) <= SMALL_SIDE else "resized"
        images = np.zeros((len(positions), height, width, 3), dtype=np.uint8)
        randoms = draws.uniforms(self.seed, "crop", positions, 2 + 2 * CROP_ATTEMPTS * (crop == "resized")).tolist()
        padding = self.settings.crop_padding if crop == "pad" else 0
        for image, picture, random in zip(images, pictures, randoms, strict=True):
            if crop == "resized":
                box = resized_crop_box(picture.size, width / height, self.settings.crop_min_area, random)
                image[:] = picture.crop(box).resize((width, height), self.preprocessing.resampling)
            else:
                down, across = (int(share * (2 * padding + 1)) - padding for share in random)
                (rows_to, rows_from), (columns_to, columns_from) = _shift(down, height), _shift(across, width)
                image[rows_to, columns_to] = np.asarray(self.preprocessing.frame(picture))[rows_from, columns_from]
        return images


def _shift(by: int, length: int) -> tuple[slice, slice]:
    """Where the part that survives a shift goes, and where it comes from."""
    kept = max(0, length - abs(by))
    return slice(max(0, by), max(0, by) + kept), slice(max(0, -by), max(0, -by) + kept)


def resized_crop_box(
    size: tuple[int, int], aspect: float, min_area: float, random: list[float]
) -> tuple[int, int, int, int]:
    """Inception's crop: a random share of the area, within 3:4 and 4:3 of the target's aspect ratio."""
    full_width, full_height = size
    for area_draw, ratio_draw in zip(random[2::2], random[3::2], strict=True):
        area = full_width * full_height * (min_area + (1 - min_area) * area_draw)
        ratio = aspect * CROP_RATIO ** (2 * ratio_draw - 1)
        width, height = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if 0 < width <= full_width and 0 < height <= full_height:
            break
    else:
        width = max(1, min(full_width, round(full_height * aspect * CROP_RATIO)))
        height = max(1, min(full_height, round(full_width / aspect * CROP_RATIO)))
    left, top = int(random[0] * (full_width - width + 1)), int(random[1] * (full_height - height + 1))
    return left, top, left + width, top + height
