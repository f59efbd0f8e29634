"""From an image's pixels to its objects inside an ONNX file, tile by tile as in `tiles.py`."""

import math
from typing import Any

import numpy as np
import onnx
from onnxruntime import InferenceSession
from pycocotools import mask as rle
from torch import nn

from couplformer import onnx_pixels, onnx_preprocessing
from couplformer.onnx_graph import Value, constant, count_to, descending, either, inserted, joined, op, stacked
from couplformer.prediction.predictor import Predictor
from couplformer.preprocessing import Picture, size_of
from couplformer.saved import ModelConfig
from couplformer.tasks.detection.centres import SAME_OBJECT
from couplformer.tasks.detection.tiles import SEAM_SLACK

TYPES = (np.float32, np.int64, np.float32, np.float32)  # of the network's boxes, labels, scores and masks
ANY_LENGTH = 1 << 30  # the tile of a detector that takes each image in one pass
# Proposals compete by score, so where two scores are equal to within rounding, either runtime may keep either.
SHARE_COMPARED = 0.75


class ObjectsFromPixels(onnx_pixels.PixelForm):
    options = ("min_score",)

    def outputs(self, config: ModelConfig, network: onnx.GraphProto) -> onnx_pixels.Outputs:
        outputs: onnx_pixels.Outputs = {
            "labels": (str, ["objects"]),
            "scores": (np.float32, ["objects"]),
            "boxes": (np.float32, ["objects", 4]),
        }
        if len(network.output) == len(TYPES):
            outputs["masks"] = (bool, ["objects", "rows", "columns"])
        return outputs

    def answer(self, config: ModelConfig, network: onnx.GraphProto, pixels: Value, *options: Value) -> list[Value]:
        preprocessing = config.preprocessing
        overlap = preprocessing.overlap or 0
        sides = pixels.length(0), pixels.length(1)
        lengths = onnx_preprocessing.lengths_within(pixels, preprocessing)
        steps = [side / length for side, length in zip(sides, lengths, strict=True)]

        def axis(number: int, span: Value) -> onnx_preprocessing.Axis:
            start, stop = span[0] * steps[number], (span[1] * steps[number]).at_most(sides[number])
            return onnx_preprocessing.Axis(start, stop, span[1] - span[0], count_to(span[1] - span[0]))

        def in_tile(down: Value, across: Value) -> list[Value]:
            tile = onnx_preprocessing.resized(pixels, axis(0, down), axis(1, across), preprocessing)
            boxes, *others = inserted(network, onnx_preprocessing.normalised(tile, preprocessing), *options)
            boxes = boxes + _corners(across[0], down[0])
            is_kept = _answers_for(across, boxes, 0, overlap) & _answers_for(down, boxes, 1, overlap)
            return [part.where(is_kept) for part in (boxes, *others)]

        types = TYPES[: len(network.output)]
        downs, acrosses = (onnx_preprocessing.spans(one, preprocessing.tile or ANY_LENGTH, overlap) for one in lengths)
        found = joined(lambda down: joined(lambda across: in_tile(down, across), acrosses, types), downs, types)
        kept = _without_repeats(found[0], found[1], found[2], len(config.classes))
        corners, labels, scores, *masks = (part[kept] for part in found)
        corners = corners * _corners(steps[1], steps[0])
        starts, stops = corners.part(0, 2, axis=1), corners.part(2, 4, axis=1)
        pasted = [_pasted(part, corners, sides, steps) for part in masks]
        return [onnx_pixels.class_names(config, labels), scores, op.Concat(starts, stops - starts, axis=1), *pasted]

    def checked_sizes(self, config: ModelConfig) -> list[tuple[int, int]]:
        """Thin images cross the tiles' seams at little cost."""
        preprocessing = config.preprocessing
        if not (preprocessing.scale and preprocessing.tile):
            return [(53, 37), (preprocessing.size[0] + 1, 3 * preprocessing.size[1])]
        short, long = (math.ceil(side / preprocessing.scale) for side in (75, preprocessing.tile + 100))
        return [(short, short + 1), (short, long), (long, short)]

    def predictor(self, model: nn.Module) -> Predictor:
        """A trained detector sees nothing in a made-up picture, so its best guesses are let through."""
        return Predictor(model, device="cpu", min_score=0.0)

    def difference(self, session: InferenceSession, predictor: Predictor, picture: Picture) -> float:
        labels, scores, boxes, *masks = onnx_pixels.run(session, picture, min_score=0.0)
        width, height = size_of(picture)

        def row(label: str, score: float, box: Any, area: float) -> list[float]:
            place = np.divide(box, max(width, height))
            return [predictor.config.classes.index(label), score, *place, area / (width * height)]

        areas = np.count_nonzero(masks[0], (1, 2)) if masks else np.zeros(len(labels))
        objects = predictor(picture).objects
        expected = [row(one.label, one.score, one.box, rle.area(one.mask) if one.mask else 0) for one in objects]
        return distance(np.array(list(map(row, labels, scores, boxes, areas))), np.array(expected))


