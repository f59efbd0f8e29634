"""Matching a detector's answers with the truth, for its review."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from couplformer.tasks.detection import average_precision
from couplformer.tasks.detection.outcomes import FALSE_ALARM, Ranking, judged


def true(x, label=0, crowd=False, side=10):
    return {"label": label, "box": [x, 0, side, side], "area": side * side, "crowd": crowd}


def answer(x, score, label=0):
    return {"label": label, "box": [x, 0, 10, 10], "score": score}


def test_each_mistake_has_its_cause():
    objects = [true(0), true(100), true(200), true(300), true(400), true(500, crowd=True, side=50)]
    found = [answer(1, 0.6), answer(0, 0.9), answer(100, 0.3), answer(200, 0.8, 1), answer(306, 0.7)]
    found += [answer(510, 0.9), answer(600, 0.5), answer(700, 0.4)]
    outcomes = judged({"objects": objects}, found).outcomes
    assert sorted((one.box[0], one.kind, one.cause, one.score, one.other_label) for one in outcomes) == [
        (0, "found", "", 0.9, None),
        (1, "false alarm", "found twice", 0.6, None),
        (100, "missed", "unsure", 0.3, None),
        (200, "false alarm", "wrong class", 0.8, 0),
        (200, "missed", "wrong class", 0.8, 1),
        (300, "missed", "box is off", 0.7, None),
        (306, "false alarm", "box is off", 0.7, None),
        (400, "missed", "not seen", None, None),
        (600, "false alarm", "nothing is labelled there", 0.5, None),
    ]


@settings(max_examples=30)
@given(st.integers(0, 10_000))
def test_the_curves_give_pycocotools_ap50(seed):
    random = np.random.default_rng(seed)
    images = []
    for _ in range(4):
        objects = [true(random.uniform(0, 30), int(random.integers(2)), random.random() < 0.2) for _ in range(5)]
        found = [answer(random.uniform(0, 30), random.random(), int(random.integers(3))) for _ in range(8)]
        size = {"width": 40, "height": 10}
        images.append((size | {"objects": objects[: random.integers(6)]}, found[: random.integers(9)]))
    results = [judged(*image) for image in images]
    precisions = []
    for label in range(3):
        answers = [one for result in results for one in result.answers if one[0] == label]
        kinds = [one.kind for result in results for one in result.outcomes if one.label == label]
        ranking = Ranking.of(answers, len(kinds) - kinds.count(FALSE_ALARM))
        assert [*ranking.counts(0.5).values()][:3] == [kinds.count(kind) for kind in ("found", "missed", FALSE_ALARM)]
        precisions += [ranking.average_precision()] * bool(ranking.objects)
    assert np.mean(precisions or 0) == pytest.approx(average_precision.score(images, masks=False)["box_ap50"])
