"""`Preprocessing` as steps of an ONNX graph. It follows Pillow's arithmetic, and so gives the very same pixels.

A picture is a (height, width, bands) tensor: uint8, or float32 at full depth.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from couplformer import tiling
from couplformer.errors import check_choice
from couplformer.onnx_graph import Value, constant, count_to, either, integers, op, stacked
from couplformer.preprocessing import LUMA, Preprocessing

SLIVER = 64  # of a picture that would grow to this many frames, only the part that is kept is resampled
SUPPORTS = {"bilinear": 1, "bicubic": 2}  # how many pixels a filter reaches to each side
FIXED_POINT = 1 << 22  # for 8-bit pictures, Pillow rounds the weights to multiples of its inverse


class Axis(NamedTuple):
    """The picture from `start` to `stop` becomes `length` pixels, of which those at `kept` are wanted."""

    start: Value
    stop: Value
    length: Value
    kept: Value


def frame(pixels: Value, preprocessing: Preprocessing) -> Value:
    """Do as `Preprocessing.frame` does, for any fit but a detector's."""
    sides = pixels.length(0), pixels.length(1)
    if preprocessing.fit == "whole":
        short_side = preprocessing.short_side
        return _scaled(pixels, short_side / op.Min(*sides), preprocessing) if short_side else pixels
    height, width = preprocessing.size
    if preprocessing.fit == "pad":
        fitted = _scaled(pixels, op.Min(height / sides[0], width / sides[1]), preprocessing)
        corner = [op.Floor((side - fitted.length(axis)) / 2) for axis, side in enumerate(preprocessing.size)]
        fill = np.resize(
            preprocessing.levels[0] if preprocessing.depth else preprocessing.fill, bands_of(preprocessing)
        )
        return _pasted(fitted, corner, fill, preprocessing)
    return _cropped(pixels, preprocessing)


def lengths_within(pixels: Value, preprocessing: Preprocessing) -> list[Value]:
    """Return the height and width to which the fit `within` resizes a picture."""
    sides = pixels.length(0), pixels.length(1)
    short, long = sorted(preprocessing.size)
    scale = preprocessing.scale or op.Min(short / op.Min(*sides), long / op.Max(*sides))
    return [op.Round(side * scale).at_least(1) for side in sides]


def normalised(framed: Value, preprocessing: Preprocessing) -> Value:
    """Turn a framed picture into a model's batch of one."""
    pixels = framed.to(np.float32)
    if preprocessing.depth:
        mean, std = preprocessing.levels
    else:
        pixels = pixels / 255
        mean, std = np.array([preprocessing.mean, preprocessing.std])
    if preprocessing.channels == 1 and bands_of(preprocessing) == 3:
        pixels = pixels @ np.array(LUMA)[:, None]
    return op.Unsqueeze(op.Transpose((pixels - mean) / std, perm=[2, 0, 1]), [0])


def spans(length: Value, tile: int, overlap: int | None = None) -> Value:
    """Do as `tiling.spans` does. Each row holds the four numbers of a `Span`."""
    step = tiling.spans(3 * tile, tile, overlap)[1].start
    last = (op.Ceil((length - tile) / tiling.GRID) * tiling.GRID).at_least(0)
    starts = (count_to(op.Ceil(last / step) + 1) * step).at_most(last)
    seams = op.Floor((starts.part(0, -1) + starts.part(1, starts.length()) + tile) / 2)
    kept = op.Concat([0.0], seams, axis=0), op.Concat(seams, length.column(), axis=0)
    return op.Concat(*(one.column() for one in (starts, (starts + tile).at_most(length), *kept)), axis=1)


def bands_of(preprocessing: Preprocessing) -> int:
    return preprocessing.bands if preprocessing.depth and preprocessing.bands else 3


def _scaled(pixels: Value, scale: Value, preprocessing: Preprocessing) -> Value:
    """Resize the whole picture, keeping its aspect ratio."""
    axes = []
    for side in (pixels.length(0), pixels.length(1)):
        length = op.Round(side * scale).at_least(1)
        axes.append(Axis(constant(0.0), side, length, count_to(length)))
    return resized(pixels, axes[0], axes[1], preprocessing)


