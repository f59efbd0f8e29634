"""A classifier's answers on a split, and the scores that follow from them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from couplformer.saved import margin_of
from couplformer.tasks.metric_names import metric_names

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

    def score_of_answer(self, row: int) -> float:
        if self.threshold is None and self.top_scores is not None:
            return float(self.top_scores[row])
        return float(np.exp(-np.logaddexp(0, -self.log_odds[row, self.predicted[row]])))

    def at_threshold(self, threshold: float) -> "Answers":
        predicted = (self.log_odds[:, 1] > margin_of(threshold)).astype(self.labels.dtype)
        return replace(self, predicted=predicted, threshold=threshold)


def best_threshold(answers: Answers) -> float:
    """Choose a two-class threshold by macro-F1. It lies midway between two images, so that rounding tips neither."""
    margins, place = np.unique(answers.log_odds[:, 1].astype(np.float64).clip(-30, 30), return_inverse=True)
    if len(margins) < 2 or len(np.unique(answers.labels)) < 2:
        return 0.5
    # With the cut above each margin in turn: the images of each class that fall below it.
    right_first, missed = (
        np.bincount(place[answers.labels == label], minlength=len(margins)).cumsum() for label in (0, 1)
    )
    right_second = missed[-1] - missed
    wrong = missed + right_first[-1] - right_first
    f1 = sum(right[:-1] / (2 * right + wrong)[:-1] for right in (right_first, right_second))
    cuts = (margins[:-1] + margins[1:]) / 2
    cut = min(cuts[f1 == np.max(f1)], key=abs)
    return 1 / (1 + math.exp(-cut))


def class_table(answers: Answers, classes: Sequence[str]) -> list[dict[str, Any]]:
    from sklearn import metrics  # a second's import, which only scoring needs

    columns = metrics.precision_recall_fscore_support(
        answers.labels, answers.predicted, labels=range(len(classes)), zero_division=0
    )
    rows = []
    for label, (precision, recall, f1, count) in enumerate(zip(*(column.tolist() for column in columns), strict=True)):
        row = {"class": classes[label], "count": int(count), "precision": precision, "recall": recall, "f1": f1}
        if count and answers.log_odds.shape[1]:
            ranking = np.nan_to_num(answers.log_odds[:, label])
            row["pr_auc"] = float(metrics.average_precision_score(answers.labels == label, ranking))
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
        # Of two classes the common one is ranked well by anything, so only the rare one counts.
        ranked = [min(reversed(present), key=lambda row: row["count"])] if len(classes) == 2 else present
        scores["pr_auc"] = float(np.mean([row["pr_auc"] for row in ranked]))
    if answers.threshold is not None:
        scores["threshold"] = answers.threshold
    for name, row in zip(metric_names(classes), table, strict=False):
        scores |= {f"precision/{name}": row["precision"], f"recall/{name}": row["recall"]}
    return scores | {"count": count}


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
