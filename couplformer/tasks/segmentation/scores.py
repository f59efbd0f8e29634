"""A segmenter's scores. They follow from counts of pixels, so they are exact however the images were shared out."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from couplformer.tasks.metric_names import metric_names
from couplformer.tasks.uncertainty import ByImage, mean_of_known, ratio

SCORES = ("miou", "pixel_accuracy", "eval_loss")


@dataclass(frozen=True)
class Tally:
    """What an evaluation found. Only labelled pixels count."""

    confusion: np.ndarray  # pixels by true class, and then by predicted class
    losses: list[float]  # each image's, summed over its pixels
    pixels: list[int]
    wrong: list[int]
    by_class: list[np.ndarray]  # each image's true, found and rightly found pixels of each class

    @classmethod
    def joined(cls, parts: Sequence["Tally"]) -> "Tally":
        return cls(
            np.sum([part.confusion for part in parts], 0),
            [loss for part in parts for loss in part.losses],
            [count for part in parts for count in part.pixels],
            [count for part in parts for count in part.wrong],
            [counts for part in parts for counts in part.by_class],
        )


def class_table(confusion: np.ndarray, classes: Sequence[str]) -> list[dict[str, Any]]:
    """A class that is neither in the masks nor in the answers has no IoU, and one not in the masks no recall."""
    rows = []
    for name, right, true, found in zip(classes, confusion.diagonal(), confusion.sum(1), confusion.sum(0), strict=True):
        iou = float(right / (true + found - right)) if true + found else None
        precision = float(right / max(1, found)) if true + found else None
        shares = {"precision": precision, "recall": float(right / true) if true else None}
        rows.append({"class": name, "pixels": int(true), "iou": iou} | shares)
    return rows


def summary(tally: Tally, classes: Sequence[str]) -> dict[str, float]:
    table = class_table(tally.confusion, classes)
    ious = [row["iou"] for row in table if row["iou"] is not None]
    pixels = max(1, sum(tally.pixels))
    scores = {
        "miou": float(np.mean(ious or 0)),
        "pixel_accuracy": int(tally.confusion.trace()) / pixels,
        "eval_loss": math.fsum(tally.losses) / pixels,
    }
    named = zip(metric_names(classes), table, strict=False)
    scores |= {f"iou/{name}": row["iou"] for name, row in named if row["iou"] is not None}
    return scores | {"count": len(tally.pixels)}


def by_image(tally: Tally, classes: Sequence[str]) -> ByImage:
    pixels = np.stack(tally.by_class, 1).astype(float)

    def weighted(weights: np.ndarray) -> dict[str, float]:
        true, found, right = weights @ pixels
        union = true + found - right
        return {
            "miou": mean_of_known(right[union > 0] / union[union > 0]),
            "pixel_accuracy": ratio(right.sum(), true.sum()),
        }

    counts = dict(zip(classes, np.count_nonzero(pixels[0], 0).tolist(), strict=True))
    return ByImage(weighted, np.array(tally.wrong) / np.maximum(1, tally.pixels), counts)
