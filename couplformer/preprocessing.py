"""From an RGB picture to a model's input, without augmentation."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

LUMA = (0.299, 0.587, 0.114)  # of red, green and blue, for a model with one channel


@dataclass(frozen=True)
class Preprocessing:
    """Frame the picture, scale it to 0..1 and normalise it. With one `mean`, it is also made grey.

    | `fit` | the frame |
    |---|---|
    | `crop` | resized to cover `size / crop_pct`, then the centre: timm's evaluation transform |
    | `squash` | the same, without keeping the aspect ratio |
    | `pad` | the whole picture, as large as fits, centred on the mean colour |
    | `within` | for detection: the largest size whose short and long sides fit in `size` |
    """

    size: tuple[int, int]  # height, width
    mean: tuple[float, ...]
    std: tuple[float, ...]
    crop_pct: float = 1.0
    interpolation: str = "bicubic"
    fit: str = "crop"
    pixel_range: tuple[float, float] | None = None  # for whoever decodes: black and white in a file of over 8 bits

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Preprocessing":
        return cls(**{key: tuple(value) if isinstance(value, list) else value for key, value in stored.items()})  # type: ignore[arg-type]

    @property
    def resampling(self) -> Image.Resampling:
        return Image.Resampling[self.interpolation.upper()]

    @property
    def channels(self) -> int:
        return len(self.mean)

    @property
    def fill(self) -> tuple[int, ...]:
        """The mean as an RGB colour, which normalising turns into zero."""
        return tuple(min(255, max(0, round(255 * channel))) for channel in self.mean) * (3 // self.channels)

    def frame(self, picture: Image.Image) -> Image.Image:
        if self.fit == "pad":
            return self._padded(picture)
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

    def _padded(self, picture: Image.Image) -> Image.Image:
        height, width = self.size
        scale = min(height / picture.height, width / picture.width)
        across, down = (max(1, round(side * scale)) for side in picture.size)
        canvas = Image.new("RGB", (width, height), self.fill)
        canvas.paste(picture.resize((across, down), self.resampling), ((width - across) // 2, (height - down) // 2))
        return canvas

    def __call__(self, picture: Image.Image) -> np.ndarray:
        """Turn a picture into a float32 (channels, H, W) array."""
        pixels = np.asarray(self.frame(picture), dtype=np.float32) / 255
        if self.channels == 1:
            pixels = pixels @ np.array(LUMA, dtype=np.float32)[:, None]
        mean, std = np.array([self.mean, self.std], dtype=np.float32)
        return ((pixels - mean) / std).transpose(2, 0, 1)
