"""From a source's mask to the stored one: an 8-bit grey PNG with a class's value in each pixel."""

import contextlib
import io
import json
import os
import zlib
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps
from pycocotools import mask as rle

from data_prep.errors import DataError
from data_prep.images import UnreadableImageError, open_image
from data_prep.names import printable

UNLABELLED = 255
MOST_CLASSES = 255


@dataclass(frozen=True)
class MaskNote:
    """How to make one image's stored mask. As JSON, it is the item's `annotation`."""

    size: tuple[int, int] = (0, 0)  # width and height
    file: str | None = None  # from the image's folder, so that the plan does not depend on where the source lies
    crc32: int = 0  # of the file, so that the plan changes with it
    changes: list[tuple[int, int]] | None = None  # (code in the file, stored value), where they differ
    shapes: list[tuple[int, str]] | None = None  # instead of a file: (value, COCO's RLE), painted in this order
    problem: str | None = None  # why the image has no usable mask

    def to_json(self) -> str:
        return json.dumps({key: value for key, value in asdict(self).items() if value}, separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str | None) -> "MaskNote":
        return cls(**json.loads(str(text)))


def open_mask(data: bytes) -> Image.Image:
    """Decode a mask, upright and without alpha. It is RGB only if it has a colour that is not grey."""
    mask = open_image(data)
    if mask.format in ("JPEG", "MPO"):
        raise UnreadableImageError("it is a JPEG file, which blurs a mask's values; export the masks again as PNG")
    with contextlib.suppress(Exception):  # broken metadata does not make the pixels unusable
        ImageOps.exif_transpose(mask, in_place=True)
    if mask.mode in ("1", "L", "P", "F") or mask.mode.startswith("I"):
        return mask
    mask = _without_alpha(mask.convert("RGBA")) if mask.has_transparency_data else mask.convert("RGB")
    red, green, blue = (band.tobytes() for band in mask.split())
    return mask.getchannel("R") if red == green == blue else mask


def _without_alpha(mask: Image.Image) -> Image.Image:
    """Make the transparent pixels black. A mask that is drawn in alpha alone becomes white on black."""
    alpha = mask.getchannel("A")
    colours = mask.convert("RGB")
    lowest, highest = alpha.getextrema()
    if lowest == highest:
        return colours
    if colours.getbbox() is None:
        return alpha.convert("RGB")
    colours.paste("black", mask=Image.fromarray(np.asarray(alpha) == 0))
    return colours


def codes_of(mask: Image.Image) -> np.ndarray:
    """Return one whole number for each pixel of an opened mask: its value, its palette index, or 0xRRGGBB."""
    pixels = np.asarray(mask)
    if mask.mode == "RGB":
        red, green, blue = (pixels[..., band].astype(np.int32) for band in range(3))
        return red << 16 | green << 8 | blue
    if mask.mode == "F" and not (np.isfinite(pixels).all() and np.array_equal(pixels, pixels.round())):
        raise UnreadableImageError("it has values that are not whole numbers")
    return pixels.astype(np.uint8 if mask.mode in ("1", "L", "P") else np.int32)


def painted(shapes: list[tuple[int, str]], size: tuple[int, int]) -> np.ndarray:
    width, height = size
    values = np.zeros((height, width), dtype=np.uint8, order="F")  # pycocotools' order, which halves the time
    for value, counts in shapes:
        shape: Any = {"size": [height, width], "counts": counts}
        np.copyto(values, value, where=rle.decode(shape).view(bool))
    return values


def stored_png(note: MaskNote, image_path: str) -> bytes:
    values = painted(note.shapes or [], note.size) if note.file is None else _values_in_file(note, image_path)
    buffer = io.BytesIO()
    Image.fromarray(np.ascontiguousarray(values)).save(buffer, "PNG")
    return buffer.getvalue()


def _values_in_file(note: MaskNote, image_path: str) -> np.ndarray:
    path = os.path.normpath(os.path.join(os.path.dirname(image_path), str(note.file)))
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise DataError(f"the mask {printable(path)} can no longer be read: {error.strerror}") from error
    if zlib.crc32(data) != note.crc32:
        raise DataError(f"the mask {printable(path)} changed while the source was being prepared; run it again")
    codes = codes_of(open_mask(data))
    values = codes.astype(np.uint8)
    for code, value in note.changes or []:
        values[codes == code] = value
    return values
