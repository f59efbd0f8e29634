"""`train --dry-run`: how the data would be read and what would be trained, with nothing written and no Ray."""

from dataclasses import replace
from typing import Any

import numpy as np

from data_prep.dataset import PreparedSet
from data_prep.errors import OneClassError
from data_prep.files import Location
from data_prep.holdout import USUAL_HOLDOUT
from data_prep.manifest import is_prepared
from data_prep.preparation import Reading, preview
from data_prep.selection import Patterns
from pipelines.runtime.config.loading import changed
from pipelines.runtime.config.recipe import Recipe
from pipelines.runtime.console.output import first_names
from pipelines.runtime.errors import UsageError
from pipelines.runtime.inputs.data import options_for
from pipelines.runtime.locations import input_text, storage_location
from pipelines.runtime.storage.prepared_sources import patterns_for, source_of
from pipelines.runtime.tasks.registry import task_named
from pipelines.runtime.training.open_keys import leaves_repeats_open
from pipelines.runtime.training.plan import ANY_DATA, check_model, count_steps, outline


def dry_run(recipe: Recipe) -> dict[str, Any]:
    check_model(recipe)
    location = Location.of(input_text(recipe.data.path))
    warnings: list[str] = []
    patterns = patterns_for(location, recipe.data.patterns)
    if is_prepared(location) and patterns == patterns_for(location):
        data = PreparedSet(location, recipe.data.held_out, recipe.data.draw)
        layout = "prepared"
        manifest = data.manifest
        splits = data.counts
    else:
        reading = _reading(source_of(location) or input_text(recipe.data.path), recipe, patterns)
        layout = reading.layout
        warnings = list(reading.warnings)
        manifest = replace(ANY_DATA, task=reading.task, classes=reading.classes, category_ids=reading.mask_values)
        if reading.depth:
            bands = reading.depth.channels
            manifest = replace(manifest, mean=[0.0] * bands, std=[1.0] * bands, depth=reading.depth.kind)
        splits = _with_holdout(reading, recipe)
    if "train" not in splits:
        raise UsageError(f"{recipe.data.path} has no 'train' split; it has {', '.join(splits)}")
    config, parameters = outline(recipe, manifest)
    is_size_open = recipe.detection.head == "centres" and not recipe.data.image_size
    is_estimate = leaves_repeats_open(recipe)
    if is_estimate:  # no image is opened here, so each is taken to be as large as a crop
        sizes = np.tile(config.preprocessing.size[::-1], (splits["train"], 1))
        recipe = changed(recipe, {"data.repeats": task_named(recipe.task).repeats(recipe, sizes)})
    return {
        "run": (storage_location(recipe.storage) / str(recipe.name)).uri,
        "layout": layout,
        "task": manifest.task,
        "classes": config.classes,
        "splits": splits,
        "warnings": warnings,
        "model": config.name,
        "parameters": parameters,
        "image_size": None if is_size_open else list(config.preprocessing.size),
        "batch_size": recipe.train.batch_size,
        "steps": count_steps(recipe, splits["train"]),
        "more_steps_for_large_images": is_estimate,
    }


def _reading(source: str, recipe: Recipe, patterns: Patterns) -> Reading:
    options = options_for(patterns, recipe.data.draw)
    if recipe.data.held_out == 0:
        options = replace(options, holdout=0)
    try:
        return preview(source, options)
    except OneClassError:
        if recipe.distill.labels:
            raise
        return preview(source, replace(options, layout="folders"))


def _with_holdout(reading: Reading, recipe: Recipe) -> dict[str, int]:
    """Estimate the split that `data.holdout` makes. The real one depends on the images."""
    splits = reading.splits
    share = 1 / recipe.data.folds if recipe.data.folds else recipe.data.holdout
    if share == "auto":
        share = 0 if "val" in splits else USUAL_HOLDOUT
    if not share or "train" not in splits:
        return splits
    images = splits["train"] + splits.get("val", 0)
    held = round(share * images)
    return splits | {"train": images - held, "val": held}


def as_lines(plan: dict[str, Any]) -> list[str]:
    splits = ", ".join(f"{count:,} {name}" for name, count in plan["splits"].items())
    size = "on {} x {} pixels".format(*plan["image_size"]) if plan["image_size"] else "at a size that suits the objects"
    more = ", or more if the images are large" if plan["more_steps_for_large_images"] else ""
    steps = f"{plan['steps']:,} of {plan['batch_size']} images{more}" if plan["steps"] else "none; a head is fitted"
    return [
        f"Data:    {plan['task']}, layout {plan['layout']}: {splits}",
        f"Classes: {len(plan['classes'])}: {first_names(plan['classes'])}",
        *(f"Warning: {warning}" for warning in plan["warnings"]),
        f"Model:   {plan['model']}, {plan['parameters']:,} parameters, {size}",
        f"Steps:   {steps}",
        f"Run:     {plan['run']} (nothing was written)",
    ]
