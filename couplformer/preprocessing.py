"""From a picture to a model's input, without augmentation."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from PIL import Image

from couplformer.backends.cpu.resize import resize_and_crop
from couplformer.errors import CouplformerError

LUMA = (0.299, 0.587, 0.114)  # of red, green and blue, for a model with one channel
OPTIONAL_KEYS = ("depth", "bands", "short_side", "scales_by_type", "scale", "tile", "overlap")
SHOWN_SPREAD = 2.5  # a picture of an image at full depth shows this many standard deviations around the mean

Picture = Image.Image | np.ndarray  # 8-bit RGB, or at full depth a (height, width, channels) array
Fill = tuple[int, ...] | float


@dataclass(frozen=True)
class Preprocessing:
    """Frame the picture, scale it to 0..1 and normalise it. With one `mean`, it is also made grey.

    | `fit` | the frame |
    |---|---|
    | `crop` | resized to cover `size / crop_pct`, then the centre: timm's evaluation transform |
    | `squash` | the same, without keeping the aspect ratio |
    | `pad` | the whole picture, as large as fits, centred on the mean colour |
    | `within` | for detection: the largest size whose short and long sides fit in `size`, or resized by `scale` |
    | `whole` | for segmentation: the picture as it is, or resized to `short_side`. `size` is that of training's crops |

    A detector with a `scale` was trained on crops of `size`, and takes the resized picture in tiles.

    A model with a `depth` takes arrays of that kind of values, with `bands` channels. `pixel_range` then gives the
    values that count as 0 and 1, and nothing is rounded or clipped.
    """

    size: tuple[int, int]  # height, width
    mean: tuple[float, ...]
    std: tuple[float, ...]
    crop_pct: float = 1.0
    interpolation: str = "bicubic"
    fit: str = "crop"
    pixel_range: tuple[float, float] | None = None  # for whoever decodes: black and white in a file of over 8 bits
    depth: str | None = None
    bands: int | None = None
    short_side: int | None = None
    scales_by_type: bool = False  # training scaled deep images by the range of their type, such as 0 to 65535
    scale: float | None = None  # the factor by which a detector resizes every picture
    tile: int | None = None  # the longest side that it then takes in one pass
    overlap: int | None = None  # of its tiles

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Preprocessing":
        return cls(**{key: tuple(value) if isinstance(value, list) else value for key, value in stored.items()})  # type: ignore[arg-type]

    def as_dict(self) -> dict[str, Any]:
        """The stored form, without the optional keys that are not used."""
        return {key: value for key, value in asdict(self).items() if value or key not in OPTIONAL_KEYS}

    @property
    def resampling(self) -> Image.Resampling:
        return Image.Resampling[self.interpolation.upper()]

    @property
    def channels(self) -> int:
        return len(self.mean)

    @property
    def framed_bytes(self) -> int:
        """What one image of `size` takes in a loader's batch."""
        return math.prod(self.size) * (4 * self.channels if self.depth else 3)

    @property
    def fill(self) -> tuple[int, ...]:
        """The mean as an RGB colour, which normalising turns into zero."""
        return tuple(min(255, max(0, round(255 * channel))) for channel in self.mean) * (3 // self.channels)

    @property
    def levels(self) -> tuple[np.ndarray, np.ndarray]:
        """Each channel's mean and standard deviation, in the units of a picture's own values."""
        black, white = self.pixel_range if self.depth and self.pixel_range else (0, 255)
        mean, std = np.array([self.mean, self.std])
        return (black + (white - black) * mean).astype(np.float32), ((white - black) * std).astype(np.float32)

    def moved(self, picture: Picture, move: Callable[[Image.Image, Fill], Image.Image]) -> Any:
        """Apply a geometric change, which is given the mean as a fill. An array goes through it channel by channel."""
        if isinstance(picture, Image.Image):
            if self.depth:
                raise CouplformerError(f"this model takes arrays with {self.bands} channel(s) of {self.depth} values")
            return move(picture, self.fill)
        fills = np.resize(self.levels[0], picture.shape[2]).tolist()
        planes = (Image.fromarray(plane.astype(np.float32)) for plane in np.moveaxis(picture, 2, 0))
        return np.stack([np.asarray(move(plane, fill)) for plane, fill in zip(planes, fills, strict=True)], 2)

    def frame(self, picture: Picture) -> Any:
        """Resize and crop a picture as `fit` says. It stays a Pillow image or an array."""
        if self.fit == "whole" and self.scale_of(*size_of(picture)) == 1:
            return picture
        return self.moved(picture, self.frame_plane)

    def middle(self, picture: Picture) -> Any:
        """As `frame`, but never larger than `size`, for what cannot work tile by tile."""
        framed = self.frame(picture)
        if self.fit != "whole" and not self.scale:
            return framed
        width, height = size_of(framed)
        left = max(0, width - self.size[1]) // 2
        top = max(0, height - self.size[0]) // 2
        return part_of(framed, left, top, min(width, left + self.size[1]), min(height, top + self.size[0]))

    def scale_of(self, width: int, height: int) -> float:
        """By how much the fit `whole` resizes a picture."""
        return self.short_side / min(width, height) if self.short_side else 1

    def size_within(self, width: int, height: int) -> tuple[int, int]:
        """Return the width and height to which the fit `within` resizes a picture."""
        scale = self.scale or min(min(self.size) / min(width, height), max(self.size) / max(width, height))
        return max(1, round(width * scale)), max(1, round(height * scale))

    def frame_plane(self, picture: Image.Image, fill: Fill) -> Image.Image:
        if self.fit == "pad":
            return self._padded(picture, fill)
        if self.fit == "whole":
            width, height = (max(1, round(side * self.scale_of(*picture.size))) for side in picture.size)
            return picture.resize((width, height), self.resampling)
        if self.fit == "within":
            return picture.resize(self.size_within(*picture.size), self.resampling)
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
        kept = left, top, left + width, top + height
        return resize_and_crop(picture, (new_width, new_height), self.resampling, kept)

    def _padded(self, picture: Image.Image, fill: Fill) -> Image.Image:
        height, width = self.size
        scale = min(height / picture.height, width / picture.width)
        across, down = (max(1, round(side * scale)) for side in picture.size)
        canvas = Image.new(picture.mode if self.depth else "RGB", (width, height), fill)
        canvas.paste(picture.resize((across, down), self.resampling), ((width - across) // 2, (height - down) // 2))
        return canvas

    def __call__(self, picture: Picture) -> np.ndarray:
        """Turn a picture into a float32 (channels, H, W) array."""
        return self.normalised(self.frame(picture)).transpose(2, 0, 1)

    def normalised(self, framed: Picture) -> np.ndarray:
        pixels = np.array(framed, dtype=np.float32, order="C")
        if self.depth:
            mean, std = self.levels
        else:
            pixels /= np.float32(255)
            mean, std = np.array([self.mean, self.std], dtype=np.float32)
        if self.channels == 1 and pixels.shape[2] == 3:
            pixels = pixels @ np.array(LUMA, dtype=np.float32)[:, None]
        if pixels.shape[2] < self.channels:
            pixels = pixels.repeat(self.channels, 2)
        # Repeated along a row, so that the inner loop is long and not three channels.
        pixels -= np.full(pixels.shape[1:], mean)
        pixels /= np.full(pixels.shape[1:], std)
        return pixels

    def visible(self, picture: Picture) -> Image.Image:
        """Show what the model sees as RGB: in grey if it has one channel, and of more than three only the first."""
        if isinstance(picture, Image.Image):
            return picture.convert("L").convert("RGB") if self.channels == 1 else picture
        mean, std = self.levels
        shown = np.empty((*picture.shape[:2], 3), dtype=np.uint8)
        for colour in range(3):  # one at a time, since the picture may be huge
            band = min(colour, picture.shape[2] - 1)
            channel = min(colour, self.channels - 1)
            shown[..., colour] = (
                (picture[..., band] - mean[channel]) * (128 / SHOWN_SPREAD / std[channel]) + 128
            ).clip(0, 255)
        return Image.fromarray(shown)


def size_of(picture: Picture) -> tuple[int, int]:
    """Return a picture's width and height."""
    return picture.size if isinstance(picture, Image.Image) else (picture.shape[1], picture.shape[0])


def part_of(picture: Picture, left: int, top: int, right: int, bottom: int) -> Any:
    """Cut out a box that lies within the picture."""
    if isinstance(picture, Image.Image):
        return picture.crop((left, top, right, bottom))
    return picture[top:bottom, left:right]
