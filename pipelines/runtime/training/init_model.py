"""`model.init`: a run that starts from a trained model takes that model's architecture and normalisation."""

import difflib
import functools
import json
import os
import shlex
import tempfile
from pathlib import Path
from typing import Any

from torch import nn

from couplformer import pretrained, user_code
from couplformer.models import factory
from couplformer.preprocessing import Preprocessing
from couplformer.saved import CONFIG, ModelConfig, attach_config, config_of, model_folder
from couplformer.transfer import starting_weights
from data_prep.files import Location
from data_prep.manifest import Manifest
from pipelines.runtime.config.keys import flatten
from pipelines.runtime.config.loading import changed
from pipelines.runtime.config.recipe import AUTO, Recipe
from pipelines.runtime.console.output import printable
from pipelines.runtime.errors import UsageError
from pipelines.runtime.inputs.models import absolute, local_copy, model_address, open_model
from pipelines.runtime.locations import storage_location
from pipelines.runtime.storage.model_folders import model_fingerprint, names_folder, saved_at
from pipelines.runtime.storage.run_folder import RunFolder
from pipelines.runtime.tasks.registry import task_named

MOST_LINES = 20  # of a difference that is shown


def source_model(recipe: Recipe) -> nn.Module:
    """Load `model.init`. Its code is trusted if the recipe runs the very same."""
    address = model_address(str(recipe.model.init))
    storage = storage_location(recipe.storage).uri
    names = tuple(map(user_code.name_of, recipe.code_references))
    version = _version(address), user_code.fingerprint(user_code.collect(names))
    return _opened(address, storage, names, recipe.mlflow.uri, version)


def source_config(recipe: Recipe) -> ModelConfig:
    """Describe `model.init`. A pretrained model is not downloaded for this."""
    name = _pretrained_name(recipe)
    return pretrained.describe(name) if name else config_of(source_model(recipe))


def check_start(recipe: Recipe, model: nn.Module, config: ModelConfig) -> None:
    """Refuse a `model.init` whose weights do not fit the model. A pretrained one is downloaded only if they do."""
    if name := _pretrained_name(recipe):
        described = pretrained.describe(name)
        _check_whole_patches(model, config)
        starting_weights(attach_config(factory.skeleton(name, described.arguments), described), model, config)
        source_model(recipe)
    elif not source_config(recipe).preprocessing.depth:  # or its first layer may fit only the real data
        starting_weights(source_model(recipe), model, config)


def _pretrained_name(recipe: Recipe) -> str | None:
    address = absolute(str(recipe.model.init))
    return address if pretrained.is_pretrained_name(address) else None


def _check_whole_patches(model: nn.Module, config: ModelConfig) -> None:
    """A plain ViT would drop the pixels beyond its last whole patch."""
    size = config.preprocessing.size
    if (patch := factory.patch_side(model)) and any(side % patch for side in size):
        fitting = ", ".join(str(side + -side % patch) for side in size)
        raise UsageError(f"{config.name} needs sides that are multiples of {patch}; set 'data.image_size=[{fitting}]'")


def note_origin(run: RunFolder, recipe: Recipe) -> None:
    """Record `model.init` in the run, which from then on no longer needs that model."""
    address = model_address(str(recipe.model.init))
    config = json.loads(config_of(source_model(recipe)).to_json())
    run.origin.write_json({"place": address, "fingerprint": model_fingerprint(address), "config": config})


def noted_origin(recipe: Recipe) -> ModelConfig | None:
    """Read the configuration that `model.init` had when the recipe's run began, if it has."""
    file = RunFolder(storage_location(recipe.storage) / str(recipe.name)).origin
    if not file.is_file() or (origin := file.read_json())["place"] != absolute(str(recipe.model.init)):
        return None
    return ModelConfig.from_json(json.dumps(origin["config"]), file)


