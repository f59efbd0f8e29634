"""Which of the values in a set's masks are a segmenter's classes, and what each counts for."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from couplformer.saved import ModelConfig
from couplformer.tasks.segmentation.masks import IGNORED
from data_prep.manifest import Manifest
from pipelines.runtime.config.recipe import Recipe
from pipelines.runtime.errors import UsageError
from pipelines.runtime.tasks.specification import unknown_classes

MOST_CLASSES = IGNORED
LARGEST_WEIGHT = 10.0  # as a multiple of the commonest class's
WHITE = "255"  # as a value in a source, and as the name of what is stored as 255


def by_value(manifest: Manifest) -> dict[int, str]:
    """Name every value that the masks hold, the ignored one included."""
    classes = dict(zip(manifest.category_ids or range(len(manifest.classes)), manifest.classes, strict=True))
    return classes | ({255: WHITE} if manifest.has_255 else {})


def _source_keys(manifest: Manifest) -> dict[int, Sequence[str]]:
    """List what stood for each stored value in the source. A set of version 0.2.0 says so only of 255."""
    keys = manifest.mask_reading["keys"] if manifest.mask_reading else []
    return dict(zip(manifest.category_ids or (), keys, strict=False)) | ({255: [WHITE]} if manifest.has_255 else {})


def ignored_value(asked: int | None, manifest: Manifest) -> int | None:
    """Resolve `data.ignore`. Where the set's values were renumbered, it may also be the source's value."""
    if asked in (None, 255, *by_value(manifest)):
        return asked
    return next((value for value, keys in _source_keys(manifest).items() if str(asked) in keys), asked)


def reading_of(manifest: Manifest) -> dict[str, Any]:
    """Return what a model keeps of how its masks were read: for each value or colour in the source, its class."""
    if not manifest.mask_reading:
        return {}
    names = by_value(manifest)
    classes: dict[str, str | None] = {}
    for value, keys in _source_keys(manifest).items():
        for key in keys:
            classes[key] = None if key in classes else names[value]  # where folders give the classes, keys do not
    # Among several classes, white is not just another way to save the second.
    if len(manifest.classes) > 2 and "#ffffff" not in classes:
        classes.setdefault(WHITE, WHITE)
    reading = manifest.mask_reading
    return {"reading": {"layout": reading["layout"], "list": reading["list"], "classes": classes}}


def _as_the_model_reads(config: ModelConfig, manifest: Manifest) -> dict[int, str]:
    """Name a set's values as a model's own masks would have them, whichever classes happen to occur in the set.

    Only a class list of the set's own, which is not the model's, has the last word.
    """
    assert config.segmenter is not None
    known = [*config.classes, config.segmenter["ignored_class"]]
    # Without a class list, a class is named after its value or its colour.
    own = config.segmenter.get("reading") or {"list": None, "classes": dict(zip(known, known, strict=True))}
    names = by_value(manifest)
    lists = {own["list"], manifest.mask_reading["list"] if manifest.mask_reading else None} - {None}
    if len(lists) < 2:
        for value, keys in _source_keys(manifest).items():
            names[value] = next(filter(None, map(own["classes"].get, keys)), names[value])
    return names


def label_by_value(config: ModelConfig, manifest: Manifest) -> np.ndarray:
    """Map a set's mask values to a model's class numbers."""
    assert config.segmenter is not None
    labels = np.full(256, IGNORED, dtype=np.uint8)
    unknown = []
    names = _as_the_model_reads(config, manifest)
    ignored = {WHITE, config.segmenter["ignored_class"]}
    # The ignored class is known by its name. Only where the set has no such name does its value count.
    if config.segmenter["ignored_class"] not in names.values():
        ignored.add(names.get(config.segmenter["ignore"]))
    for value, name in names.items():
        if name in config.classes:
            labels[value] = config.classes.index(name)
        elif name not in ignored:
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
