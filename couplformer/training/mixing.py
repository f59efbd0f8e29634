"""Mixup and CutMix between adjacent positions. A pair is always on one rank, so mixing needs no communication."""

import math
from dataclasses import dataclass

import numpy as np

from couplformer.training import draws
from couplformer_settings.training import AugmentSettings

Box = tuple[int, int, int, int]  # top, bottom, left, right


@dataclass(frozen=True)
class Mix:
    """What happens to the images `first` and `first + 1`. They swap a `box`, or without one they are blended."""

    first: int
    weight: float  # of each image's own label
    box: Box | None = None


def mix_pairs(
    images: np.ndarray, labels: np.ndarray, positions: np.ndarray, settings: AugmentSettings, seed: int
) -> dict[str, np.ndarray]:
    """Mix `images` in place. Returns each sample's second label and its own label's weight; an odd one out is kept."""
    mixes = draw_mixes(positions, (images.shape[1], images.shape[2]), settings, seed)
    for mix in mixes:
        pair = images[mix.first : mix.first + 2]
        if mix.box:
            top, bottom, left, right = mix.box
            patches = pair[:, top:bottom, left:right]
            patches[:] = patches[::-1].copy()
        else:
            weight = np.float32(mix.weight)
            blended = weight * pair + (1 - weight) * pair[::-1]
            pair[:] = np.rint(blended) if pair.dtype == np.uint8 else blended
    return mixed_labels(labels, mixes)


def draw_mixes(positions: np.ndarray, size: tuple[int, int], settings: AugmentSettings, seed: int) -> list[Mix]:
    firsts = positions[:-1:2]
    mixed, prefers_cutmix = (draws.uniforms(seed, "mix", firsts, 2) < (settings.mix_probability, 0.5)).T
    keys = {name: draws.keys(seed, name, firsts) for name in ("mixup", "cutmix")}
    mixes = []
    for pair in np.flatnonzero(mixed).tolist():
        if settings.cutmix and (prefers_cutmix[pair] or not settings.mixup):
            mixes.append(_cutmix(2 * pair, size, settings.cutmix, np.random.default_rng(keys["cutmix"][pair])))
        else:
            generator = np.random.default_rng(keys["mixup"][pair])
            mixes.append(Mix(2 * pair, generator.beta(settings.mixup, settings.mixup)))
    return mixes


def mixed_labels(labels: np.ndarray, mixes: list[Mix]) -> dict[str, np.ndarray]:
    firsts = np.arange(0, len(labels) - 1, 2)
    other_labels = labels.copy()
    other_labels[firsts] = labels[firsts + 1]
    other_labels[firsts + 1] = labels[firsts]
    weights = np.ones(len(labels), dtype=np.float32)
    for mix in mixes:
        weights[mix.first : mix.first + 2] = mix.weight
    return {"other_labels": other_labels, "weights": weights}


def _cutmix(first: int, size: tuple[int, int], alpha: float, generator: np.random.Generator) -> Mix:
    side = math.sqrt(1 - generator.beta(alpha, alpha))
    edges = []
    for length in size:
        centre = int(generator.integers(length))
        half = int(length * side) // 2
        edges += [max(0, centre - half), min(length, centre + half)]
    top, bottom, left, right = edges
    area = (bottom - top) * (right - left)  # of the box as the border clipped it
    return Mix(first, 1 - area / math.prod(size), (top, bottom, left, right))
