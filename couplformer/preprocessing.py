"""From an RGB picture to a model's input, without augmentation.

Exported models carry a copy of this file, so it imports nothing from the project.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image


@dataclass(frozen=True)
class Preprocessing:
    """Resize to `size / crop_pct`, take the centre, scale to 0..1 and normalise: timm's evaluation transform."""

    size: tuple[int, int]  # height, width
    mean: tuple[float, ...]
    std: tuple[float, ...]
    crop_pct: float = 1.0
    interpolation: str = "bicubic"
    fit: str = "crop"  # `crop` keeps the aspect ratio; `squash` does not; `within` is for detection

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Preprocessing":
        return cls(**{key: tuple(value) if isinstance(value, list) else value for key, value in stored.items()})  # type: ignore[arg-type]

    @property
    def resampling(self) -> Image.Resampling:
        return Image.Resampling[self.interpolation.upper()]

    def frame(self, picture: Image.Image) -> Image.Image:
        """The picture at exactly `size`. With `within`, at the largest size whose short and long sides fit in it."""
        if self.fit == "within":
            scale = min(min(self.size) / min(picture.size), max(self.size) / max(picture.size))
            width, height = (max(1, round(side * scale)) for side in picture.size)
            return picture.resize((width, height), self.resampling)
        height, width = self.size
        new_height, new_width = (math.floor(side / self.crop_pct) for side in self.size)
        if self.fit == "crop" and new_height * picture.width >= new_width * picture.height:
            new_width = new_height * picture.width // picture.height
        elif self.fit == "crop":
            new_height = new_width * picture.height // picture.width
        if picture.size == (new_width, new_height) == (width, height):
            return picture
        top, left = round((new_height - height) / 2), round((new_width - width) / 2)
        if new_height * new_width > 64 * height * width:
            # A sliver of an image would be enlarged to gigabytes; resample only the part that is kept.
            across, down = picture.width / new_width, picture.height / new_height
            box = (left * across, top * down, (left + width) * across, (top + height) * down)
            return picture.resize((width, height), self.resampling, box)
        return picture.resize((new_width, new_height), self.resampling).crop((left, top, left + width, top + height))

    def __call__(self, picture: Image.Image) -> np.ndarray:
        """A float32 (3, H, W) array."""
        pixels = np.asarray(self.frame(picture), dtype=np.float32) / 255
        mean, std = np.array([self.mean, self.std], dtype=np.float32)
        return ((pixels - mean) / std).transpose(2, 0, 1)
