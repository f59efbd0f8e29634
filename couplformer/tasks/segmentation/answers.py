"""What a segmenter says about one image."""

from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from couplformer.prediction.answerer import Input, OnBackboneAnswerer, Row
from couplformer.saved import ModelConfig
from couplformer.tasks.segmentation import masks, tiles

if TYPE_CHECKING:
    from couplformer.prediction.predictor import Predictor


@dataclass(frozen=True)
class Area:
    label: str
    value: int  # in the mask
    share: float  # of the image's pixels


@dataclass(frozen=True)
class Segmented:
    classes: list[Area]  # those that the image shows, the largest first
    mask: np.ndarray = field(repr=False, compare=False)  # (height, width), with the values of the training masks


class MaskAnswerer(OnBackboneAnswerer):
    options = ("tile",)

    def answers(self, predictor: "Predictor", inputs: list[Input]) -> list[Segmented]:
        [(picture, size)] = inputs
        config = predictor.config
        tile = predictor.tile or (config.segmenter or {})["tile"]
        return [_segmented(tiles.segment(predictor.model, config.preprocessing, picture, tile, size), config)]

    def example(self, config: ModelConfig) -> Segmented:
        return _segmented(np.zeros((1, 1), np.uint8), config)

    def row(self, answer: Segmented, config: ModelConfig) -> Row:
        """The mask becomes the bytes of a PNG file."""
        labels = masks.labels_of(answer.mask, config)
        return {"classes": list(map(asdict, answer.classes)), "mask": masks.mask_file(labels, config)}

    def text(self, row: Row) -> str:
        return ", ".join(f"{one['label']} {one['share']:.1%}" for one in row["classes"])

    def csv_lines(self, row: Row) -> list[Row]:
        """Give each class that an image shows a line."""
        line = {key: row.get(key) for key in ("image", "label", "value", "share", "mask", "error")}
        return [line | one for one in row.get("classes", ())] or [line]

    def served_lines(self, row: Row) -> list[Row]:
        return [{"mask": row["mask"]}]


def _segmented(labels: np.ndarray, config: ModelConfig) -> Segmented:
    """Describe an image's class numbers."""
    counts = Image.fromarray(labels).histogram()  # NumPy would first copy a huge mask to 64 bits
    found = zip(config.classes, config.category_ids or (), counts, strict=False)
    areas = [Area(name, value, count / labels.size) for name, value, count in found if count]
    return Segmented(sorted(areas, key=lambda area: -area.share), masks.values_of(labels, config))
