import numpy as np
import pytest
import timm
import torch
from sklearn.linear_model import LogisticRegression
from torch import nn

from couplformer.preprocessing import Preprocessing
from couplformer.tasks.classification import Classification
from couplformer.training import linear_head


def fitted(features, labels, folds):
    layer = nn.Linear(features.shape[1], int(labels.max()) + 1)
    task = Classification(layer, Preprocessing((8, 8), (0.5,) * 3, (0.25,) * 3))
    return layer, linear_head.fit(task, layer, torch.tensor(features).float(), torch.tensor(labels), folds)


def test_the_head_is_logistic_regression_on_centred_and_scaled_features():
    labels = np.arange(30) % 3
    features = 50 + 7 * (np.random.default_rng(0).normal(size=(30, 8)) + np.eye(8)[labels])
    layer, _ = fitted(features, labels, np.full(30, -1))
    strength, gain = linear_head.UNVALIDATED
    centred = features - features.mean(0)
    inputs = np.column_stack([centred / np.sqrt(np.square(centred).sum(1).mean()), np.ones(30)])
    expected = LogisticRegression(C=1 / (30 * strength), fit_intercept=False, tol=1e-8).fit(inputs, labels)
    logits = layer(torch.tensor(features).float()).detach().numpy()
    assert logits / gain == pytest.approx(expected.decision_function(inputs), abs=0.05)


def test_the_labels_of_noise_are_learned_and_score_as_chance():
    labels = np.arange(40) % 2
    right = []
    for seed in range(10):
        features = np.random.default_rng(seed).normal(size=(40, 100))
        layer, fit = fitted(features, labels, np.arange(40) // 8)
        assert (layer(torch.tensor(features).float()).argmax(1) == fit.labels).all()
        right.append((fit.held_out_logits.argmax(1) == fit.labels).float().mean())
    assert np.mean(right) == pytest.approx(0.5, abs=0.06)


def test_features_that_never_vary_give_a_finite_head():
    layer, _ = fitted(np.ones((4, 3)), np.array([0, 1, 0, 1]), np.array([0, 0, 1, 1]))
    assert layer(torch.ones(3)).softmax(0).tolist() == pytest.approx([0.5, 0.5], abs=1e-3)


def test_only_a_layer_whose_outputs_are_the_models_is_a_head():
    model = timm.create_model("couplformer_micro", dim=16, depths=1)
    assert linear_head.last_layer(model, (3, 8, 8)) is model.get_classifier()
    assert linear_head.last_layer(nn.Sequential(nn.Flatten(), nn.Linear(192, 4), nn.Tanh()), (3, 8, 8)) is None
