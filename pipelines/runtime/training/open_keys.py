"""The keys that a recipe leaves open. A new run takes them from its data, and a stored one goes on as it began."""

import logging
from collections.abc import Collection
from typing import Any

import numpy as np

from couplformer.transfer import kept_classes
from data_prep.dataset import PreparedSet
from data_prep.files import Location
from pipelines.runtime.config.keys import flatten
from pipelines.runtime.config.loading import FORMERLY_ON, changed, validate
from pipelines.runtime.config.overrides import nest
from pipelines.runtime.config.recipe import Recipe
from pipelines.runtime.storage.records import has_former_defaults
from pipelines.runtime.storage.run_folder import RunFolder
from pipelines.runtime.tasks.registry import task_named
from pipelines.runtime.training import init_model
from pipelines.runtime.training.teacher import teachers_config

log = logging.getLogger(__name__)

MOST_IMAGES_FOR_A_HEAD = 10_000


def reopened(recipe: Recipe, data: PreparedSet, carried: Collection[str]) -> Recipe:
    """Leave open again those of the `carried` keys that no longer suit the data."""
    if not carried or data.manifest.task != recipe.task:
        return recipe
    start = init_model.noted_origin(recipe) or init_model.source_config(recipe)
    outgrown = [key for key in task_named(recipe.task).outgrown_keys(recipe, data, start) if key in carried]
    if not outgrown:
        return recipe
    log.info("These are chosen again, to suit the data as it is now: %s", ", ".join(outgrown))
    given = flatten(recipe.model_dump(exclude_unset=True))
    return validate(nest({key: value for key, value in given.items() if key not in outgrown}))


def filled_in(recipe: Recipe, storage: Location, data: PreparedSet) -> Recipe:
    task = task_named(recipe.task)
    teacher = teachers_config(recipe) if recipe.distill.teacher else None
    chosen = task.chosen_keys(recipe, data, teacher)
    if leaves_repeats_open(recipe):
        samples = data.split("train")
        chosen["data.repeats"] = task.repeats(changed(recipe, chosen), np.stack([samples.width, samples.height], 1))
    if recipe.train.fit_head is None and task.takes("train.fit_head"):
        # Not False, so that a run without a head compares equal with one of an earlier release.
        chosen["train.fit_head"] = not recipe.train.epochs or _starts_from_a_head(recipe, data) or None
    run = RunFolder(storage / str(recipe.name))
    if run.exists():
        began_with = run.recipe().flat()
        return changed(recipe, {key: began_with[key] for key in chosen | former_defaults(recipe)})
    return changed(recipe, former_defaults(recipe) if has_former_defaults(storage) else chosen)


def leaves_repeats_open(recipe: Recipe) -> bool:
    return recipe.data.repeats is None and task_named(recipe.task).takes("data.repeats")


def _starts_from_a_head(recipe: Recipe, data: PreparedSet) -> bool:
    """Tell whether fine-tuning is to begin with a fitted head. A last layer that knows some of the classes stays."""
    if not (recipe.model.init and recipe.train.keep_best) or recipe.distill.teacher:
        return False
    start = init_model.noted_origin(recipe) or init_model.source_config(recipe)
    is_new = start.is_head_only or start.task != recipe.task or not kept_classes(start, data.manifest.classes)
    return is_new and data.counts.get("train", 0) <= MOST_IMAGES_FOR_A_HEAD


def former_defaults(recipe: Recipe) -> dict[str, Any]:
    """Return the augmentations that the recipe leaves open, as versions up to 0.2.0 set them."""
    given = flatten(recipe.model_dump(exclude_unset=True))
    return {key: True for key in FORMERLY_ON if key not in given and task_named(recipe.task).takes(key)}