def distance(actual: np.ndarray, expected: np.ndarray) -> float:
    """Find the distance within which `SHARE_COMPARED` of all the objects have a counterpart in the other list."""
    if len(actual) == 0 or len(expected) == 0:
        return 0.0 if len(actual) == len(expected) else 1.0
    pairs = np.stack([np.abs(expected - row).max(axis=1) for row in actual])
    to_nearest = np.concatenate([pairs.min(axis=0), pairs.min(axis=1)])
    return float(np.quantile(to_nearest, SHARE_COMPARED, method="lower"))


def _corners(x: Value, y: Value) -> Value:
    """Make what shifts or scales both corners of a box."""
    return op.Concat(*(one.column() for one in (x, y, x, y)), axis=0).to(np.float32)


def _answers_for(span: Value, boxes: Value, coordinate: int, overlap: int) -> Value:
    """Tell for each box whether its centre lies in the part of an axis that a tile answers for."""
    centres = (op.Gather(boxes, coordinate, axis=1) + op.Gather(boxes, coordinate + 2, axis=1)).to(np.float64) / 2
    return (centres >= span[2] - SEAM_SLACK * overlap) & (centres <= span[3] + SEAM_SLACK * overlap)


def _without_repeats(boxes: Value, labels: Value, scores: Value, classes: int) -> Value:
    """List the places of the objects that no surer one of their class repeats, the surest first."""
    by_class = op.Where(op.Equal(np.arange(classes)[:, None], labels), scores, np.float32(-1))
    limits = [ANY_LENGTH], *np.array([[SAME_OBJECT], [-0.5]], np.float32)  # objects, overlap and score
    chosen = op.NonMaxSuppression(op.Unsqueeze(boxes, [0]), op.Unsqueeze(by_class, [0]), *limits)
    places = op.Gather(chosen, 2, axis=1)
    return places[descending(scores[places])]


def _pasted(masks: Value, corners: Value, sides: tuple[Value, Value], steps: list[Value]) -> Value:
    """Resample each mask to the image's pixels, from the one that holds its box's top left corner.

    Masks of the whole image would take gigabytes where a large image has many objects.
    """

    def pasted() -> Value:
        reaches = op.ReduceMax(corners.part(2, 4, axis=1) - corners.part(0, 2, axis=1), [0], keepdims=0).to(np.float64)

        def weights(box: Value, axis: int) -> Value:
            """Interpolate linearly from the mask's cells, which lie half a pixel of the network's beyond the box."""
            start, stop = box[1 - axis], box[3 - axis]
            places = op.Floor(start) + count_to(op.Ceil(reaches[1 - axis] + steps[axis] / 2) + 1)
            cells = masks.length(1 + axis)
            among_cells = (places + 0.5 - start - steps[axis] / 2) / (stop - start) * cells - 0.5
            nearness = (1 - op.Abs(among_cells.column() - count_to(cells))).at_least(0)
            return op.Where((places < sides[axis]).column(), nearness, 0.0).to(np.float32)

        def one(mask: Value, box: Value) -> list[Value]:
            return [weights(box, 0) @ mask @ op.Transpose(weights(box, 1)) >= 0.5]

        return stacked(one, masks, corners.to(np.float64))[0]

    return either(masks.length() > 0, pasted, lambda: constant(np.zeros((0, 0, 0), bool)))
