"""What a segmenter says about one image."""

from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from couplformer.prediction.answerer import Input, OnBackboneAnswerer, Row
from couplformer.saved import ModelConfig
from couplformer.tasks.segmentation import masks
from couplformer.tasks.segmentation.pixel_map import PixelMap, segment

if TYPE_CHECKING:
    from couplformer.prediction.predictor import Predictor

PIECE_PIXELS = 1 << 20


@dataclass(frozen=True)
class Area:
    label: str
    value: int  # in the mask
    share: float  # of the image's pixels
    score: float  # the mean confidence over these pixels


@dataclass(frozen=True)
class Segmented:
    classes: list[Area]  # those that the image shows, the largest first
    mask: np.ndarray = field(repr=False, compare=False)  # (height, width), with the values of the training masks
    confidence: np.ndarray = field(repr=False, compare=False)  # the probability of each pixel's class, as float16


class MaskAnswerer(OnBackboneAnswerer):
    options = ("tile",)

    def answers(self, predictor: "Predictor", inputs: list[Input]) -> list[Segmented]:
        [(picture, size)] = inputs
        config = predictor.config
        tile = predictor.tile or (config.segmenter or {})["tile"]
        return [_segmented(segment(predictor.model, config.preprocessing, picture, tile, size), config)]

    def example(self, config: ModelConfig) -> Segmented:
        return _segmented(PixelMap(np.zeros((1, 1), np.uint8), np.ones((1, 1), np.float16)), config)

    def row(self, answer: Segmented, config: ModelConfig) -> Row:
        """The mask becomes the bytes of a PNG file."""
        labels = masks.labels_of(answer.mask, config)
        return {"classes": list(map(asdict, answer.classes)), "mask": masks.mask_file(labels, config)}

    def text(self, row: Row) -> str:
        return ", ".join(f"{one['label']} {one['share']:.1%} (score {one['score']:.2f})" for one in row["classes"])

    def csv_lines(self, row: Row) -> list[Row]:
        """Give each class that an image shows a line."""
        line = {key: row.get(key) for key in ("image", "label", "value", "share", "score", "mask", "error")}
        return [line | one for one in row.get("classes", ())] or [line]

    def served_lines(self, row: Row) -> list[Row]:
        return [{"mask": row["mask"], "classes": row["classes"]}]


def _segmented(pixels: PixelMap, config: ModelConfig) -> Segmented:
    labels, confidence = pixels.labels.ravel(), pixels.confidence.ravel()
    counts, sums = np.zeros((2, len(config.classes)))
    for start in range(0, len(labels), PIECE_PIXELS):  # NumPy would copy all of a huge mask to 64 bits
        piece = slice(start, start + PIECE_PIXELS)
        counts += np.bincount(labels[piece], minlength=len(counts))
        sums += np.bincount(labels[piece], confidence[piece], minlength=len(counts))
    found = zip(config.classes, config.category_ids or (), counts.tolist(), sums.tolist(), strict=False)
    areas = [Area(name, value, count / len(labels), total / count) for name, value, count, total in found if count]
    areas.sort(key=lambda area: -area.share)
    return Segmented(areas, masks.values_of(pixels.labels, config), pixels.confidence)
