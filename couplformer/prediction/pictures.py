"""From whatever a caller calls an image to the picture that a model's preprocessing takes."""

import os
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from PIL import Image

from couplformer.errors import CouplformerError
from couplformer.preprocessing import Picture, Preprocessing
from data_prep import images

ImageLike = str | os.PathLike[str] | bytes | bytearray | memoryview | BinaryIO | Image.Image | np.ndarray | torch.Tensor


def is_one_image(given: Any) -> bool:
    """Tell one image from several. An array with four axes is a batch."""
    if isinstance(given, np.ndarray) and given.dtype.kind in "OU":  # of paths, or of images
        return False
    if isinstance(given, np.ndarray | torch.Tensor):
        return given.ndim < 4
    return hasattr(given, "read") or isinstance(given, str | os.PathLike | bytes | bytearray | memoryview | Image.Image)


def picture_of(image: ImageLike, preprocessing: Preprocessing) -> Picture:
    """Decode an image as training decoded the model's own: to upright RGB, or at full depth to an array."""
    try:
        return _decoded(image, preprocessing)
    except (images.UnreadableImageError, OSError) as error:
        name = os.fspath(image) if isinstance(image, str | os.PathLike) else f"an image given as {type(image).__name__}"
        raise CouplformerError(f"{name} cannot be read: {error}") from error


def _decoded(image: Any, preprocessing: Preprocessing) -> Picture:
    if isinstance(image, str | os.PathLike):
        image = Path(image).read_bytes()
    elif hasattr(image, "read"):
        image = image.read()
    if isinstance(image, bytes | bytearray | memoryview):
        return images.decoder(preprocessing.pixel_range, preprocessing.bands, preprocessing.depth)(bytes(image))
    if isinstance(image, torch.Tensor):
        image = (image.float() if image.is_floating_point() else image).numpy(force=True)
    if not isinstance(image, Image.Image | np.ndarray):
        raise images.UnreadableImageError("it must be a path, a file's bytes, a Pillow image or an array")

    if preprocessing.bands and preprocessing.depth:
        if isinstance(image, Image.Image):
            bands = images.as_bands(np.asarray(image.convert("RGB") if image.mode == "P" else image), channel_axis=2)
        else:
            bands = images.as_bands(image)
        return images.checked_bands(bands, preprocessing.bands, preprocessing.depth)
    if isinstance(image, np.ndarray):
        image = _as_pillow(images.as_bands(image))
    return images.upright_rgb(image, preprocessing.pixel_range)


def _as_pillow(bands: np.ndarray) -> Image.Image:
    channels = bands.shape[2]
    if channels == 1:
        return images.as_image(bands)
    if channels > 4 or bands.dtype != np.uint8:
        # Floats may run to 1 or to 255, or be normalised already, and a wrong guess would give a wrong answer.
        raise images.UnreadableImageError(
            f"it has {channels} channels of {bands.dtype}; this model takes grey, RGB or RGBA as uint8, from 0 to 255"
        )
    return Image.fromarray(bands)
