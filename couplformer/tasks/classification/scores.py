"""A classifier's answers on a split, and the scores that follow from them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from couplformer.saved import margin_of
from couplformer.tasks.metric_names import metric_names
from couplformer.tasks.uncertainty import ByImage, average_precision, mean_of_known, ranking_quality, ratio

OF_FLAGGING = ("recall", "precision", "false_positive_rate")  # of any class but the negative one
RANKED_CLASSES = 200  # PR-AUC needs every image's score for every class, so it is left out beyond this


@dataclass(frozen=True)
class Answers:
    """One row per image."""

    labels: np.ndarray
    predicted: np.ndarray
    in_top5: np.ndarray
    losses: np.ndarray
    log_odds: np.ndarray  # of each class against the rest; no columns beyond RANKED_CLASSES
    top_scores: np.ndarray | None = None  # the probability of the likeliest class
    threshold: float | None = None
    negative: int | None = None  # the class that is not flagged, if the model names one

    def score_of_answer(self, row: int) -> float:
        if self.threshold is None and self.top_scores is not None:
            return float(self.top_scores[row])
        return float(np.exp(-np.logaddexp(0, -self.log_odds[row, self.predicted[row]])))

    def margins(self, negative: int) -> np.ndarray:
        """Compute by how much the largest of the other classes' logits exceeds the negative class's."""
        if self.log_odds.shape[1] == 2:
            return self.log_odds[:, 1 - negative]
        logs = -np.logaddexp(0, -self.log_odds)
        return np.delete(logs, negative, 1).max(1) - logs[:, negative]

    def at_threshold(self, threshold: float) -> "Answers":
        negative = self.negative or 0
        others = np.delete(np.arange(self.log_odds.shape[1]), negative)
        likeliest = others[self.log_odds[:, others].argmax(1)]
        predicted = np.where(self.margins(negative) > margin_of(threshold), likeliest, negative)
        return replace(self, predicted=predicted, threshold=threshold)


def best_threshold(answers: Answers) -> float:
    """Choose a threshold by the macro-F1 of its two sides. It lies midway between two images, to survive rounding."""
    negative = answers.negative or 0
    sides = answers.labels != negative
    margins, place = np.unique(answers.margins(negative).astype(np.float64).clip(-30, 30), return_inverse=True)
    if len(margins) < 2 or len(np.unique(sides)) < 2:
        return 0.5
    # With the cut above each margin in turn: the images of each class that fall below it.
    right_first, missed = (np.bincount(place[sides == label], minlength=len(margins)).cumsum() for label in (0, 1))
    right_second = missed[-1] - missed
    wrong = missed + right_first[-1] - right_first
    f1 = sum(right[:-1] / (2 * right + wrong)[:-1] for right in (right_first, right_second))
    cuts = (margins[:-1] + margins[1:]) / 2
    cut = min(cuts[f1 == np.max(f1)], key=abs)
    return 1 / (1 + math.exp(-cut))


def class_table(answers: Answers, classes: Sequence[str]) -> list[dict[str, Any]]:
    labels, predicted = answers.labels, answers.predicted
    tallies = (labels, predicted, labels[labels == predicted])
    columns = (np.bincount(tally, minlength=len(classes)).tolist() for tally in tallies)
    rows = []
    for label, (name, count, given, right) in enumerate(zip(classes, *columns, strict=False)):
        row = {
            "class": name,
            "count": count,
            "precision": right / max(1, given) if count or given else None,
            "recall": right / count if count else None,
            "f1": 2 * right / (count + given) if count else None,
        }
        if count and answers.log_odds.shape[1]:
            row["pr_auc"] = average_precision(labels == label, answers.log_odds[:, label])
        rows.append(row)
    return rows


def summary(answers: Answers, classes: Sequence[str]) -> dict[str, float]:
    """Compute the scores: top-1 and top-5 in percent, the others from 0 to 1. Means are over the split's classes."""
    table = class_table(answers, classes)
    count = len(answers.labels)
    present = [row for row in table if row["count"]]
    scores = {
        "top1": 100 * int((answers.predicted == answers.labels).sum()) / count,
        "top5": 100 * int(answers.in_top5.sum()) / count,
        "eval_loss": float(answers.losses.mean(dtype=np.float64)),
        "macro_f1": float(np.mean([row["f1"] for row in present])),
    }
    if answers.log_odds.shape[1]:
        ranked = _ranked_classes(np.array([row["count"] for row in table]))
        scores["pr_auc"] = float(np.mean([table[label]["pr_auc"] for label in ranked]))
    if answers.threshold is not None:
        scores["threshold"] = answers.threshold
    for name, row in zip(metric_names(classes), table, strict=False):
        scores |= {f"{kind}/{name}": row[kind] for kind in ("precision", "recall") if row[kind] is not None}
    if answers.negative is not None:
        measures = flagging(answers, answers.negative, np.ones(count))
        scores |= {name: value for name, value in measures.items() if math.isfinite(value)}
    return scores | {"count": count}


