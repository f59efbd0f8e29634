"""A segmenter's answer as a file and as a picture."""

import colorsys
import io

import numpy as np
from PIL import Image

from couplformer.saved import ModelConfig

IGNORED = 255  # in a batch's masks, whatever the source's value was
GOLDEN_RATIO = 0.618  # as a step in hue, it keeps neighbouring classes apart
OPACITY = 0.5
_HUES = [colorsys.hsv_to_rgb(label * GOLDEN_RATIO % 1, 0.75, 1 - 0.2 * (label % 3)) for label in range(256)]
COLOURS = np.rint(255 * np.array(_HUES)).astype(np.uint8)  # by class number
COLOURS[IGNORED] = 0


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
    palette = np.zeros_like(COLOURS)
    palette[config.category_ids] = COLOURS[: len(config.classes)]
    mask = Image.fromarray(values_of(labels, config))
    mask.putpalette(palette.tobytes())
    content = io.BytesIO()
    mask.save(content, "PNG")
    return content.getvalue()


def overlay(picture: Image.Image, labels: np.ndarray) -> Image.Image:
    """Tint each pixel with its class's colour."""
    tint = Image.fromarray(labels).resize(picture.size, Image.Resampling.NEAREST)
    tint.putpalette(COLOURS.tobytes())
    return Image.blend(picture, tint.convert("RGB"), OPACITY)
