"""A recipe with everything resolved against its data and its model, checked before any worker starts."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from couplformer import saved
from couplformer.analysis.capture import check_analysable
from couplformer.models import factory
from couplformer.preprocessing import LUMA, Preprocessing
from couplformer.saved import ModelConfig
from couplformer.training.augmentation import crop_kind
from couplformer.training.optimisation import total_steps
from couplformer.transfer import starting_weights
from data_prep.dataset import PreparedSet
from data_prep.files import Location
from data_prep.manifest import Manifest
from data_prep.order import steps_per_epoch
from pipelines.runtime.cluster.user_code import UserCode
from pipelines.runtime.config.recipe import Recipe
from pipelines.runtime.errors import UsageError
from pipelines.runtime.tasks.checks import check_metric
from pipelines.runtime.training import init_model

CROP_PCT = 0.875
DETECTION_SIZE = (800, 1333)


@dataclass(frozen=True)
class Plan:
    recipe: Recipe
    run: Location
    data: Location
    fingerprint: str
    scored_split: str | None
    config: ModelConfig
    parameters: int
    steps: int
    code: UserCode

    def starting_weights(self) -> dict[str, torch.Tensor]:
        return starting_weights(init_model.source_model(self.recipe), saved.build(self.config), self.config.classes)


def check_model(recipe: Recipe) -> None:
    """Refuse a model that cannot be built, before any time goes into its data."""
    recipe = init_model.inherited(recipe)
    name, size = recipe.model.name, image_size(recipe)
    if recipe.train.keep_best:
        check_metric(recipe.train.keep_best, recipe)
    config = _config(recipe, ["one", "other"], (0.0,) * 3, (1.0,) * 3, masks=True)
    model = saved.build(config)
    if recipe.model.init and not init_model.noted_origin(recipe):
        starting_weights(init_model.source_model(recipe), model, config.classes)
    if recipe.analysis.track:
        check_analysable(model)
    if recipe.task == "classification":
        shape = min(2, recipe.train.micro_batch_size or 2), config.preprocessing.channels, *size
        return factory.check_trainable(model, name, shape, recipe.train.grad_checkpointing)
    try:
        if recipe.train.grad_checkpointing:
            model.set_grad_checkpointing(True)  # type: ignore[operator]
        model.freeze_unused()  # type: ignore[operator]
    except (RuntimeError, AssertionError, ValueError, AttributeError, TypeError) as error:
        raise UsageError(f"{name} cannot be a backbone for images of any size: {error}") from error


def image_size(recipe: Recipe) -> tuple[int, int]:
    """Height and width; for detection, the short side and the limit of the long one."""
    size = recipe.data.image_size
    if recipe.task == "detection":
        short, long = DETECTION_SIZE
        sides = (size, round(size * long / short)) if isinstance(size, int) else size or DETECTION_SIZE
        return min(sides), max(sides)
    size = size or factory.default_config(recipe.model.name)["input_size"][1:]
    return (size, size) if isinstance(size, int) else (size[0], size[1])


def make_plan(recipe: Recipe, storage: Location, data: PreparedSet) -> Plan:
    recipe, manifest = init_model.inherited(recipe), data.manifest
    _check_data(recipe, manifest)
    _check_choices(recipe, data)
    steps = total_steps(recipe.train, steps_per_epoch(len(data.split("train")), recipe.train.batch_size))
    config = _config(recipe, manifest.classes, tuple(manifest.mean), tuple(manifest.std), manifest.masks)
    model = saved.build(config)
    body = model.get_submodule("backbone.body") if config.detector else model
    arguments = factory.resolved_arguments(body, config.arguments)
    config = replace(
        config,
        arguments=arguments,
        category_ids=manifest.category_ids,
        data_fingerprint=manifest.fingerprint,
        data_holdout=data.holdout,
        threshold=recipe.train.threshold if isinstance(recipe.train.threshold, float) else None,
    )

    tree: dict[str, Any] = recipe.model_dump()
    tree |= {"storage": storage.uri, "model": {"name": config.name, "init": recipe.model.init, **arguments}}
    framing = config.preprocessing
    tree["data"] |= {"image_size": framing.size, "mean": framing.mean, "std": framing.std, "holdout": data.holdout}
    tree["data"] |= {} if config.detector else {"crop_pct": framing.crop_pct, "fit": framing.fit}
    if "img_size" not in recipe.model.arguments:  # these two follow from the data, also when this recipe is reused
        tree["model"].pop("img_size", None)
    tree["model"].pop("num_classes", None)
    return Plan(
        Recipe(**tree),
        storage / str(recipe.name),
        data.folder,
        manifest.fingerprint,
        data.scored_split,
        config,
        sum(parameter.numel() for parameter in model.parameters()),
        steps,
        UserCode.of(arguments.get("attention")),
    )


def _check_data(recipe: Recipe, manifest: Manifest) -> None:
    path, classes = recipe.data.path, len(manifest.classes)
    if manifest.task != recipe.task:
        remedy = "coco or coco-small" if manifest.task == "detection" else "finetune"
        raise UsageError(f"{path} is data for {manifest.task}, and this recipe is for {recipe.task}; try {remedy}")
    if recipe.model.arguments.get("num_classes", classes) != classes:
        raise UsageError(f"the data has {classes} classes; remove model.num_classes")
    if recipe.task == "classification" and classes < 2:
        raise UsageError(f"{path} has only one class, {manifest.classes[0]!r}; training needs two or more")
    if recipe.detection.masks is True and not manifest.masks:
        raise UsageError(f"{path} has boxes but no masks; remove detection.masks")


def _check_choices(recipe: Recipe, data: PreparedSet) -> None:
    train, classes = recipe.train, data.manifest.classes
    if isinstance(train.threshold, float) and len(classes) != 2:
        raise UsageError(f"train.threshold is for two classes, and the data has {len(classes)}")
    if isinstance(train.class_weights, list) and len(train.class_weights) != len(classes):
        names = ", ".join(classes[:20]) + ", ..." * (len(classes) > 20)
        raise UsageError(f"train.class_weights needs one number for each of the {len(classes)} classes: {names}")
    if train.keep_best:
        check_metric(train.keep_best, recipe, classes, data.manifest.masks and bool(recipe.detection.masks))
    chooses = "keep_best" if train.keep_best else "threshold" if train.threshold is True and len(classes) == 2 else None
    if chooses and data.scored_split != "val":
        raise UsageError(f"train.{chooses} makes a choice, which must not be done on test; set data.holdout=auto")


def _per_channel(key: str, values: tuple[float, ...], channels: int) -> tuple[float, ...]:
    if len(values) not in (1, 3):
        raise UsageError(f"data.{key} needs one number or three")
    if len(values) == 3 and channels == 1:
        return (round(sum(share * value for share, value in zip(LUMA, values, strict=True)), 6),)
    return values * (channels // len(values))


def _config(
    recipe: Recipe, classes: list[str], mean: tuple[float, ...], std: tuple[float, ...], masks: bool
) -> ModelConfig:
    """`mean`, `std` and `masks` are the data's, which hold unless the recipe says otherwise."""
    name, size, given = recipe.model.name, image_size(recipe), recipe.model.arguments
    channels, fit = given.get("in_chans", 3), recipe.data.fit or "crop"
    if channels not in (1, 3) or (channels == 1 and recipe.task == "detection"):
        raise UsageError("model.in_chans must be 3 (RGB) or, for a classifier, 1 (grey)")
    mean = _per_channel("mean", recipe.data.mean or mean, channels)
    preprocessing = Preprocessing(size, mean, _per_channel("std", recipe.data.std or std, channels), fit=fit)
    if recipe.task == "detection":
        heads = recipe.detection.model_dump(exclude={"min_scale"}) | {"masks": masks and bool(recipe.detection.masks)}
        preprocessing = replace(preprocessing, fit="within", interpolation="bilinear")
        return ModelConfig(name, given, preprocessing, classes, "detection", detector=heads)
    zooms = fit == "crop" and crop_kind(recipe.augment, size) == "resized"
    crop_pct = recipe.data.crop_pct or (CROP_PCT if zooms else 1.0)
    arguments = factory.sized_arguments(name, given | {"num_classes": len(classes)}, size)
    return ModelConfig(name, arguments, replace(preprocessing, crop_pct=crop_pct), classes)
