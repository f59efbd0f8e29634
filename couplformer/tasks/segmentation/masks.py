"""A segmenter's answer as a file and as a picture."""

import colorsys
import io
from collections.abc import Mapping

import numpy as np
from PIL import Image

from couplformer.saved import ModelConfig

IGNORED = 255  # in a batch's masks, whatever the source's value was
GOLDEN_RATIO = 0.618  # as a step in hue, it keeps neighbouring classes apart
OPACITY = 140  # of 255
_HUES = [colorsys.hsv_to_rgb(label * GOLDEN_RATIO % 1, 0.75, 1 - 0.2 * (label % 3)) for label in range(256)]
BACKGROUND_NAMES = ("background", "bg")
BLACK_NAMES = ("0", "#000000")  # where no list names the classes
PREVAILING_SHARE = 0.75


def background_among(shares: Mapping[str, float]) -> str | None:
    """Tell from the classes' names and their shares of the pixels which one is the background, if any is."""
    commonest = max(shares, key=shares.__getitem__, default=None)
    for name in shares:
        is_usual_black = name in BLACK_NAMES and (name == commonest or len(shares) == 2)
        if is_usual_black or name.strip("_").lower() in BACKGROUND_NAMES:
            return name
    return commonest if commonest and shares[commonest] >= PREVAILING_SHARE else None


def background_of(config: ModelConfig) -> int | None:
    """A model that does not name its background goes by the names alone."""
    name = (config.segmenter or {}).get("background", background_among(dict.fromkeys(config.classes, 0)))
    return None if name is None else config.classes.index(name)


def colours_of(config: ModelConfig) -> np.ndarray:
    """Give each class number its RGB. The background and unlabelled pixels are black."""
    colours = np.rint(255 * np.array(_HUES)).astype(np.uint8)
    if (background := background_of(config)) is not None:
        colours[background] = 0
    colours[IGNORED] = 0
    return colours


def values_of(labels: np.ndarray, config: ModelConfig) -> np.ndarray:
    """Turn class numbers into the values that the classes have in the training masks."""
    return np.array(config.category_ids, dtype=np.uint8)[labels]


def labels_of(values: np.ndarray, config: ModelConfig) -> np.ndarray:
    """Undo `values_of`."""
    labels = np.zeros(256, np.uint8)
    labels[config.category_ids] = range(len(config.classes))
    return labels[values]


def mask_file(labels: np.ndarray, config: ModelConfig) -> bytes:
    """Encode class numbers as a PNG with the training masks' values, and a palette that makes them visible."""
    palette = np.zeros((256, 3), np.uint8)
    palette[config.category_ids] = colours_of(config)[: len(config.classes)]
    mask = Image.fromarray(values_of(labels, config))
    mask.putpalette(palette.tobytes())
    content = io.BytesIO()
    mask.save(content, "PNG")
    return content.getvalue()


def overlay(picture: Image.Image, labels: np.ndarray, config: ModelConfig) -> Image.Image:
    """Tint each pixel with its class's colour. The background stays as it is, and unlabelled pixels are darkened."""
    tint = Image.fromarray(labels).resize(picture.size, Image.Resampling.NEAREST)
    background = background_of(config)
    opacity = tint.point([0 if label == background else OPACITY for label in range(256)])
    tint.putpalette(colours_of(config).tobytes())
    return Image.composite(tint.convert("RGB"), picture, opacity)