def inherited(recipe: Recipe, manifest: Manifest | None = None) -> Recipe:
    """Fill in from `model.init` what the recipe leaves open. `manifest` describes the data, once that is known."""
    if recipe.model.init is None:
        return recipe
    noted = noted_origin(recipe)
    config = noted or source_config(recipe)
    if recipe.model.name != AUTO and _architecture(recipe.model.name) != _architecture(config.name):
        raise UsageError(f"model.init is a {config.name}, not a {recipe.model.name}; add model.name={AUTO}")
    if recipe.model.name not in (AUTO, config.name, _architecture(config.name)):
        raise UsageError(
            f"model.name={recipe.model.name} has no effect, since the weights are those of {recipe.model.init}; "
            f"write model.init={recipe.model.name}"
        )
    own = {} if _pretrained_name(recipe) else config.arguments  # a pretrained model's only say how to load it
    arguments = {key: value for key, value in own.items() if key not in factory.FROM_THE_DATA}
    offered: dict[str, Any] = {}
    if _has_same_input(config.preprocessing, manifest):
        offered = _normalisation(config.preprocessing, manifest)
    else:
        arguments.pop("in_chans", None)
    model = arguments | recipe.model.arguments | {"name": config.name, "init": absolute(recipe.model.init)}
    if not noted:
        _check_code(config, (model["name"], model.get("attention")), model["init"])
    task, source_task = task_named(recipe.task), task_named(config.task)
    offered |= task.inherited_keys(config)
    is_same_family = (task.family or task.name) == (source_task.family or source_task.name)
    if is_same_family and not config.preprocessing.scale:  # a crop's size would not suit images that are resized to it
        offered["data.image_size"] = config.preprocessing.size
    given = flatten(recipe.model_dump(exclude_unset=True, exclude_none=True))
    given |= explicit_overrides(recipe)
    recipe = changed(recipe, {"model": model} | {key: value for key, value in offered.items() if key not in given})
    return changed(recipe, task.renumbered_keys(recipe, config, manifest)) if manifest else recipe


def explicit_overrides(recipe: Recipe) -> dict[str, Any]:
    """Return the heads' settings that the user set, which override those of `model.init`."""
    given = flatten(recipe.model_dump(exclude_unset=True))
    return {key: given[key] for key in task_named(recipe.task).head_keys if key in given}


def _check_code(source: ModelConfig, references: tuple[Any, ...], address: str) -> None:
    """Refuse to run a model's weights in another version of the user's code than the one that learned them."""
    kept = set(source.code_names) & set(map(user_code.name_of, references))
    with user_code.using(source.code):
        stored = user_code.collect(kept) if source.code else {}
    now = user_code.collect(kept)
    difference = [
        line
        for path, old in stored.items()
        for line in difflib.unified_diff(
            old.splitlines(), now.get(path, "").splitlines(), f"{path} (stored)", f"{path} (here)", n=0, lineterm=""
        )
    ]
    if not difference:
        return
    code = RunFolder(Location(address.removesuffix("/model").removesuffix("/last"))).code
    copy = code.uri if names_folder(address) and code.is_local and code.children() else "FOLDER"
    where = "" if copy == code.uri else f", after writing there the files under `code` in the model's {CONFIG}"
    raise UsageError(
        f"{address} was trained with other code than is here now:\n"
        + "\n".join(map(printable, difference[:MOST_LINES]))
        + f"\nUndo the edit, or set PYTHONPATH={shlex.quote(copy)}{where}."
    )


def _architecture(name: str) -> str:
    return user_code.name_of(name) or name.split(".")[0]


def _has_same_input(preprocessing: Preprocessing, manifest: Manifest | None) -> bool:
    """Tell whether a model's channels and normalisation suit the data. If they do not, the data's own are taken."""
    if manifest is None or not manifest.depth:
        return not preprocessing.depth
    return (manifest.depth, len(manifest.mean)) == (preprocessing.depth, preprocessing.bands)


def _normalisation(preprocessing: Preprocessing, manifest: Manifest | None) -> dict[str, Any]:
    """Return the keys under which a value becomes the same input as before. At full depth, the range may have moved."""
    if not (manifest and manifest.depth and manifest.pixel_range):
        return {"data.mean": preprocessing.mean, "data.std": preprocessing.std}
    black, white = manifest.pixel_range
    old_black, old_white = preprocessing.pixel_range or (black, white)
    scale = (old_white - old_black) / (white - black)
    shift = (old_black - black) / (white - black)
    return {
        "data.mean": [mean * scale + shift for mean in preprocessing.mean],
        "data.std": [std * scale for std in preprocessing.std],
    }


def _version(address: str) -> float | None:
    folder = saved_at(address)
    return (folder / CONFIG).path.stat().st_mtime if folder and folder.is_local else None


@functools.lru_cache(maxsize=1)  # checking, planning and starting a run each need it
def _opened(address: str, storage: str, names: tuple[str, ...], mlflow_uri: str | None, version: object) -> nn.Module:
    with tempfile.TemporaryDirectory() as scratch:
        local = local_copy(address, Path(scratch), storage, mlflow_uri)
        if not os.path.exists(local):
            return open_model(address, storage)
        config = ModelConfig.read(model_folder(local) / CONFIG)
        is_named = set(config.code_names) <= set(names)
        return open_model(local, storage, is_named and config.code.items() <= user_code.collect(names).items())
