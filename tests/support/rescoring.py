"""Checking a saved model without the project's own loader, scorer or records."""

import pytest
import torch
from making import weights
from PIL import Image

import couplformer


def plain_scores(run, class_folders):
    """Score a run's model on the picture files themselves."""
    model = couplformer.load(run, trust_code=True)
    files = sorted(class_folders.glob("*/*.png"))
    images = torch.stack([torch.from_numpy(model.config.preprocessing(Image.open(file))) for file in files])
    labels = torch.tensor([model.config.classes.index(file.parent.name) for file in files])
    with torch.no_grad():
        logits = model(images)
    return {
        "top1": 100 * (logits.argmax(1) == labels).float().mean().item(),
        "eval_loss": torch.nn.functional.cross_entropy(logits, labels).item(),
    }


def assert_scores_are_the_models(reported, run, class_folders):
    scores = plain_scores(run, class_folders)
    assert {key: reported[key] for key in scores} == pytest.approx(scores, abs=1e-4)


def distance(run, other):
    """Return the largest difference between two runs' weights."""
    ours = weights(run)
    theirs = weights(other)
    assert ours.keys() == theirs.keys()
    return max((ours[key] - theirs[key]).abs().max().item() for key in ours)
