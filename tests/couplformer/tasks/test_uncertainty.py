"""Intervals, against simulations whose truth is known and against the libraries' own scores."""

import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import average_precision_score

from couplformer.tasks import uncertainty
from couplformer.tasks.classification import scores
from couplformer.tasks.detection import average_precision
from couplformer.tasks.operating_point import Curve, Target, threshold_for
from couplformer.tasks.uncertainty import differences, intervals, paired_difference, ranking_quality


def grouped(random, count, gap=2.0):
    """Two classes' answers on `count` groups of 1 to 9 siblings, which share their class and most of their error."""
    groups = np.repeat(np.arange(count), random.integers(1, 10, count))
    labels = (random.random(count) < 0.4).astype(int)[groups]
    margins = gap * (labels - 0.5) + 0.9 * random.normal(size=count)[groups] + 0.4 * random.normal(size=len(groups))
    unused = np.zeros(len(labels))
    return scores.Answers(labels, (margins > 0).astype(int), unused, unused, np.stack([-margins, margins], 1)), groups


def test_intervals_hold_the_truth_and_would_not_without_the_groups(monkeypatch):
    monkeypatch.setattr(uncertainty, "RESAMPLES", 60)
    random = np.random.default_rng(0)
    truth = 100 * stats.norm.cdf(1 / np.hypot(0.9, 0.4))
    held = []
    for _ in range(300):
        answers, groups = grouped(random, 60)
        is_right = answers.predicted == answers.labels
        images = uncertainty.ByImage(
            lambda weights, right=is_right: {"top1": 100 * weights @ right / weights.sum()}, ~is_right, {}, {}, True
        )
        found = [intervals(images, own)["top1"] for own in (groups, np.arange(len(groups)))]
        held.append([low <= truth <= high for low, high in found])
    with_groups, without = np.mean(held, 0)
    assert 0.92 <= with_groups <= 0.98 and without < 0.85


def test_a_few_right_answers_are_no_certainty():
    answers, groups = grouped(np.random.default_rng(0), 10, gap=50)
    low, high = intervals(scores.by_image(answers, "ab"), groups)["top1"]
    assert 50 < low < 75 and high == 100
    assert intervals(scores.by_image(answers, "ab"), groups * 0)["top1"] == [0, 100]


def test_a_model_does_not_differ_from_itself_and_a_better_one_does():
    (worse, groups), (better, _) = (grouped(np.random.default_rng(0), 200, gap) for gap in (1, 2))
    worse, better = (scores.by_image(answers, "ab") for answers in (worse, better))
    assert differences(worse, worse, groups)["top1"] == (0, 0, 0)
    assert differences(better, worse, groups)["top1"].low > 5


def test_the_difference_over_seeds_is_students():
    new, old = [91.0, 92.5, 91.7], [90.1, 92.0, 90.2]
    assert paired_difference(new, old)[1:] == pytest.approx(stats.ttest_rel(new, old).confidence_interval())
    assert paired_difference([2.0], [1.0]) == (1, None, None)


def test_weighted_average_precision_is_scikit_learns_also_with_ties():
    random = np.random.default_rng(0)
    truth, ranks, weights = random.random(80) < 0.3, random.integers(9, size=80), random.integers(3, size=80)
    expected = average_precision_score(truth.repeat(weights), ranks.repeat(weights))
    assert ranking_quality(truth, ranks)(weights.astype(float)) == pytest.approx(expected)


def test_weighted_box_ap_is_that_of_pycocotools_on_repeated_images():
    random = np.random.default_rng(0)
    images = []
    for _ in range(12):
        boxes = [[*random.uniform(0, 80, 2), 20, 20] for _ in range(random.integers(4))]
        objects = [{"label": n % 2, "box": box, "area": 400, "crowd": n == 2} for n, box in enumerate(boxes)]
        found = [one | {"box": one["box"] + random.normal(0, 2, 4), "score": random.random()} for one in objects * 2]
        images.append(({"width": 100, "height": 100, "objects": objects}, found))
    matches = {}
    average_precision.score(images, False, matches)
    weights = random.integers(3, size=12)
    expected = average_precision.score([images[row] for row in np.arange(12).repeat(weights)], False)["box_ap"]
    found = average_precision.by_image(images, matches, "ab").weighted(weights.astype(float))
    assert found["box_ap"] == pytest.approx(expected)


def test_a_threshold_meets_its_target_and_flags_no_more_than_it_must():
    truth = np.array([0, 1, 0, 0, 1, 0, 1, 1]) > 0
    margins = np.arange(8.0)

    def flagged(**target):
        return int((1 / (1 + np.exp(-margins)) > threshold_for(Target(**target), truth, margins)).sum())

    assert [flagged(recall=share) for share in (0.5, 0.7, 1)] == [2, 4, 7]
    assert [flagged(precision=share) for share in (0.5, 0.75, 1)] == [7, 4, 2]
    assert Curve.of(truth, margins).false_positive_rate.tolist() == [1, 0.75, 0.75, 0.5, 0.25, 0.25, 0, 0]
