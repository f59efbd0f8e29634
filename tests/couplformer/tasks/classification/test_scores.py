import weakref

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from couplformer.preprocessing import Preprocessing
from couplformer.tasks.classification import Classification, scores
from couplformer.training.world import World


def judged(logits, labels, **options):
    """Scores `logits`, which stand in for the images."""
    task = Classification(None, Preprocessing((1, 1), (0.0,) * 3, (1.0,) * 3), **options)
    task.logits = lambda images: images
    pieces = zip(torch.as_tensor(logits).float().split(7), torch.as_tensor(labels).split(7), strict=True)
    return task.evaluate([{"images": a, "labels": b} for a, b in pieces], World(torch.device("cpu"))), task.answers


@given(st.integers(0, 999), st.integers(3, 7))
def test_scores_equal_scikit_learns(seed, classes):
    random = np.random.default_rng(seed)
    labels = np.concatenate([np.arange(classes), random.integers(classes, size=40)])
    logits = torch.tensor(random.normal(size=(len(labels), classes)) + np.eye(classes)[labels])
    found, predicted = judged(logits, labels)[0], logits.argmax(1)
    assert found["top1"] == pytest.approx(100 * metrics.accuracy_score(labels, predicted))
    assert found["macro_f1"] == pytest.approx(metrics.f1_score(labels, predicted, average="macro"))
    assert found["pr_auc"] == pytest.approx(metrics.average_precision_score(labels, logits.softmax(1)))
    assert found["recall/1"] == pytest.approx(metrics.recall_score(labels, predicted, average=None)[1])
    assert set(found) == {*scores.score_names(list(map(str, range(classes)))), "count"}


@pytest.mark.parametrize("rare", [0, 1])
def test_of_two_classes_pr_auc_is_the_rare_ones(rare):
    is_rare, margins = np.arange(10) == 1, np.arange(10.0, 0, -1) + 40  # so sure that probabilities would all be 1
    logits = np.stack([margins * (label == rare) for label in (0, 1)], 1)
    assert judged(logits, np.where(is_rare, rare, 1 - rare))[0]["pr_auc"] == 0.5


@given(st.lists(st.tuples(st.integers(-6, 6), st.integers(0, 1)), min_size=2, max_size=30))
def test_no_other_threshold_has_a_better_macro_f1(samples):
    margins, labels = np.array([*samples, (-7, 0), (7, 1)]).T
    found, _ = judged(np.stack([0 * margins, margins], 1), labels, threshold=True)
    others = [metrics.f1_score(labels, margins > cut, average="macro") for cut in np.unique(margins)]
    assert found["macro_f1"] == pytest.approx(max(others))
    assert np.abs(margins - scores.margin_of(found["threshold"])).min() > 0.49


def test_class_names_become_legal_and_distinct_metric_names():
    from mlflow.utils.validation import _validate_metric_name

    names = scores.score_names(["a/b", "a b", "..", "=1+1", "é" * 300])
    assert len(set(names)) == len(names) == 15
    for name in names:
        _validate_metric_name(name)


def test_a_rare_classs_mistakes_are_not_crowded_out():
    _, answers = judged([[0, 9], [0, 8], [0, 7], [1, 0], [5, 0]], [0, 0, 0, 1, 0])
    assert scores.worst_mistakes(answers) == [0, 3, 1, 2]


def test_scoring_many_classes_keeps_no_batchs_logits():
    classes = scores.RANKED_CLASSES + 1
    alive = []

    class Logits(torch.nn.Module):
        def forward(self, images):
            logits = np.zeros((len(images), classes), np.float32)
            alive.append(weakref.ref(logits))
            assert sum(one() is not None for one in alive) <= 2  # this batch's, and the one before
            return torch.from_numpy(logits)

    task = Classification(Logits(), Preprocessing((1, 1), (0.5,) * 3, (0.25,) * 3))
    batch = {"images": torch.zeros(4, 1, 1, 3), "labels": torch.zeros(4, dtype=torch.long)}
    assert task.evaluate([batch] * 5, World.current("cpu"))["count"] == 20
