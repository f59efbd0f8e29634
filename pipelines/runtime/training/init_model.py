"""`model.init`: a run that starts from a trained model takes that model's architecture and normalisation."""

import functools
import json

from torch import nn

from couplformer.models.factory import FROM_THE_DATA
from couplformer.saved import CONFIG, ModelConfig, config_of
from pipelines.runtime.config.loading import changed
from pipelines.runtime.config.recipe import AUTO, Recipe
from pipelines.runtime.errors import UsageError
from pipelines.runtime.inputs.models import absolute, model_place, open_model
from pipelines.runtime.locations import storage_location
from pipelines.runtime.storage.model_folders import model_fingerprint, saved_at
from pipelines.runtime.storage.run_folder import RunFolder

TRAINED_FOR = ("channels", "smallest_anchor")


def source_model(recipe: Recipe) -> nn.Module:
    """An attention class of the model's own is trusted if the recipe names one too."""
    place, storage = model_place(str(recipe.model.init)), storage_location(recipe.storage).uri
    return _opened(place, storage, "attention" in recipe.model.arguments, recipe.mlflow.uri, _version(place))


def note_origin(run: RunFolder, recipe: Recipe) -> None:
    """From here on the run no longer needs the model that it started from."""
    place, config = model_place(str(recipe.model.init)), json.loads(config_of(source_model(recipe)).to_json())
    run.origin.write_json({"place": place, "fingerprint": model_fingerprint(place), "config": config})


def noted_origin(recipe: Recipe) -> ModelConfig | None:
    """The configuration that `model.init` had when the recipe's run began, if it has."""
    file = RunFolder(storage_location(recipe.storage) / str(recipe.name)).origin
    if not file.is_file() or (origin := file.read_json())["place"] != absolute(str(recipe.model.init)):
        return None
    return ModelConfig.from_json(json.dumps(origin["config"]), file)


def inherited(recipe: Recipe) -> Recipe:
    """The recipe, with what it leaves open filled in from `model.init`."""
    if recipe.model.init is None:
        return recipe
    config = noted_origin(recipe) or config_of(source_model(recipe))
    if recipe.model.name != AUTO and recipe.model.name.split(".")[0] != config.name.split(".")[0]:
        raise UsageError(f"model.init is a {config.name}, not a {recipe.model.name}; add model.name={AUTO}")
    arguments = {key: value for key, value in config.arguments.items() if key not in FROM_THE_DATA}
    model = arguments | recipe.model.arguments | {"name": config.name, "init": absolute(recipe.model.init)}
    data: dict[str, object] = {"mean": config.preprocessing.mean, "std": config.preprocessing.std}
    if config.task == recipe.task:
        data["image_size"] = config.preprocessing.size
    if recipe.task == "classification" and config.preprocessing.fit in ("squash", "pad"):
        data["fit"] = config.preprocessing.fit
    heads = {key: value for key, value in (config.detector or {}).items() if key in TRAINED_FOR}
    heads = heads | recipe.detection.model_dump(exclude_unset=True) if recipe.task == "detection" else {}
    return changed(
        recipe, {"model": model, "detection": heads, "data": data | recipe.data.model_dump(exclude_none=True)}
    )


def _version(place: str) -> float | None:
    folder = saved_at(place)
    return (folder / CONFIG).path.stat().st_mtime if folder and folder.is_local else None


@functools.lru_cache(maxsize=1)  # checking, planning and starting a run each need it
def _opened(place: str, storage: str, trust_code: bool, mlflow_uri: str | None, version: float | None) -> nn.Module:
    return open_model(place, storage, trust_code, mlflow_uri)
