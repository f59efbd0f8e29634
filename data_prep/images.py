"""Bytes to an upright RGB picture, or to all of an image's values. Training, `predict` and MLflow's models decode here.

MLflow's models carry a copy of this file, so it imports nothing from the project.
"""

import contextlib
import functools
import io
import logging
import math
import struct
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import ExifTags, Image, TiffImagePlugin

PixelRange = tuple[float, float]  # the values of a deep image that are black and white
Picture = Image.Image | np.ndarray  # 8-bit RGB, or at full depth a (height, width, channels) array

MAX_PIXELS = 80_000_000
MAX_CHANNELS = 16
MAX_DECODED_BYTES = 1 << 30  # at four bytes a value or more, as a model gets them
GDAL_NO_DATA = 42113  # a TIFF's tag
USUAL_NO_DATA = (-9999, -32767, -32768, -99999, -999999, -(2**31) + 1, -(2**31), 1e20)
LONE_NO_DATA = -999  # a CT scan has it as a real value, but then also others near it
LARGEST_VALUE = 1e30  # beyond it lie the least and the greatest float, which also stand for no data
OTHER_DEPTH = "it has another depth than the rest of the data"
# Chosen by content, not by name. Leaving out the rest keeps Pillow from starting Ghostscript for an EPS file.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")
SUFFIXES = frozenset(
    ".jpg .jpeg .jpe .jfif .mpo .png .webp .bmp .gif .tif .tiff .ppm .pgm .pbm .avif .npy".split()  # noqa: SIM905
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
_PNG_BITS = 24  # the offset of the bit depth, in the header that every PNG starts with
_STARTS = {b"\x93NUMPY": "npy", b"\x89PNG": "png", b"P5": "pgm", b"P2": "pgm"}
_STARTS |= dict.fromkeys((b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"), "tif")
_FULL_DEPTH_ONLY = "which cannot be read as a picture; only a set or a model at full depth takes it"

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # `open_image` refuses these itself
logging.getLogger("tifffile").addFilter(lambda record: "GDAL_NODATA" not in record.getMessage())  # we read that tag


class UnreadableImageError(ValueError):
    """The message says why, without the file's name."""


def open_image(data: bytes) -> Image.Image:
    """Decode `data` as it is stored."""
    if band_suffix(data) == "npy":
        return as_image(_stored_bands(data)[0])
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
    turn = _TURNS.get(_orientation(image))
    if is_deep(image):
        image = _to_eight_bits(image, pixel_range or usual_range(image))
    if turn is not None:
        image = image.transpose(Image.Transpose[turn])  # `exif_transpose` rewrites the metadata, and fails on odd tags
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def decode(data: bytes, pixel_range: PixelRange | None = None) -> Image.Image:
    """`pixel_range` is a model's. A shard's images need none: `prepare` has scaled those that would come out wrong."""
    return bare_png(data) or upright_rgb(open_image(data), pixel_range)


def decoder(
    pixel_range: PixelRange | None = None, bands: int | None = None, depth: str | None = None
) -> Callable[[bytes], Picture]:
    """Return the function that decodes files for a model or a set. Those at full depth have `bands` and a `depth`."""
    if bands and depth:
        return functools.partial(decode_bands, channels=bands, kind=depth, pixel_range=pixel_range)
    return functools.partial(decode, pixel_range=pixel_range)


def decode_bands(data: bytes, channels: int, kind: str, pixel_range: PixelRange | None = None) -> np.ndarray:
    return checked_bands(read_bands(data, pixel_range), channels, kind)


def checked_bands(bands: np.ndarray, channels: int, kind: str) -> np.ndarray:
    """Refuse values that are in other units than a set's or a model's, or that have other channels."""
    if (bands.shape[2], kind_of(bands)) != (channels, kind):
        raise UnreadableImageError(
            f"{OTHER_DEPTH}: {bands.shape[2]} channel(s) of {kind_of(bands)} values, and not {channels} of {kind} ones"
        )
    return bands


def kind_of(values: np.ndarray) -> str:
    if values.dtype.kind == "f":
        return "float"
    return "8-bit" if values.dtype.itemsize == 1 else "integer"


def band_suffix(data: bytes) -> str | None:
    """Name the format of a file, if that format can hold more than a photograph."""
    return next((suffix for start, suffix in _STARTS.items() if data.startswith(start)), None)


def read_bands(data: bytes, pixel_range: PixelRange | None = None) -> np.ndarray:
    """Decode all of an image's values, as they are stored: with no rotation, and with alpha as a channel."""
    return bands_and_gaps(data, pixel_range)[0]


def bands_and_gaps(data: bytes, pixel_range: PixelRange | None = None) -> tuple[np.ndarray, np.ndarray | None]:
    """Return an image's values, with 0 where it has no data, and a flag for each such place if there is one."""
    return _filled(*_stored_bands(data), pixel_range)


def as_bands(values: np.ndarray, channel_axis: int | None = None, pixel_range: PixelRange | None = None) -> np.ndarray:
    """Arrange an array as (height, width, channels), with 0 where it has no data."""
    return _filled(_arranged(values, channel_axis), None, pixel_range)[0]


def _filled(values: np.ndarray, tag: Any, pixel_range: PixelRange | None) -> tuple[np.ndarray, np.ndarray | None]:
    """Put 0 for what is not finite, for the value in GDAL's `tag`, and for the values that programs use without one."""
    try:
        tagged = [float(tag.replace(",", "."))]
    except (AttributeError, ValueError):
        tagged = []
    if not tagged and values.min() > LONE_NO_DATA and values.max() < max(USUAL_NO_DATA):
        return values, None
    gaps = ~((values > -LARGEST_VALUE) & (values < LARGEST_VALUE))
    for marker in (*tagged, *USUAL_NO_DATA):
        if abs(marker) < LARGEST_VALUE:
            gaps |= values == float(marker)
    if (lone := values == float(LONE_NO_DATA)).any() and not (values[~(gaps | lone)] < LONE_NO_DATA / 10).any():
        gaps |= lone
    if pixel_range and pixel_range[0] < 0:  # a range that begins at such a value is of data that took it for real
        gaps &= values != float(pixel_range[0])
    return (np.where(gaps, values.dtype.type(0), values), gaps) if gaps.any() else (values, None)


def _stored_bands(data: bytes) -> tuple[np.ndarray, Any]:
    """Return an image's values, and its no-data tag."""
    suffix = band_suffix(data)
    try:
        if suffix == "npy":
            return _arranged(np.load(io.BytesIO(data), allow_pickle=False), None), None
        if suffix == "tif":
            return _tiff_bands(data)
        image = open_image(data)  # which also checks a PNG's size
        if suffix == "png" and data[_PNG_BITS] == 16:
            import imagecodecs  # Pillow keeps only the upper 8 bits of colour

            return _arranged(imagecodecs.png_decode(data), 2), None
        return _arranged(np.asarray(image.convert("RGB") if image.mode == "P" else image), 2), None
    except UnreadableImageError:
        raise
    except Exception as error:  # the decoders raise many types on damaged input
        raise UnreadableImageError(str(error) or type(error).__name__) from error


def _arranged(values: np.ndarray, channel_axis: int | None) -> np.ndarray:
    if values.dtype.kind not in "buif":
        raise UnreadableImageError(f"an array of {values.dtype}, not of real numbers")
    channel_axis = _channel_axis(values.shape, channel_axis)
    _check_bytes(values.shape, values.dtype)
    values = values[..., None] if values.ndim == 2 else np.moveaxis(values, channel_axis, 2)
    if values.dtype.kind == "b":
        return values.astype(np.uint8) * 255
    if values.dtype.kind == "f":
        with np.errstate(over="ignore"):  # the least float64 becomes infinite, and so no data
            return values.astype(np.float32)
    return values.astype(values.dtype.newbyteorder("="), copy=False)


def _check_bytes(shape: tuple[int, ...], dtype: np.dtype) -> None:
    if (size := math.prod(shape) * max(4, dtype.itemsize)) > MAX_DECODED_BYTES:
        raise UnreadableImageError(
            f"its {' x '.join(map(str, shape))} values need {size / 2**30:.1f} GiB, past the limit of "
            f"{MAX_DECODED_BYTES >> 30} GiB; cut it into tiles"
        )


def _channel_axis(shape: tuple[int, ...], known: int | None) -> int:
    """Check an image's shape. Where a file does not say, the channels are the shorter of the first and last axes."""
    if len(shape) not in (2, 3) or 0 in shape:
        raise UnreadableImageError(f"its shape is {shape}; an image has a height, a width and perhaps channels")
    is_rgb = shape[-1] == 3  # even if it is only one or two pixels high
    axis = known if known is not None else 0 if shape[0] < shape[-1] and not is_rgb else 2
    channels = shape[axis] if len(shape) == 3 else 1
    if channels > MAX_CHANNELS:
        raise UnreadableImageError(f"its shape is {shape}, past the limit of {MAX_CHANNELS} channels")
    if math.prod(shape) > MAX_PIXELS * channels:
        raise UnreadableImageError(f"more than the limit of {MAX_PIXELS:,} pixels")
    return axis


def _tiff_bands(data: bytes) -> tuple[np.ndarray, Any]:
    import tifffile

    with tifffile.TiffFile(io.BytesIO(data)) as file:
        if file.pages.first.photometric == tifffile.PHOTOMETRIC.PALETTE:
            return np.asarray(decode(data)), None
        series = file.series[0]
        # tifffile's own writer leaves only the array's shape, and may call any axis the samples.
        named = [] if file.is_shaped else [series.axes.index(letter) for letter in "SC" if letter in series.axes]
        axis = _channel_axis(series.shape, named[0] if named else None)
        for shape in (series.shape, series.keyframe.chunks):  # a tile may be larger than its image
            _check_bytes(shape, series.dtype)
        return _arranged(series.asarray(), axis), series.keyframe.tags.valueof(GDAL_NO_DATA)


def as_image(bands: np.ndarray) -> Image.Image:
    if bands.shape[2] == 1:
        plane = bands[..., 0]
        return Image.fromarray(plane if plane.dtype in (np.uint8, np.uint16, np.int32) else plane.astype(np.float32))
    if bands.shape[2] == 3 and bands.dtype == np.uint8:
        return Image.fromarray(bands)
    raise UnreadableImageError(f"an array with {bands.shape[2]} channels of {bands.dtype}, {_FULL_DEPTH_ONLY}")


def is_cut(data: bytes, image: Image.Image) -> bool:
    """Tell whether a file holds more bits, bands or pages than its RGB picture does."""
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        bits = image.tag_v2.get(TiffImagePlugin.BITSPERSAMPLE, (8,))
        return max(bits) > 8 or len(bits) > len(image.getbands()) or image.is_animated
    return is_deep(image) or (image.format == "PNG" and data[_PNG_BITS] == 16)


def bare_png(data: bytes) -> Image.Image | None:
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


def deep_values(image: Image.Image, pixel_range: PixelRange | None = None) -> np.ndarray:
    """Return a deep image's values, with 0 where it has no data."""
    return deep_values_and_gaps(image, pixel_range)[0].astype(np.float32)


def deep_values_and_gaps(
    image: Image.Image, pixel_range: PixelRange | None = None
) -> tuple[np.ndarray, np.ndarray | None]:
    tag = image.tag_v2.get(GDAL_NO_DATA) if isinstance(image, TiffImagePlugin.TiffImageFile) else None
    return _filled(np.asarray(image), tag, pixel_range)


def usual_range(image: Image.Image) -> PixelRange:
    """Guess one deep image's range: the smallest usual one that holds it, bar an overshoot."""
    usual = {"F": (1, 255, 65535), "I": (65535,) if image.format == "PPM" else (255, 65535)}.get(image.mode, (65535,))
    return range_holding(float(deep_values(image).max()), usual)


def range_holding(peak: float, usual: tuple[int, ...]) -> PixelRange:
    return 0.0, float(next((limit for limit in usual if peak <= 1.5 * limit), peak))


def _to_eight_bits(image: Image.Image, pixel_range: PixelRange) -> Image.Image:
    black, white = pixel_range
    values = np.where(np.isposinf(np.asarray(image)), white, deep_values(image, pixel_range)).clip(black, white) - black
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
        return f"a TIFF with {bands} band(s) of {bits} bits, {_FULL_DEPTH_ONLY}"
    return "not an image in a known format"
