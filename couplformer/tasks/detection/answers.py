"""What a detector says about one image."""

import math
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any

from couplformer.errors import CouplformerError
from couplformer.prediction.answerer import Input, OnBackboneAnswerer, Row
from couplformer.pretrained import readable
from couplformer.saved import ModelConfig
from couplformer.tasks.detection.average_precision import encoded_mask
from couplformer.tasks.detection.training import Detection
from couplformer.tiling import GRID

if TYPE_CHECKING:
    from couplformer.prediction.predictor import Predictor

BOX = ("x", "y", "width", "height")


@dataclass(frozen=True)
class FoundObject:
    label: str
    score: float
    box: list[float]  # x, y, width and height, in the image's pixels
    mask: dict[str, Any] | None = None  # as `pycocotools.mask.decode` takes it
    category_id: int | None = None


@dataclass(frozen=True)
class Detected:
    objects: list[FoundObject]  # the surest first


class ObjectAnswerer(OnBackboneAnswerer):
    options = ("min_score", "tile")
    served_options = ("min_score",)

    def check_tile(self, config: ModelConfig, tile: int) -> None:
        preprocessing = config.preprocessing
        if not preprocessing.overlap:
            raise CouplformerError(
                "tile does not apply, since this detector shrinks each image to fit {} x {} pixels; "
                "train it with a detection.scale".format(*preprocessing.size)
            )
        if tile < (least := preprocessing.overlap + GRID):
            raise CouplformerError(f"tile must be at least {least}, or a seam could cut this detector's objects")

    def answers(self, predictor: "Predictor", inputs: list[Input]) -> list[Detected]:
        [(picture, size)] = inputs
        config = predictor.config
        preprocessing = config.preprocessing
        detector = predictor.model
        if own_tile := preprocessing.tile:
            tile = predictor.tile or own_tile
            preprocessing = replace(preprocessing, tile=tile)
            pixels = math.prod(min(tile, side) for side in preprocessing.size_within(*size))
            detector.multiply_limits(math.ceil(pixels / own_tile**2))
        own_least = detector.min_score  # it reports nothing below this
        detector.min_score = min(own_least, predictor.min_score)
        try:
            found = Detection(detector, preprocessing).detect(picture, size)
        finally:  # the model may be the caller's
            detector.min_score = own_least
            if own_tile:
                detector.multiply_limits(1)
        objects = [
            FoundObject(
                config.classes[one["label"]],
                one["score"],
                one["box"],
                encoded_mask(one, *size) if "mask" in one else None,
                config.category_ids[one["label"]] if config.category_ids else None,
            )
            for one in found
            if one["score"] >= predictor.min_score
        ]
        return [Detected(objects)]

    def example(self, config: ModelConfig) -> Detected:
        return Detected([FoundObject("", 1.0, [0.0] * 4, {"size": [1, 1], "counts": ""}, 0)])

    def row(self, answer: Detected, config: ModelConfig) -> Row:
        objects = map(asdict, answer.objects)
        return {"objects": [{key: value for key, value in one.items() if value is not None} for one in objects]}

    def text(self, row: Row) -> str:
        return ", ".join(f"{readable(one['label'])} {one['score']:.1%}" for one in row["objects"]) or "nothing"

    def csv_lines(self, row: Row) -> list[Row]:
        """Give each object a line. An image without objects still has one."""
        line = {key: row.get(key) for key in ("image", "label", "score", "error")}
        return [line | _columns(one) for one in row.get("objects", ())] or [line]

    def served_lines(self, row: Row) -> list[Row]:
        """Give each object a line, with its mask as COCO's string."""
        return [
            {"image": row["image"], **_columns(one), "mask": one["mask"]["counts"] if "mask" in one else ""}
            for one in row["objects"]
        ]


def _columns(one: Row) -> Row:
    return {"label": one["label"], "score": one["score"]} | dict(zip(BOX, one["box"], strict=True))
