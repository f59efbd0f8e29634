"""A multi-label model with its batches, its loss and its scores."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from couplformer.preprocessing import Picture, Preprocessing
from couplformer.saved import margin_of
from couplformer.tasks.metric_names import metric_names
from couplformer.tasks.normalise import Normalise
from couplformer.tasks.operating_point import LARGEST_MARGIN, Target, threshold_for
from couplformer.tasks.uncertainty import ByImage, average_precision, mean_of_known, ranking_quality, ratio
from couplformer.training.loop import Batch
from couplformer.training.loss import Loss
from couplformer.training.user_loss import UserLoss
from couplformer.training.world import World

SCORES = ("map", "macro_f1", "micro_f1", "eval_loss")
BY_LABEL = ("ap", "f1", "precision", "recall")


@dataclass(frozen=True)
class WithFlags:
    """Turns each image's list of labels into a row of 0 and 1, for a transform that is made for one label each.

    `numbers` gives the model's number for each of the data's labels.
    """

    transform: Callable[[Iterable[Picture], np.ndarray, np.ndarray], Batch]
    numbers: Sequence[int]
    outputs: int

    def __call__(self, pictures: Iterable[Picture], labels: Sequence[Sequence[int]], positions: np.ndarray) -> Batch:
        flags = np.zeros((len(labels), self.outputs), dtype=np.float32)
        for row, own in zip(flags, labels, strict=True):
            row[[self.numbers[label] for label in own]] = 1
        return self.transform(pictures, flags, positions)


@dataclass(frozen=True)
class Answers:
    """One row per image, and one column per label."""

    truth: np.ndarray
    logits: np.ndarray
    thresholds: list[float]

    @property
    def predicted(self) -> np.ndarray:
        return self.logits > np.array([margin_of(threshold) for threshold in self.thresholds], np.float32)

    @property
    def losses(self) -> np.ndarray:
        return np.logaddexp(0, np.where(self.truth, -self.logits, self.logits), dtype=np.float64)


class MultiLabel:
    """A model with one independent output for each label, its loss and its scores.

    Args:
        positive_weights: for each label, what an image that has it counts for beside one that has not.
        thresholds: the probabilities above which the labels are given. With None, each evaluation chooses the best
            ones for its own images, and with a target those that meet it.
        user_loss: replaces the binary cross-entropy in training.
    """

    def __init__(
        self,
        model: nn.Module,
        preprocessing: Preprocessing,
        classes: Sequence[str],
        thresholds: list[float] | Target | None,
        positive_weights: Sequence[float] | None = None,
        label_smoothing: float = 0.0,
        user_loss: UserLoss | None = None,
    ) -> None:
        self.user_loss = user_loss
        self.model = model
        self.normalise = Normalise(preprocessing)
        self.classes = classes
        self.thresholds = thresholds
        self.positive_weights = torch.tensor(positive_weights or [1] * len(classes), dtype=torch.float32)
        self.label_smoothing = label_smoothing
        self.answers: Answers | None = None  # the last evaluation's, on the first rank

    def loss_with_parts(self, model: nn.Module, batch: Batch) -> Loss:
        return Loss(self.loss_of(model(self.normalise(batch["images"])).float(), batch))

    def loss_of(self, logits: Tensor, batch: Batch) -> Tensor:
        targets = batch["labels"]
        if "weights" in batch:  # a label that both images of a mixed pair have stays whole
            targets = torch.lerp(batch["other_labels"], targets, batch["weights"][:, None])
        targets = targets + self.label_smoothing * (0.5 - targets)
        if self.user_loss:
            return self.user_loss.summed(logits, targets)
        self.positive_weights = self.positive_weights.to(logits.device)
        losses = F.binary_cross_entropy_with_logits(logits, targets, reduction="none", pos_weight=self.positive_weights)
        return losses.mean(1).sum()

    @torch.no_grad()
    def logits(self, images: Tensor) -> Tensor:
        return self.model.eval()(self.normalise(images)).float()

    def evaluate(self, batches: Iterable[Batch], world: World) -> dict[str, float]:
        """Score all ranks' images. Only the first rank gets the scores."""
        return self.score(((self.logits(batch["images"]), batch["labels"]) for batch in batches), world)

    def score(self, answered: Iterable[tuple[Tensor, Tensor]], world: World) -> dict[str, float]:
        mine = [(labels.bool().cpu().numpy(), logits.cpu().numpy()) for logits, labels in answered]
        parts = world.gather(mine)
        if world.rank:
            return {}
        truth, logits = map(np.concatenate, zip(*(batch for part in parts for batch in part), strict=True))
        thresholds = self.thresholds or list(map(best_threshold, truth.T, logits.T))
        if isinstance(thresholds, Target):
            thresholds = [threshold_for(thresholds, *columns) for columns in zip(truth.T, logits.T, strict=True)]
        self.answers = Answers(truth, logits, thresholds)
        return summary(self.answers, self.classes)


