"""`model.init`: a run that starts from a trained model takes that model's architecture and normalisation."""

import functools
import os

from torch import nn

from couplformer.saved import config_of
from pipelines.runtime.errors import UsageError
from pipelines.runtime.models import model_place, open_model
from pipelines.runtime.recipe import AUTO, Recipe
from pipelines.runtime.recipe_loading import changed

NOT_INHERITED = ("num_classes", "img_size")
TRAINED_FOR = ("channels", "smallest_anchor")


def source_model(recipe: Recipe) -> nn.Module:
    """An attention class of the model's own is trusted if the recipe names one too."""
    place = model_place(str(recipe.model.init))
    return _opened(place, recipe.storage, "attention" in recipe.model.arguments, _version(place))


def inherited(recipe: Recipe) -> Recipe:
    """The recipe, with what it leaves open filled in from `model.init`."""
    if recipe.model.init is None:
        return recipe
    config = config_of(source_model(recipe))
    if recipe.model.name != AUTO and recipe.model.name.split(".")[0] != config.name.split(".")[0]:
        raise UsageError(f"model.init is a {config.name}, not a {recipe.model.name}; add model.name={AUTO}")
    arguments = {key: value for key, value in config.arguments.items() if key not in NOT_INHERITED}
    model = arguments | recipe.model.arguments | {"name": config.name, "init": model_place(recipe.model.init)}
    data: dict[str, object] = {"mean": config.preprocessing.mean, "std": config.preprocessing.std}
    if config.task == recipe.task:
        data["image_size"] = config.preprocessing.size
    if recipe.task == "classification" and config.preprocessing.fit in ("squash", "pad"):
        data["fit"] = config.preprocessing.fit
    heads = {key: value for key, value in (config.detector or {}).items() if key in TRAINED_FOR}
    heads = heads | recipe.detection.model_dump(exclude_defaults=True) if recipe.task == "detection" else {}
    return changed(
        recipe, {"model": model, "detection": heads, "data": data | recipe.data.model_dump(exclude_none=True)}
    )


def _version(place: str) -> float | None:
    files = (os.path.join(place, name) for name in ("config.json", "model/config.json"))
    return next((os.path.getmtime(file) for file in files if os.path.isfile(file)), None)


@functools.lru_cache(maxsize=1)  # checking, planning and starting a run each need it
def _opened(place: str, storage: str | None, trust_code: bool, version: float | None) -> nn.Module:
    return open_model(place, storage, trust_code)
