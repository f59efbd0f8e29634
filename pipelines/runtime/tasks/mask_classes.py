"""Which of the values in a set's masks are a segmenter's classes, and what each counts for."""

import numpy as np

from couplformer.saved import ModelConfig
from couplformer.tasks.segmentation.masks import IGNORED
from data_prep.manifest import Manifest
from pipelines.runtime.config.recipe import Recipe
from pipelines.runtime.errors import UsageError
from pipelines.runtime.tasks.specification import unknown_classes

MOST_CLASSES = IGNORED
LARGEST_WEIGHT = 10.0  # as a multiple of the commonest class's


def by_value(manifest: Manifest) -> dict[int, str]:
    """Name every value that the masks hold, the ignored one included."""
    classes = dict(zip(manifest.category_ids or range(len(manifest.classes)), manifest.classes, strict=True))
    return classes | ({255: "255"} if manifest.has_255 else {})


def label_by_value(config: ModelConfig, manifest: Manifest) -> np.ndarray:
    """Map a set's mask values to a model's class numbers. Classes are matched by name."""
    assert config.segmenter is not None
    labels = np.full(256, IGNORED, dtype=np.uint8)
    unknown = []
    names = by_value(manifest)
    # The ignored class is known by its name. Only where the set has no such name does its value count.
    ignored = next((value for value, name in names.items() if name == config.segmenter["ignored_class"]), None)
    for value, name in names.items():
        if name in config.classes:
            labels[value] = config.classes.index(name)
        elif value not in (255, config.segmenter["ignore"] if ignored is None else ignored):
            unknown.append(name)
    if unknown:
        raise UsageError(unknown_classes(unknown, config))
    return labels


def weights(recipe: Recipe, config: ModelConfig, manifest: Manifest) -> list[float] | None:
    """Resolve `train.class_weights`, scaled so that the average pixel counts once.

    `balanced` goes by the root of a class's share of the pixels. By the share itself, thin things come out swollen.
    """
    asked = recipe.train.class_weights
    if asked is None:
        return None
    known = dict(zip(manifest.classes, manifest.class_shares or (), strict=True))
    rest = 1 - sum(known.values())  # the pixels of 255, where that is a class
    shares = np.array([known.get(name, rest) for name in config.classes]).clip(min=1e-9)
    found = np.sqrt(shares.max() / shares).clip(max=LARGEST_WEIGHT) if asked == "balanced" else np.array(asked)
    return (found / np.average(found, weights=shares)).tolist()
