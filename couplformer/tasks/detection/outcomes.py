"""What became of each true object and of each found one, by the rule of AP50, and why a mistake is one."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from pycocotools import mask as rle

from couplformer.tasks.detection.average_precision import RECALLS, SURE, Found, Truth

OVERLAP = 0.5  # the IoU of a match
NEAR = 0.1  # from this IoU, a box is off and not somewhere else
FOUND, MISSED, FALSE_ALARM = "found", "missed", "false alarm"


class Outcome(NamedTuple):
    kind: str
    label: int
    box: Sequence[float]
    score: float | None  # for a missed object, that of the answer which `cause` speaks of
    cause: str = ""  # of a mistake
    other_label: int | None = None  # where the cause is the class


class Judged(NamedTuple):
    """One image."""

    outcomes: list[Outcome]  # with the answers whose score reaches `SURE`
    answers: list[tuple[int, float, bool]]  # at any score: each one's label, its score, and whether it is right


def judged(truth: Truth, found: Sequence[Found]) -> Judged:
    """As pycocotools does, let the surest answer choose first, and ignore the answers that lie in a crowd."""
    objects = truth["objects"]
    found = sorted(found, key=lambda one: -one["score"])
    is_crowd = np.array([one["crowd"] for one in objects], bool)
    overlaps = np.zeros((len(found), len(objects)))
    if overlaps.size:
        boxes = (np.array([one["box"] for one in some], float) for some in (found, objects))
        overlaps = rle.iou(*boxes, is_crowd.astype(np.uint8))
    same_class = np.equal.outer([one["label"] for one in found], [one["label"] for one in objects])
    in_crowd = (same_class & is_crowd & (overlaps >= OVERLAP)).any(1)
    overlaps[:, is_crowd] = 0
    own, others = overlaps * same_class, overlaps * ~same_class

    outcomes = []
    answers = []
    match_of = np.full(len(objects), -1)
    for number, one in enumerate(found):
        free = own[number] * (match_of < 0)
        is_right = bool(free.max(initial=0) >= OVERLAP)
        if is_right:
            match_of[free.argmax()] = number
        elif in_crowd[number]:
            continue
        answers.append((one["label"], one["score"], is_right))
        if one["score"] >= SURE and is_right:
            outcomes.append(Outcome(FOUND, one["label"], one["box"], one["score"]))
        elif one["score"] >= SURE:
            outcomes.append(_false_alarm(one, objects, own[number], others[number]))

    sure = sum(one["score"] >= SURE for one in found)
    for number, (one, match) in enumerate(zip(objects, match_of.tolist(), strict=True)):
        if not one["crowd"] and not 0 <= match < sure:
            outcomes.append(_miss(one, found, match, own[:sure, number], others[:sure, number]))
    return Judged(outcomes, answers)


def _false_alarm(one: Found, objects: Sequence[Found], own: np.ndarray, others: np.ndarray) -> Outcome:
    """`own` and `others` are its overlaps with the true objects of its class, and of other classes."""
    outcome = Outcome(FALSE_ALARM, one["label"], one["box"], one["score"])
    if own.max(initial=0) >= OVERLAP:
        return outcome._replace(cause="found twice")
    if others.max(initial=0) >= OVERLAP:
        return outcome._replace(cause="wrong class", other_label=objects[int(others.argmax())]["label"])
    return outcome._replace(cause="box is off" if own.max(initial=0) >= NEAR else "nothing is labelled there")


def _miss(one: Found, found: Sequence[Found], match: int, own: np.ndarray, others: np.ndarray) -> Outcome:
    """`own` and `others` are its overlaps with the sure answers of its class, and of other classes."""
    outcome = Outcome(MISSED, one["label"], one["box"], None, "not seen")
    if others.max(initial=0) >= OVERLAP:
        rival = found[int(others.argmax())]
        return outcome._replace(cause="wrong class", score=rival["score"], other_label=rival["label"])
    if match >= 0:
        return outcome._replace(cause="unsure", score=found[match]["score"])
    if own.max(initial=0) >= NEAR:
        return outcome._replace(cause="box is off", score=found[int(own.argmax())]["score"])
    return outcome


class Ranking(NamedTuple):
    """The answers of one class or of all, the surest first."""

    scores: np.ndarray
    right: np.ndarray  # how many are right, up to each one
    objects: int  # the true ones

    @classmethod
    def of(cls, answers: Sequence[tuple[int, float, bool]], objects: int) -> "Ranking":
        _, scores, is_right = np.array(answers, float).reshape(-1, 3).T
        order = np.argsort(-scores, kind="stable")
        return cls(scores[order], is_right[order].cumsum(), objects)

    @property
    def precision(self) -> np.ndarray:
        return self.right / np.arange(1, len(self.right) + 1)

    @property
    def recall(self) -> np.ndarray:
        return self.right / max(1, self.objects)

    def average_precision(self) -> float | None:
        envelope = np.maximum.accumulate(np.append(self.precision, 0)[::-1])[::-1]
        return float(envelope[np.searchsorted(self.recall, RECALLS)].mean()) if self.objects else None

    def counts(self, min_score: float) -> dict[str, int | float | None]:
        answers = int(np.count_nonzero(self.scores >= min_score))
        right = int(self.right[answers - 1]) if answers else 0
        return {
            "found": right,
            "missed": self.objects - right,
            "false alarms": answers - right,
            "precision": right / answers if answers else None,
            "recall": right / self.objects if self.objects else None,
        }