def flagging(answers: Answers, negative: int, weights: np.ndarray) -> dict[str, float]:
    """Score the question whether an image has any class but the negative one. A measure without images is NaN."""
    truth = answers.labels != negative
    flagged = answers.predicted != negative
    return {
        "recall": ratio(weights @ (truth & flagged), weights @ truth),
        "precision": float(weights @ (truth & flagged) / max(1, weights @ flagged)),
        "false_positive_rate": ratio(weights @ (~truth & flagged), weights @ ~truth),
    }


def by_image(answers: Answers, classes: Sequence[str]) -> ByImage:
    labels = answers.labels
    is_right = answers.predicted == labels
    counts = np.bincount(labels, minlength=len(classes))
    recalls = {f"recall/{name}": label for label, name in enumerate(metric_names(classes)) if counts[label]}
    rests_on = {name: labels == label for name, label in recalls.items()}
    if (negative := answers.negative) is not None:
        sides = (labels != negative, answers.predicted != negative, labels == negative)
        rests_on |= dict(zip(OF_FLAGGING, sides, strict=True))
    ranked = _ranked_classes(counts) if answers.log_odds.shape[1] else []
    rankings = [ranking_quality(labels == label, np.nan_to_num(answers.log_odds[:, label])) for label in ranked]
    if len(ranked) == 1:
        rests_on["pr_auc"] = labels == ranked[0]

    def weighted(weights: np.ndarray) -> dict[str, float]:
        true = np.bincount(labels, weights, len(classes))
        given = np.bincount(answers.predicted, weights, len(classes))
        right = np.bincount(labels, weights * is_right, len(classes))
        present = true > 0
        scores = {
            "top1": 100 * ratio(right.sum(), true.sum()),
            "macro_f1": float(np.mean(2 * right[present] / (true + given)[present])),
        }
        if len(classes) > 5:
            scores["top5"] = 100 * ratio(weights @ answers.in_top5, true.sum())
        if rankings:
            scores["pr_auc"] = mean_of_known([ranking(weights) for ranking in rankings])
        if negative is not None:
            scores |= flagging(answers, negative, weights)
        return scores | {name: ratio(right[label], true[label]) for name, label in recalls.items()}

    return ByImage(
        weighted, ~is_right, dict(zip(classes, counts.tolist(), strict=True)), rests_on, is_right_or_wrong=True
    )


def _ranked_classes(counts: np.ndarray) -> list[int]:
    """List the classes of PR-AUC. Of two, the common one is ranked well by anything, so only the rare one counts."""
    present = np.flatnonzero(counts).tolist()
    return [min(reversed(present), key=counts.__getitem__)] if len(counts) == 2 else present


def score_names(classes: Sequence[str]) -> list[str]:
    """List the scores of `summary` that can choose between models."""
    names = ["top1", "top5", "eval_loss", "macro_f1"]
    if len(classes) <= RANKED_CLASSES:
        names.append("pr_auc")
    return names + [f"{kind}/{name}" for name in metric_names(classes) for kind in ("precision", "recall")]


def worst_mistakes(answers: Answers) -> list[int]:
    """List the wrong answers, the surest first. Classes take turns, so that a rare one is not crowded out."""
    wrong = np.flatnonzero(answers.predicted != answers.labels)
    turns: dict[int, int] = {}
    ranked = []
    for row in wrong[np.argsort(-answers.losses[wrong], kind="stable")].tolist():
        turn = turns[answers.labels[row]] = turns.get(answers.labels[row], 0) + 1
        ranked.append((turn, -answers.losses[row], row))
    return [row for _, _, row in sorted(ranked)]