def best_threshold(truth: np.ndarray, logits: np.ndarray) -> float:
    """Choose one label's threshold by F1. It lies midway between two images, so that rounding tips neither."""
    margins, place = np.unique(logits.astype(np.float64).clip(-LARGEST_MARGIN, LARGEST_MARGIN), return_inverse=True)
    if len(margins) < 2 or truth.all() or not truth.any():
        return 0.5
    # With the cut above each margin in turn: the images that lie above it, and those of them that have the label.
    given = len(truth) - np.bincount(place).cumsum()[:-1]
    right = truth.sum() - np.bincount(place, truth).cumsum()[:-1]
    f1 = right / (given + truth.sum())
    cut = min(((margins[:-1] + margins[1:]) / 2)[f1 == f1.max()], key=abs)
    return float(1 / (1 + np.exp(-cut)))


def label_table(answers: Answers, classes: Sequence[str]) -> list[dict[str, Any]]:
    rows = []
    columns = zip(classes, answers.truth.T, answers.logits.T, answers.predicted.T, answers.thresholds, strict=True)
    for name, truth, logits, predicted, threshold in columns:
        count, given, right = (int(flags.sum()) for flags in (truth, predicted, truth & predicted))
        rows.append(
            {
                "label": name,
                "count": count,
                "ap": average_precision(truth, logits) if count else None,
                "f1": 2 * right / (count + given) if count else None,
                "precision": right / max(1, given) if count or given else None,
                "recall": right / count if count else None,
                "threshold": threshold,
            }
        )
    return rows


def summary(answers: Answers, classes: Sequence[str]) -> dict[str, float]:
    """Compute the scores, each from 0 to 1. Means are over the labels that some image of the split has."""
    table = label_table(answers, classes)
    present = [row for row in table if row["count"]]
    predicted = answers.predicted
    scores = {
        "map": float(np.mean([row["ap"] for row in present] or 0)),
        "macro_f1": float(np.mean([row["f1"] for row in present] or 0)),
        "micro_f1": 2 * int((answers.truth & predicted).sum()) / max(1, int(answers.truth.sum() + predicted.sum())),
        "eval_loss": float(answers.losses.mean()),
    }
    for name, row in zip(metric_names(classes), table, strict=False):
        scores |= {f"{kind}/{name}": row[kind] for kind in BY_LABEL if row[kind] is not None}
    return scores | {"count": len(answers.truth)}


def by_image(answers: Answers, classes: Sequence[str]) -> ByImage:
    truth = answers.truth
    predicted = answers.predicted
    tallies = np.stack([truth, predicted, truth & predicted]).astype(float)
    rankings = list(map(ranking_quality, truth.T, np.nan_to_num(answers.logits).T))
    named = [(label, name) for label, name in enumerate(metric_names(classes)) if truth[:, label].any()]

    def weighted(weights: np.ndarray) -> dict[str, float]:
        true, given, right = weights @ tallies
        scores = {
            "map": mean_of_known([ranking(weights) for ranking in rankings]),
            "macro_f1": mean_of_known(2 * right[true > 0] / (true + given)[true > 0]),
            "micro_f1": ratio(2 * right.sum(), true.sum() + given.sum()),
        }
        for label, name in named:
            scores[f"recall/{name}"] = ratio(right[label], true[label])
            scores[f"precision/{name}"] = ratio(right[label], given[label])
        return scores

    rests_on = {f"recall/{name}": truth[:, label] for label, name in named}
    rests_on |= {f"precision/{name}": predicted[:, label] for label, name in named}
    counts = dict(zip(classes, truth.sum(0).tolist(), strict=True))
    return ByImage(weighted, (truth != predicted).sum(1), counts, rests_on, is_right_or_wrong=True)
