"""From whatever a caller calls an image to the picture that a model's preprocessing takes."""

import math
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
NEARLY_BLACK = 65  # an image of 14 bits stays below this level when it is read as one of 16
USUAL_WHITES = (255, 1023, 4095, 16383)


def is_one_image(given: Any) -> bool:
    """Tell one image from several. An array with four axes is a batch."""
    if isinstance(given, np.ndarray) and given.dtype.kind in "OU":  # of paths, or of images
        return False
    if isinstance(given, np.ndarray | torch.Tensor):
        return given.ndim < 4
    return hasattr(given, "read") or isinstance(given, str | os.PathLike | bytes | bytearray | memoryview | Image.Image)


def picture_of(image: ImageLike, preprocessing: Preprocessing, pixel_range: images.PixelRange | None = None) -> Picture:
    """Do as `decoded` does, and name the image in the error."""
    try:
        return decoded(image, preprocessing, pixel_range)
    except (images.UnreadableImageError, OSError) as error:
        name = os.fspath(image) if isinstance(image, str | os.PathLike) else f"an image given as {type(image).__name__}"
        raise CouplformerError(f"{name} cannot be read: {error}") from error


def decoded(image: Any, preprocessing: Preprocessing, pixel_range: images.PixelRange | None = None) -> Picture:
    """Decode an image as training decoded the model's own: to upright RGB, or at full depth to an array."""
    if isinstance(image, str | os.PathLike):
        image = Path(image).read_bytes()
    elif hasattr(image, "read"):
        image = image.read()
    if isinstance(image, bytes | bytearray | memoryview):
        return _of_a_file(bytes(image), preprocessing, pixel_range)
    if isinstance(image, torch.Tensor):
        image = (image.float() if image.is_floating_point() else image).numpy(force=True)
    if not isinstance(image, Image.Image | np.ndarray):
        raise images.UnreadableImageError("it must be a path, a file's bytes, a Pillow image or an array")

    if preprocessing.bands and preprocessing.depth:
        if isinstance(image, Image.Image):
            values = np.asarray(image.convert("RGB") if image.mode == "P" else image)
            bands = images.as_bands(values, 2, preprocessing.pixel_range)
        else:
            bands = _as_bands(image, (preprocessing.bands,), preprocessing.pixel_range)
        _check_not_too_bright(images.checked_bands(bands, preprocessing.bands, preprocessing.depth), preprocessing)
        return bands
    if isinstance(image, np.ndarray):
        image = _as_pillow(_as_bands(image, (3, 4, 1), preprocessing.pixel_range), pixel_range)
    return _upright(image, preprocessing, pixel_range)


def _upright(image: Image.Image, preprocessing: Preprocessing, pixel_range: images.PixelRange | None) -> Image.Image:
    picture = images.upright_rgb(image, pixel_range or preprocessing.pixel_range)
    if images.is_deep(image) and not pixel_range:
        _check_not_too_bright(images.deep_values(image), preprocessing)
        if not preprocessing.pixel_range and _is_too_dark(picture, preprocessing):
            _refuse_unknown_range(images.deep_values(image))
    return picture


def _of_a_file(data: bytes, preprocessing: Preprocessing, pixel_range: images.PixelRange | None) -> Picture:
    if preprocessing.bands and preprocessing.depth:
        bands = images.decode_bands(data, preprocessing.bands, preprocessing.depth, preprocessing.pixel_range)
        _check_not_too_bright(bands, preprocessing)
        return bands
    if bare := images.bare_png(data):
        return bare
    image = images.open_image(data)
    picture = _upright(image, preprocessing, pixel_range)
    if (values := _deep_colour(data, image)) is None:
        return picture
    if pixel_range:
        return _as_pillow(values, pixel_range)
    if _is_too_dark(picture, preprocessing):
        _refuse_unknown_range(values)
    return picture


def _deep_colour(data: bytes, image: Image.Image) -> np.ndarray | None:
    """Return the values of a deep colour image. Pillow keeps only their upper 8 bits, whatever their range."""
    if images.is_deep(image) or not images.is_cut(data, image):
        return None
    try:
        values = images.read_bands(data)
    except images.UnreadableImageError:  # a stack of many pages, of which the first is the picture
        return None
    return values[..., :3] if values.shape[2] >= 3 and images.kind_of(values) != "8-bit" else None


def _check_not_too_bright(values: np.ndarray, preprocessing: Preprocessing) -> None:
    """Refuse an image in other units than the model's own, such as a 16-bit copy for a model of 12 bits."""
    if not preprocessing.pixel_range:
        return
    black, white = preprocessing.pixel_range
    if 2 * np.count_nonzero(values > white + (white - black)) > values.size:
        raise images.UnreadableImageError(
            f"most of its values are far above the model's range, which is {black:g} to {white:g}; scale it to that"
        )


def _is_too_dark(picture: Image.Image, preprocessing: Preprocessing) -> bool:
    """Tell whether a deep image came out nearly black, unless the model's own deep images did too."""
    mean, deviation = preprocessing.levels
    if preprocessing.scales_by_type and (mean + deviation).max() < NEARLY_BLACK:
        return False
    return not np.reshape(picture.histogram(), (3, 256))[:, NEARLY_BLACK:].any()


def _refuse_unknown_range(values: np.ndarray) -> None:
    """A file does not say whether it is a dark image of 16 bits, or an ordinary one of 10, 12 or 14."""
    if (peak := math.ceil(values.max())) > 1:
        white = next((limit for limit in USUAL_WHITES if peak <= limit), peak)
        raise images.UnreadableImageError(
            f"it has more than 8 bits, and its values reach only {peak}, so it would look nearly black. Say which "
            f"value is white, as in --pixel-range 0 {white} (in Python, pixel_range=(0, {white}))"
        )


def _as_bands(values: np.ndarray, counts: tuple[int, ...], pixel_range: images.PixelRange | None) -> np.ndarray:
    """Take as the channels the end of the shape that has as many as the model takes, so a thin image stays upright."""
    ends = (axis for count in counts for axis in (2, 0) if values.ndim == 3 and values.shape[axis] == count)
    return images.as_bands(values, next(ends, None), pixel_range)


def _as_pillow(bands: np.ndarray, pixel_range: images.PixelRange | None) -> Image.Image:
    channels = bands.shape[2]
    if channels == 1:
        return images.as_image(bands)
    if pixel_range and bands.dtype != np.uint8:
        bands = np.rint(np.interp(bands, pixel_range, (0, 255))).astype(np.uint8)
    if channels > 4 or bands.dtype != np.uint8:
        # Floats may run to 1 or to 255, or be normalised already, and a wrong guess would give a wrong answer.
        raise images.UnreadableImageError(
            f"it has {channels} channels of {bands.dtype}; this model takes grey, RGB or RGBA as uint8, from 0 to 255"
        )
    return Image.fromarray(bands)
