"""What a model of each task says about one image. The fields are those that `couplformer predict --json` prints."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from couplformer.saved import ModelConfig
from couplformer.tasks.average_precision import Found, encoded_mask
from couplformer.tasks.segmentation import masks


@dataclass(frozen=True)
class Candidate:
    label: str
    score: float


@dataclass(frozen=True)
class Classified:
    label: str
    score: float
    top: list[Candidate]  # the likeliest classes; under a threshold, `label` need not be the first


@dataclass(frozen=True)
class Labelled:
    labels: list[str]  # those that pass their thresholds, the likeliest first
    scores: dict[str, float]  # of every label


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


@dataclass(frozen=True)
class Area:
    label: str
    value: int  # in the mask
    share: float  # of the image's pixels


@dataclass(frozen=True)
class Segmented:
    classes: list[Area]  # those that the image shows, the largest first
    mask: np.ndarray = field(repr=False, compare=False)  # (height, width), with the values of the training masks


def classified(logits: Tensor, config: ModelConfig, top: int) -> list[Classified]:
    answers = []
    for label, scores in zip(config.decide(logits).tolist(), logits.softmax(-1).cpu(), strict=True):
        likeliest = scores.topk(min(top, len(scores))).indices.tolist()
        candidates = [Candidate(config.classes[one], float(scores[one])) for one in likeliest]
        answers.append(Classified(config.classes[label], float(scores[label]), candidates))
    return answers


def labelled(logits: Tensor, config: ModelConfig) -> list[Labelled]:
    answers = []
    for given, scores in zip(config.given(logits).tolist(), logits.sigmoid().tolist(), strict=True):
        by_label = dict(zip(config.classes, scores, strict=True))
        labels = [name for name, is_given in zip(config.classes, given, strict=True) if is_given]
        answers.append(Labelled(sorted(labels, key=by_label.__getitem__, reverse=True), by_label))
    return answers


def detected(found: list[Found], config: ModelConfig, width: int, height: int) -> Detected:
    objects = [
        FoundObject(
            config.classes[one["label"]],
            one["score"],
            one["box"],
            encoded_mask(one, width, height) if "mask" in one else None,
            config.category_ids[one["label"]] if config.category_ids else None,
        )
        for one in found
    ]
    return Detected(objects)


def segmented(labels: np.ndarray, config: ModelConfig) -> Segmented:
    """Describe an image's class numbers."""
    counts = Image.fromarray(labels).histogram()  # NumPy would first copy a huge mask to 64 bits
    found = zip(config.classes, config.category_ids or (), counts, strict=False)
    areas = [Area(name, value, count / labels.size) for name, value, count in found if count]
    return Segmented(sorted(areas, key=lambda area: -area.share), masks.values_of(labels, config))
