"""One scale for all of a set's deep images: those of 16 or 32 bits, or of floats."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
from PIL import Image

from data_prep import depth
from data_prep.images import PixelRange, deep_values_and_gaps, is_deep, range_holding, usual_range
from data_prep.manifest import Manifest

OVERSHOOT = 1.1  # values may pass a usual range's end by this factor, as those of a resampled image do
FLATTEST = 0.02  # a set whose spread is below this share of the grey range, near black or white, shows nothing


@dataclass
class PixelFacts:
    """What some images' pixels hold. The fields are plain values, so that they can be stored as JSON."""

    lowest: float = math.inf
    float_peaks: list[float] = field(default_factory=list)  # each image's largest value
    integer_peaks: list[float] = field(default_factory=list)
    ranges_used: list[list[float]] = field(default_factory=list)
    never_opaque: list[str] = field(default_factory=list)  # the names of the images with no opaque pixel
    cut: list[str] = field(default_factory=list)  # and of those that hold more than their 8-bit picture
    moments: list[list[float]] = field(default_factory=list)  # of each channel, at full depth

    def add(self, name: str, image: Image.Image, asked: PixelRange | None) -> None:
        if is_deep(image):
            values, gaps = deep_values_and_gaps(image)
            values = values if gaps is None else values[~gaps]
            if values.size:
                self.lowest = min(self.lowest, float(values.min()))
                (self.float_peaks if image.mode == "F" else self.integer_peaks).append(float(values.max()))
            if (used := list(asked or usual_range(image))) not in self.ranges_used:
                self.ranges_used.append(used)
        elif image.mode in ("RGBA", "LA") and image.getchannel("A").getextrema()[1] != 255:
            self.never_opaque.append(name)

    def add_bands(self, bands: np.ndarray, gaps: np.ndarray | None) -> None:
        """Note an image that is kept at full depth. Its set's range only gives the values a unit."""
        planes = list(np.moveaxis(bands, 2, 0))
        if gaps is not None:
            planes = [plane[~gaps[..., channel]] for channel, plane in enumerate(planes)]
        self.moments = depth.pooled([depth.moments(planes), *([self.moments] if self.moments else [])])
        if not (planes := [plane for plane in planes if plane.size]):
            return
        peak = float(max(plane.max() for plane in planes))
        self.lowest = min(self.lowest, *(float(plane.min()) for plane in planes))
        (self.float_peaks if bands.dtype.kind == "f" else self.integer_peaks).append(peak)
        usual = (65535,) if bands.dtype == np.uint16 else (1, 255, 65535) if bands.dtype.kind == "f" else (255, 65535)
        if (used := list(range_holding(peak, usual))) not in self.ranges_used:
            self.ranges_used.append(used)

    def fits(self, pixel_range: PixelRange) -> bool:
        """Tell whether all the deep images were scaled from `pixel_range`."""
        return all(tuple(used) == pixel_range for used in self.ranges_used)


def range_of_set(all_facts: Iterable[PixelFacts]) -> PixelRange | None:
    """Choose the values that are black and white in a set, or None if it needs no range.

    That is so without deep images, and for floats up to 1 beside full 16-bit images: each type then has its own.
    """
    deep = [facts for facts in all_facts if facts.ranges_used]
    if not deep:
        return None
    lowest = min(facts.lowest for facts in deep)
    floats = [peak for facts in deep for peak in facts.float_peaks]
    integers = [peak for facts in deep for peak in facts.integer_peaks]
    highest = max(floats + integers, default=0.0)
    if lowest < -(OVERSHOOT - 1) * abs(highest):
        return lowest, max(highest, lowest + 1e-6 * abs(lowest))
    whites = {white for facts in deep for _, white in facts.ranges_used}
    if whites == {1, 65535} and integers and floats and max(floats) <= OVERSHOOT and highest > 65535 / 4:
        return None
    white = max(whites)
    # Cameras put 10, 12 or 14 bits into 16. A set in a smaller usual range may just be dark.
    least_share = 1 / 4 if white == 65535 else 1 / 16
    if highest <= 0 or least_share * white < highest <= OVERSHOOT * white:
        return 0.0, white
    if floats:
        return 0.0, highest
    return 0.0, float(2 ** int(highest).bit_length() - 1)


def shared_range(all_facts: list[PixelFacts]) -> list[float] | None:
    """Return the range that all the deep images were scaled from, if there is one."""
    used = {tuple(used) for facts in all_facts for used in facts.ranges_used}
    return list(used.pop()) if len(used) == 1 else None


def doubts(all_facts: list[PixelFacts], manifest: Manifest) -> list[str]:
    """Word the signs that a set does not look as its owner expects."""
    count = sum(manifest.splits.values())
    mean = manifest.mean
    found = []
    if names := [name for facts in all_facts for name in facts.cut]:
        found.append(
            f"{len(names)} of the {count} images, such as {names[0]!r}, hold more than 8-bit RGB, and are cut to that. "
            "Full depth needs images that are all alike, and is not for detection; to insist, pass --depth full."
        )
    if manifest.pixel_range:
        black, white = manifest.pixel_range
        peaks = [peak for facts in all_facts for peak in (*facts.float_peaks, *facts.integer_peaks)]
        if dark := sum(peak < black + FLATTEST * (white - black) for peak in peaks):
            found.append(
                f"{dark} of the {count} images are black on the set's scale from {black:g} to {white:g}. If they are "
                "in other units than the rest, convert them; if the scale is wrong, give --pixel-range BLACK WHITE."
            )
    if names := [name for facts in all_facts for name in facts.never_opaque]:
        found.append(
            f"{len(names)} of the {count} images, such as {names[0]!r}, have an alpha band that is nowhere opaque, so "
            "they fade towards white. If that band holds something else, such as infrared, pass --depth full."
        )
    if not manifest.depth and max(manifest.std) < FLATTEST and (max(mean) < 0.1 or min(mean) > 0.9):
        remedy = (
            "A few extreme values may have set the scale; give --pixel-range BLACK WHITE."
            if manifest.pixel_range
            else "Of a 16-bit colour image, only the upper 8 bits are read; try --depth full."
        )
        found.append(f"The images are almost wholly {'black' if max(mean) < 0.1 else 'white'}. {remedy}")
    return found
