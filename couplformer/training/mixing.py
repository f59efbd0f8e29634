"""Mixup and CutMix between adjacent positions. A pair is always on one rank, so mixing needs no communication."""

import math

import numpy as np

from couplformer.training import draws
from couplformer.training.settings import AugmentSettings


def mix_pairs(
    images: np.ndarray, labels: np.ndarray, positions: np.ndarray, settings: AugmentSettings, seed: int
) -> dict[str, np.ndarray]:
    """Mix `images` in place. Returns each sample's second label and its own label's weight; an odd one out is kept."""
    firsts = np.arange(0, len(labels) - 1, 2)
    other_labels = labels.copy()
    weights = np.ones(len(labels), dtype=np.float32)
    other_labels[firsts] = labels[firsts + 1]
    other_labels[firsts + 1] = labels[firsts]

    mixed, prefers_cutmix = (draws.uniforms(seed, "mix", positions[firsts], 2) < (settings.mix_probability, 0.5)).T
    keys = {name: draws.keys(seed, name, positions[firsts]) for name in ("mixup", "cutmix")}
    for pair in np.flatnonzero(mixed):
        both = slice(2 * pair, 2 * pair + 2)
        if settings.cutmix and (prefers_cutmix[pair] or not settings.mixup):
            weights[both] = _cutmix(images[both], settings.cutmix, np.random.default_rng(keys["cutmix"][pair]))
        else:
            weights[both] = _mixup(images[both], settings.mixup, np.random.default_rng(keys["mixup"][pair]))
    return {"other_labels": other_labels, "weights": weights}


def _mixup(pair: np.ndarray, alpha: float, generator: np.random.Generator) -> float:
    weight = np.float32(generator.beta(alpha, alpha))
    mixed = weight * pair + (1 - weight) * pair[::-1]
    pair[:] = np.rint(mixed) if pair.dtype == np.uint8 else mixed
    return float(weight)


def _cutmix(pair: np.ndarray, alpha: float, generator: np.random.Generator) -> float:
    side = math.sqrt(1 - generator.beta(alpha, alpha))
    box = []
    for length in pair.shape[1:3]:
        centre = generator.integers(length)
        half = int(length * side) // 2
        box.append(slice(max(0, centre - half), centre + half))
    patches = pair[:, box[0], box[1]]
    patches[:] = patches[::-1].copy()
    return 1 - patches.size / pair.size  # of the box as the border clipped it
