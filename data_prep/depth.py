"""Which sets are kept at full depth, and what their images must have in common."""

import io
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from PIL import Image

from data_prep.images import UnreadableImageError, band_suffix, bands_and_gaps, checked_bands, kind_of, read_bands

CHOICES = ("auto", "full", "8")
ALPHA_EXTREMES = 0.9  # a true alpha band is wholly clear or wholly opaque in at least this share of its pixels


class Depth(NamedTuple):
    channels: int
    kind: str  # `images.kind_of` the values

    @classmethod
    def of(cls, bands: np.ndarray) -> "Depth":
        return cls(bands.shape[2], kind_of(bands))

    @property
    def has_picture(self) -> bool:
        """Whether such an image can also be read as 8-bit RGB."""
        return self.channels in (1, 3)

    def __str__(self) -> str:
        return f"{self.channels} channel(s) of {self.kind} values"


def depth_of_set(files: Iterable[bytes], is_asked: bool) -> Depth | None:
    """Look at some of a set's images, and return the depth to keep, or None for 8-bit RGB.

    Unless it is asked for, a set that mixes photographs and deep pictures is not kept: its values have no one unit.
    """
    found: Counter[Depth | None] = Counter()
    for data in files:
        try:
            found[Depth.of(read_bands(data)) if is_asked else _depth_unless_photograph(data)] += 1
        except UnreadableImageError:
            continue  # it is reported with the other unreadable files
    usual = found.most_common(1)[0][0] if found else None
    is_mixed = len(found) > 1 and usual is not None and usual.has_picture
    return None if is_mixed and not is_asked else usual


def _depth_unless_photograph(data: bytes) -> Depth | None:
    suffix = band_suffix(data)
    if suffix is None:
        return None
    bands = read_bands(data)
    depth = Depth.of(bands)
    if bands.dtype != np.uint8:
        return depth
    if depth.has_picture or suffix == "png":
        return None
    # Programs often mark a TIFF's fourth band as alpha when it is infrared.
    has_alpha = depth.channels in (2, 4) and np.isin(bands[..., -1], (0, 255)).mean() >= ALPHA_EXTREMES
    return None if suffix == "tif" and (has_alpha or _is_cmyk(data)) else depth


def _is_cmyk(data: bytes) -> bool:
    import tifffile

    return tifffile.TiffFile(io.BytesIO(data)).pages.first.photometric == tifffile.PHOTOMETRIC.SEPARATED


class StoredBands(NamedTuple):
    data: bytes
    suffix: str
    bands: np.ndarray  # the values that `data` holds
    gaps: np.ndarray | None  # a flag for each value that stands for no data
    size: tuple[int, int]  # before any resizing


def stored_bands(data: bytes, depth: Depth, resize: int | None) -> StoredBands:
    bands, gaps = bands_and_gaps(data)
    height, width = checked_bands(bands, *depth).shape[:2]
    suffix = band_suffix(data)
    if resize and min(height, width) > resize:
        scale = resize / min(height, width)
        bands = _resized(bands, scale)
        gaps = None if gaps is None else _resized(gaps.astype(np.float32), scale) > 0
        suffix = None
    if suffix in ("npy", "png", "tif"):
        return StoredBands(data, suffix, bands, gaps, (width, height))
    buffer = io.BytesIO()
    np.save(buffer, bands)
    return StoredBands(buffer.getvalue(), "npy", bands, gaps, (width, height))


def _resized(bands: np.ndarray, scale: float) -> np.ndarray:
    height, width = (max(1, round(side * scale)) for side in bands.shape[:2])
    planes = (Image.fromarray(plane.astype(np.float32)) for plane in np.moveaxis(bands, 2, 0))
    # Unlike Lanczos, this filter never overshoots the range of the values' type.
    resized = np.stack([np.asarray(plane.resize((width, height), Image.Resampling.BILINEAR)) for plane in planes], 2)
    return (resized if bands.dtype.kind == "f" else np.rint(resized)).astype(bands.dtype)


def moments(planes: list[np.ndarray]) -> list[list[float]]:
    """Return each channel's count of values, mean and variance."""
    return [
        [plane.size, float(plane.mean(dtype=np.float64)), float(plane.var(dtype=np.float64))] if plane.size else [0] * 3
        for plane in planes
    ]


def pooled(all_moments: list[list[list[float]]]) -> list[list[float]]:
    """Join the `moments` of several images into those of all their pixels."""
    counts, means, variances = np.moveaxis(np.array(all_moments), 2, 0)
    weights = np.where(counts.sum(0) > 0, counts, 1)  # a channel may have no data at all
    mean = np.average(means, 0, weights)
    variance = np.average(variances + (means - mean) ** 2, 0, weights)
    return np.stack([counts.sum(0), mean, variance], 1).tolist()
