"""What a run's model takes: its channels, its depth and its normalisation, from the recipe and the data."""

from dataclasses import replace

from couplformer.preprocessing import LUMA, Preprocessing
from data_prep.images import MAX_CHANNELS
from data_prep.manifest import Manifest
from pipelines.runtime.config.recipe import Recipe
from pipelines.runtime.errors import UsageError
from pipelines.runtime.tasks.specification import TaskSpec

CHANNELS = (1, 3)  # grey and RGB
COLOUR_POLICIES = ("auto_augment", "rand_augment", "color_jitter")


def preprocessing_for(recipe: Recipe, task: TaskSpec, manifest: Manifest) -> Preprocessing:
    """Images are normalised as the manifest says, unless the recipe says otherwise."""
    bands = len(manifest.mean)
    channels = recipe.model.arguments.get("in_chans", bands)
    if bands not in CHANNELS:
        _check_for_bands(recipe, channels, bands)
    elif channels not in ((3,) if task.takes_only_rgb else (1, 3)):
        allowed = "3 (RGB)" if task.takes_only_rgb else "3 (RGB) or 1 (grey)"
        raise UsageError(f"model.in_chans must be {allowed} for {task.noun} of grey or RGB images")
    return Preprocessing(
        task.image_size(recipe),
        _per_channel("mean", recipe.data.mean or tuple(manifest.mean), channels),
        _per_channel("std", recipe.data.std or tuple(manifest.std), channels),
        fit=recipe.data.fit or "crop",
        pixel_range=(manifest.pixel_range[0], manifest.pixel_range[1]) if manifest.pixel_range else None,
        depth=manifest.depth,
        bands=bands if manifest.depth else None,
    )


def as_the_recipe_expects(stand_in: Manifest, recipe: Recipe, task: TaskSpec) -> Manifest:
    """Give made-up data the channels that the recipe speaks of, since the real data may have them."""
    bands = recipe.model.arguments.get("in_chans") or max(len(recipe.data.mean or ()), len(recipe.data.std or ()), 1)
    if bands in CHANNELS or bands not in range(1, MAX_CHANNELS + 1) or task.takes_only_rgb:
        return stand_in
    return replace(stand_in, mean=[0.0] * bands, std=[1.0] * bands, depth="float")


def _check_for_bands(recipe: Recipe, channels: object, bands: int) -> None:
    if channels != bands:
        raise UsageError(f"the images have {bands} channels; remove model.in_chans")
    if asked := [name for name in COLOUR_POLICIES if getattr(recipe.augment, name)]:
        raise UsageError(f"augment.{asked[0]} changes colours, and images of {bands} channels have none; turn it off")


def _per_channel(key: str, values: tuple[float, ...], channels: int) -> tuple[float, ...]:
    if len(values) == 3 and channels == 1:
        return (round(sum(share * value for share, value in zip(LUMA, values, strict=True)), 6),)
    if len(values) not in (1, channels):
        raise UsageError(f"data.{key} needs one number or {'three' if channels in CHANNELS else channels}")
    return values * (channels // len(values))
