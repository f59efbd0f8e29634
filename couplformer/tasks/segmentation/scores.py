"""A segmenter's scores. They follow from counts of pixels, so they are exact however the images were shared out."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from couplformer.saved import ModelConfig
from couplformer.tasks.metric_names import metric_names
from couplformer.tasks.segmentation.masks import background_of
from couplformer.tasks.segmentation.regions import Regions
from couplformer.tasks.uncertainty import ByImage, mean_of_known, ratio

SCORES = ("miou", "pixel_accuracy", "eval_loss")
# Only a model with a background has these.
REGION_COUNTS = ("regions_found", "regions_missed", "false_alarms")
REGION_SCORES = (*REGION_COUNTS, "region_recall", "false_alarms_per_image")


@dataclass(frozen=True)
class Tally:
    """What an evaluation found. Only labelled pixels count."""

    confusion: np.ndarray  # pixels by true class, and then by predicted class
    losses: list[float]  # each image's, summed over its pixels
    pixels: list[int]
    wrong: list[int]
    by_class: list[np.ndarray]  # each image's true, found and rightly found pixels of each class
    regions: list[Regions]  # each image's, if the model has a background

    @classmethod
    def joined(cls, parts: Sequence["Tally"]) -> "Tally":
        return cls(
            np.sum([part.confusion for part in parts], 0),
            [loss for part in parts for loss in part.losses],
            [count for part in parts for count in part.pixels],
            [count for part in parts for count in part.wrong],
            [counts for part in parts for counts in part.by_class],
            [regions for part in parts for regions in part.regions],
        )


def class_table(tally: Tally, config: ModelConfig) -> list[dict[str, Any]]:
    """A class that is neither in the masks nor in the answers has no IoU, and one not in the masks no recall."""
    rows = []
    confusion = tally.confusion
    totals = np.stack([confusion.sum(1), confusion.sum(0), confusion.diagonal()], 1).tolist()
    for name, (true, found, right) in zip(config.classes, totals, strict=True):
        iou = right / (true + found - right) if true + found else None
        precision = right / max(1, found) if true + found else None
        shares = {"precision": precision, "recall": right / true if true else None}
        rows.append({"class": name, "pixels": true, "iou": iou} | shares)
    if tally.regions:
        for label, counts in enumerate(np.sum([image.counts for image in tally.regions], 0).T.tolist()):
            if label != background_of(config):
                rows[label] |= dict(zip(REGION_COUNTS, counts, strict=True))
    return rows


def summary(tally: Tally, config: ModelConfig) -> dict[str, float]:
    table = class_table(tally, config)
    ious = [row["iou"] for row in table if row["iou"] is not None]
    pixels = max(1, sum(tally.pixels))
    scores = {
        "miou": float(np.mean(ious or 0)),
        "pixel_accuracy": int(tally.confusion.trace()) / pixels,
        "eval_loss": math.fsum(tally.losses) / pixels,
    }
    if tally.regions:
        scores |= {name: sum(row.get(name, 0) for row in table) for name in REGION_COUNTS}
        scores["false_alarms_per_image"] = scores["false_alarms"] / len(tally.regions)
        if true_regions := scores["regions_found"] + scores["regions_missed"]:
            scores["region_recall"] = scores["regions_found"] / true_regions
    for measure in ("iou", *REGION_COUNTS):
        named = zip(metric_names(config.classes), table, strict=False)
        scores |= {f"{measure}/{name}": row[measure] for name, row in named if row.get(measure) is not None}
    return scores | {"count": len(tally.pixels)}


def by_image(tally: Tally, classes: Sequence[str]) -> ByImage:
    pixels = np.stack(tally.by_class, 1).astype(float)
    regions = np.array([image.counts[:2].sum(1) for image in tally.regions]).reshape(-1, 2)  # found and missed

    def weighted(weights: np.ndarray) -> dict[str, float]:
        true, found, right = weights @ pixels
        union = true + found - right
        scores = {
            "miou": mean_of_known(right[union > 0] / union[union > 0]),
            "pixel_accuracy": ratio(right.sum(), true.sum()),
        }
        if regions.any():
            scores["region_recall"] = ratio(weights @ regions[:, 0], weights @ regions.sum(1))
        return scores

    counts = dict(zip(classes, np.count_nonzero(pixels[0], 0).tolist(), strict=True))
    errors = np.array(tally.wrong) / np.maximum(1, tally.pixels)
    return ByImage(weighted, errors, counts, {"region_recall": regions.sum(1) > 0})
