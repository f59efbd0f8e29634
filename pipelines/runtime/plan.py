"""A recipe with everything resolved against its data and its model, checked before any worker starts."""

from dataclasses import dataclass
from typing import Any

from couplformer.analysis.capture import check_analysable
from couplformer.models import factory
from couplformer.preprocessing import Preprocessing
from couplformer.saved import ModelConfig
from couplformer.training.augmentation import crop_kind
from couplformer.training.optimisation import total_steps
from data_prep.dataset import PreparedSet
from data_prep.files import Location
from data_prep.order import steps_per_epoch
from pipelines.runtime.errors import UsageError
from pipelines.runtime.recipe import Recipe
from pipelines.runtime.user_code import UserCode

CROP_PCT = 0.875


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


def check_model(recipe: Recipe) -> None:
    """Refuse a model that cannot be built, before any time goes into its data."""
    name, size = recipe.model.name, image_size(recipe)
    if recipe.model.arguments.get("in_chans", 3) != 3:
        raise UsageError("images are read as RGB, so a recipe's model.in_chans must be 3")
    model = factory.create(name, factory.sized_arguments(name, recipe.model.arguments, size))
    if recipe.analysis.track:
        check_analysable(model)
    factory.check_trainable(
        model, name, size, min(2, recipe.train.micro_batch_size or 2), recipe.train.grad_checkpointing
    )


def image_size(recipe: Recipe) -> tuple[int, int]:
    size = recipe.data.image_size or factory.default_config(recipe.model.name)["input_size"][1:]
    return (size, size) if isinstance(size, int) else (size[0], size[1])


def make_plan(recipe: Recipe, storage: Location, data: PreparedSet) -> Plan:
    manifest, name, size = data.manifest, recipe.model.name, image_size(recipe)
    classes = len(manifest.classes)
    if recipe.model.arguments.get("num_classes", classes) != classes:
        raise UsageError(f"the data has {classes} classes; remove model.num_classes")
    if classes < 2:
        raise UsageError(f"{recipe.data.path} has only one class, {manifest.classes[0]!r}; training needs two or more")
    steps = total_steps(recipe.train, steps_per_epoch(len(data.split("train")), recipe.train.batch_size))

    preprocessing = Preprocessing(
        size=size,
        mean=recipe.data.mean or tuple(manifest.mean),
        std=recipe.data.std or tuple(manifest.std),
        crop_pct=recipe.data.crop_pct or (CROP_PCT if crop_kind(recipe.augment, size) == "resized" else 1.0),
    )
    arguments = factory.sized_arguments(name, recipe.model.arguments | {"num_classes": classes}, size)
    model = factory.create(name, arguments)
    trained_on: dict[str, Any] = {"data_fingerprint": manifest.fingerprint, "data_holdout": recipe.data.holdout}
    config = ModelConfig(
        name, factory.resolved_arguments(model, arguments), preprocessing, manifest.classes, **trained_on
    )

    tree: dict[str, Any] = recipe.model_dump()
    tree |= {"storage": storage.uri, "model": {"name": name, **config.arguments}}
    tree["data"] |= {"image_size": size, "crop_pct": preprocessing.crop_pct}
    tree["data"] |= {"mean": preprocessing.mean, "std": preprocessing.std}
    if "img_size" not in recipe.model.arguments:  # these two follow from the data, also when this recipe is reused
        tree["model"].pop("img_size", None)
    tree["model"].pop("num_classes")
    parameters = sum(parameter.numel() for parameter in model.parameters())
    run = storage / str(recipe.name)
    return Plan(
        Recipe(**tree),
        run,
        data.folder,
        manifest.fingerprint,
        data.scored_split,
        config,
        parameters,
        steps,
        UserCode.of(arguments.get("attention")),
    )
