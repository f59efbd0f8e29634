"""Bytes to an upright RGB picture. Training, `predict` and MLflow's models all decode here.

MLflow's models carry a copy of this file, so it imports nothing from the project.
"""

import contextlib
import io
import struct
import warnings

import numpy as np
from PIL import ExifTags, Image, TiffImagePlugin

PixelRange = tuple[float, float]  # the values of a deep image that are black and white

MAX_PIXELS = 80_000_000
# Chosen by content, not by name. Leaving out the rest keeps Pillow from starting Ghostscript for an EPS file.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")
SUFFIXES = frozenset(
    ".jpg .jpeg .jpe .jfif .mpo .png .webp .bmp .gif .tif .tiff .ppm .pgm .pbm .avif".split()  # noqa: SIM905
)
_TURNS = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}
_BARE_PNG = struct.Struct(">16sII5s4xI4s")

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # `open_image` refuses these itself


class UnreadableImageError(ValueError):
    """The message says why, without the file's name."""


def open_image(data: bytes) -> Image.Image:
    """Decode `data` as it is stored."""
    try:
        image = Image.open(io.BytesIO(data), formats=FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        image.load()
    except Image.DecompressionBombError as error:
        raise UnreadableImageError(f"more than the limit of {MAX_PIXELS:,} pixels") from error
    except Image.UnidentifiedImageError as error:
        raise UnreadableImageError(_why_unknown(data)) from error
    except Exception as error:  # Pillow's decoders raise many types on damaged input
        raise UnreadableImageError(str(error) or type(error).__name__) from error
    return image


def upright_rgb(image: Image.Image, pixel_range: PixelRange | None = None) -> Image.Image:
    """Apply EXIF rotation, scale deep images to 8 bits, and lay transparent ones over white."""
    if (turn := _TURNS.get(_orientation(image))) is not None:
        image = image.transpose(Image.Transpose[turn])  # `exif_transpose` rewrites the metadata, and fails on odd tags
    if is_deep(image):
        image = _to_eight_bits(image, pixel_range or usual_range(image))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def decode(data: bytes, pixel_range: PixelRange | None = None) -> Image.Image:
    """`pixel_range` is a model's. A shard's images need none: `prepare` has scaled those that would come out wrong."""
    return _bare_png(data) or upright_rgb(open_image(data), pixel_range)


def _bare_png(data: bytes) -> Image.Image | None:
    """Decode a PNG that is only a header and one block of 8-bit RGB, or return None for any other file.

    For small images, parsing costs more than inflating.
    """
    if len(data) < _BARE_PNG.size:
        return None
    start, width, height, kind, length, chunk = _BARE_PNG.unpack_from(data)
    is_bare = (start, kind, chunk) == (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", b"\x08\x02\0\0\0", b"IDAT")
    if not is_bare or len(data) != _BARE_PNG.size + length + 16 or not 0 < width * height <= MAX_PIXELS:
        return None
    try:
        return Image.frombytes("RGB", (width, height), data[_BARE_PNG.size : -16], "zip", "RGB")
    except ValueError:
        return None  # the ordinary path says what is wrong


def _orientation(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # broken metadata does not make the pixels unusable
        return 1


def is_deep(image: Image.Image) -> bool:
    """Tell whether an image has more than 8 bits. Pillow keeps those only for grey images."""
    return image.mode.startswith("I") or image.mode == "F"


def deep_values(image: Image.Image) -> np.ndarray:
    """Return a deep image's values, with 0 for those that are not finite."""
    return np.nan_to_num(np.asarray(image, dtype=np.float32), posinf=0, neginf=0)


def usual_range(image: Image.Image) -> PixelRange:
    """Guess one deep image's range: the smallest usual one that holds it, bar an overshoot."""
    usual = {"F": (1, 255, 65535), "I": (65535,) if image.format == "PPM" else (255, 65535)}.get(image.mode, (65535,))
    peak = float(deep_values(image).max())
    return 0.0, float(next((limit for limit in usual if peak <= 1.5 * limit), peak))


def _to_eight_bits(image: Image.Image, pixel_range: PixelRange) -> Image.Image:
    black, white = pixel_range
    values = np.nan_to_num(np.asarray(image, dtype=np.float32)).clip(black, white) - black
    return Image.fromarray(np.rint(values * (255 / (white - black))).astype(np.uint8))


def _why_unknown(data: bytes) -> str:
    if not data:
        return "the file is empty"
    with contextlib.suppress(Exception):  # whatever is wrong with it, it is then no TIFF that we can describe
        tags = TiffImagePlugin.ImageFileDirectory_v2(data[: 16 if data[2] == 43 else 8])
        stream = io.BytesIO(data)
        stream.seek(tags.next)
        tags.load(stream)
        bands = tags.get(TiffImagePlugin.SAMPLESPERPIXEL, 1)
        bits = tags[TiffImagePlugin.BITSPERSAMPLE][0]
        return f"a TIFF with {bands} band(s) of {bits} bits, which cannot be read; save it as grey, or as 8-bit RGB"
    return "not an image in a known format"