def _cropped(pixels: Value, preprocessing: Preprocessing) -> Value:
    """Frame a picture for the fits `crop` and `squash`."""
    sides = pixels.length(0), pixels.length(1)
    least = [constant(float(math.floor(side / preprocessing.crop_pct))) for side in preprocessing.size]
    lengths = least
    if preprocessing.fit == "crop":
        lengths = [least[axis].at_least(op.Floor(least[1 - axis] * sides[axis] / sides[1 - axis])) for axis in (0, 1)]
    is_sliver = lengths[0] * lengths[1] > SLIVER * math.prod(preprocessing.size)
    axes, corner = [], []
    for side, length, wanted in zip(sides, lengths, preprocessing.size, strict=True):
        first = op.Round((length - wanted) / 2)  # negative under a `crop_pct` above 1, which leaves a black border
        corner.append((0 - first).at_least(0))
        places = count_to(length.at_most(wanted))
        of_all = Axis(constant(0.0), side, length, first.at_least(0) + places)
        of_box = Axis(first * (side / length), (first + wanted) * (side / length), constant(float(wanted)), places)
        axes.append(Axis(*(op.Where(is_sliver, *pair) for pair in zip(of_box, of_all, strict=True))))
    return _pasted(resized(pixels, axes[0], axes[1], preprocessing), corner, 0, preprocessing)


def _pasted(picture: Value, corner: list[Value], fill: Any, preprocessing: Preprocessing) -> Value:
    """Put a picture on a canvas of the model's size."""
    after = [side - corner[axis] - picture.length(axis) for axis, side in enumerate(preprocessing.size)]
    canvas = op.Pad(picture.to(np.float32) - fill, integers(*corner, 0, *after, 0)) + fill
    # A constant shape lets the runtime work out the network's own shapes once, as it loads the file.
    return op.Reshape(canvas, [*preprocessing.size, bands_of(preprocessing)])


def resized(pixels: Value, down: Axis, across: Axis, preprocessing: Preprocessing) -> Value:
    """Pillow resizes one axis after the other, and rounds in between. So their order matters."""
    check_choice("for export, the interpolation", preprocessing.interpolation, tuple(SUPPORTS))
    is_tall = pixels.length(0) - down.length > (2 * (pixels.length(1) - across.length)).at_least(0)
    taps = []
    for number, axis in enumerate((down, across)):
        sources, weights = _taps(axis, pixels.length(number), preprocessing)
        first, last = op.ReduceMin(sources, keepdims=0), op.ReduceMax(sources, keepdims=0)
        pixels = pixels.part(first, last + 1, number)  # or each tile would cost as much as the whole picture
        taps.append((sources - first, weights))

    def vertical(picture: Value) -> Value:
        return _resampled(picture, *taps[0], preprocessing)

    def horizontal(picture: Value) -> Value:
        turned = _resampled(op.Transpose(picture, perm=[1, 0, 2]), *taps[1], preprocessing)
        return op.Transpose(turned, perm=[1, 0, 2])

    return either(is_tall, lambda: horizontal(vertical(pixels)), lambda: vertical(horizontal(pixels)))


def _resampled(picture: Value, sources: Value, weights: Value, preprocessing: Preprocessing) -> Value:
    """Resize the first axis row by row, so that a huge picture is never held as floats."""
    rows = op.Flatten(picture, axis=1)

    def new_row(sources: Value, weights: Value) -> list[Value]:
        row = weights @ rows[sources].to(np.float64)
        return [row.to(np.float32) if preprocessing.depth else op.Clip(row + 0.5, 0.0, 255.0).to(np.uint8)]

    [new_rows] = stacked(new_row, sources, weights)
    return op.Reshape(new_rows, integers(-1, picture.length(1), bands_of(preprocessing)))


def _taps(axis: Axis, side: Value, preprocessing: Preprocessing) -> tuple[Value, Value]:
    """For each new pixel, list the old pixels that it is made of, and their weights."""
    start, stop = axis.start.to(np.float32), axis.stop.to(np.float32)  # as Pillow keeps a box
    scale = (stop - start).to(np.float64) / axis.length
    stretch = scale.at_least(1)  # of the filter; this is the antialiasing
    reach = SUPPORTS[preprocessing.interpolation] * stretch
    centres = (start.to(np.float64) + (axis.kept + 0.5) * scale).column()
    sources = op.Floor(centres - reach + 0.5).at_least(0) + count_to(2 * op.Ceil(reach) + 1)
    x = op.Abs((sources - centres + 0.5) * (1 / stretch))
    if preprocessing.interpolation == "bilinear":
        weights = (1 - x).at_least(0)
    else:
        weights = op.Where(x < 1, (1.5 * x - 2.5) * x * x + 1, (((x - 5) * x + 8) * x - 4) * -0.5)
    weights = op.Where(sources < op.Floor(centres + reach + 0.5).at_most(side), weights, 0.0)
    weights = weights / op.ReduceSum(weights, [1])
    if not preprocessing.depth:
        weights = op.Sign(weights) * op.Floor(op.Abs(weights) * FIXED_POINT + 0.5) / FIXED_POINT
    return sources.at_most(side - 1), weights
