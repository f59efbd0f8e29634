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
from data_prep.images import UnreadableImageError, band_suffix, is_cut, is_deep, open_image, read_bands
from data_prep.names import printable

UNLABELLED = 255
MOST_CLASSES = 255
WHITE_16_BITS = 65535


@dataclass(frozen=True)
class MaskNote:
    """How to make one image's stored mask. As JSON, it is the item's `annotation`."""

    size: tuple[int, int] = (0, 0)  # width and height
    file: str | None = None  # from the image's folder, so that the plan does not depend on where the source lies
    crc32: int = 0  # of the file, so that the plan changes with it
    changes: list[tuple[int, int]] | None = None  # (code in the file, stored value), where they differ
    shapes: list[tuple[int, str]] | None = None  # instead of a file: (value, COCO's RLE), painted in this order
    problem: str | None = None  # why the image has no usable mask
    tones: list[tuple[int, int]] | None = None  # for soft edges: two (colour, stored value); a pixel takes the nearer
    overlays: list[str] | None = None  # the notes of further masks, which cover this one wherever they are not 0

    def to_json(self) -> str:
        return json.dumps({key: value for key, value in asdict(self).items() if value}, separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str | None) -> "MaskNote":
        return cls(**json.loads(str(text)))


def open_mask(data: bytes) -> Image.Image:
    """Decode a mask, upright and without alpha. It is RGB only if it has a colour that is not grey."""
    mask = open_image(data)
    _refuse_further_bands(data, mask)
    with contextlib.suppress(Exception):  # broken metadata does not make the pixels unusable
        ImageOps.exif_transpose(mask, in_place=True)
    if mask.mode in ("1", "L", "P", "F") or mask.mode.startswith("I"):
        return mask
    mask = _without_alpha(mask.convert("RGBA")) if mask.has_transparency_data else mask.convert("RGB")
    red, green, blue = (band.tobytes() for band in mask.split())
    return mask.getchannel("R") if red == green == blue else mask


def is_lossy(data: bytes) -> bool:
    return data.startswith(b"\xff\xd8")


def _refuse_further_bands(data: bytes, mask: Image.Image) -> None:
    """Pillow would give the first band or page, and the upper 8 bits of colour, as if they were the whole mask."""
    bands = len(mask.getbands())
    if band_suffix(data) == "tif" and mask.mode != "P":
        bands = read_bands(data).shape[2]
    elif mask.format != "MPO" and getattr(mask, "is_animated", False):
        bands = mask.n_frames + bands - 1  # type: ignore[attr-defined]
    if mask.mode in ("LA", "RGBA"):
        lowest, highest = mask.getchannel("A").getextrema()
        holds_labels = lowest != highest != 255  # true alpha is opaque somewhere
    else:
        holds_labels = False
    if bands > len(mask.getbands()) or holds_labels:
        raise UnreadableImageError(
            f"it has {bands} bands or pages; merge them into one band that has a value for each class"
        )
    if mask.format == "PNG" and is_cut(data, mask) and not is_deep(mask):
        raise UnreadableImageError("it has several bands of 16 bits; save it with one band")


def _without_alpha(mask: Image.Image) -> Image.Image:
    """Make the transparent pixels black. A mask that is drawn in alpha alone becomes white on black."""
    alpha = mask.getchannel("A")
    colours = mask.convert("RGB")
    lowest, highest = alpha.getextrema()
    if lowest == highest:
        return colours
    if colours.getbbox() is None:
        return alpha.convert("RGB")
    opacity = np.asarray(alpha)
    is_drawn_in_alpha = colours.getcolors(1) is not None  # its soft edges then end halfway
    colours.paste("black", mask=Image.fromarray(opacity <= (opacity.max() // 2 if is_drawn_in_alpha else 0)))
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


def distances_to(colours: list[int], mask: Image.Image) -> list[np.ndarray]:
    """Measure how far each pixel is from each colour, from 0 to 255, in the band where they differ most."""
    if mask.mode == "L" or is_deep(mask):
        levels = codes_of(mask)
        pixels = (levels // 257 if levels.max() > 255 else levels).astype(np.int16)[None]
    else:
        pixels = np.moveaxis(np.asarray(mask.convert("RGB")), 2, 0).astype(np.int16, order="C")
    distances = []
    for colour in colours:
        bands = np.array(list(colour.to_bytes(3)), np.int16)
        distances.append(np.abs(pixels - bands[:, None, None]).max(0))
    return distances


def painted(shapes: list[tuple[int, str]], size: tuple[int, int]) -> np.ndarray:
    width, height = size
    values = np.zeros((height, width), dtype=np.uint8, order="F")  # pycocotools' order, which halves the time
    for value, counts in shapes:
        shape: Any = {"size": [height, width], "counts": counts}
        np.copyto(values, value, where=rle.decode(shape).view(bool))
    return values


def stored_png(note: MaskNote, image_path: str) -> bytes:
    values = painted(note.shapes or [], note.size) if note.file is None else values_in_file(note, image_path)
    buffer = io.BytesIO()
    Image.fromarray(np.ascontiguousarray(values)).save(buffer, "PNG")
    return buffer.getvalue()


def values_in_file(note: MaskNote, image_path: str) -> np.ndarray:
    path = os.path.normpath(os.path.join(os.path.dirname(image_path), str(note.file)))
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise DataError(f"the mask {printable(path)} can no longer be read: {error.strerror}") from error
    if zlib.crc32(data) != note.crc32:
        raise DataError(f"the mask {printable(path)} changed while the source was being prepared; run it again")
    mask = open_mask(data)
    if note.tones:
        (first, first_value), (second, second_value) = note.tones
        to_first, to_second = distances_to([first, second], mask)
        values = np.where(to_second < to_first, np.uint8(second_value), np.uint8(first_value))
    else:
        codes = codes_of(mask)
        values = codes.astype(np.uint8)
        for code, value in note.changes or []:
            values[codes == code] = value
    for overlay in note.overlays or []:
        above = values_in_file(MaskNote.from_json(overlay), image_path)
        np.copyto(values, above, where=above != 0)
    return values
