"""Resolving a MODEL argument: a folder, an MLflow run, a registered model or one of timm's pretrained models."""

import os
import tempfile
from pathlib import Path

from torch import nn

import couplformer
from couplformer import user_code
from couplformer.benchmark.cases import split_modes
from couplformer.pretrained import check_has_classes, describe, is_pretrained_name, load_pretrained
from couplformer.saved import CONFIG, WEIGHTS, ModelConfig
from data_prep.files import Location
from pipelines.runtime.config.loading import changed
from pipelines.runtime.config.recipe import Recipe
from pipelines.runtime.console.options import ModelOptions
from pipelines.runtime.errors import UsageError, without_password
from pipelines.runtime.locations import input_text, storage_location
from pipelines.runtime.storage.model_folders import config_in, model_folder, names_folder, saved_at
from pipelines.runtime.storage.run_folder import RunFolder
from pipelines.runtime.tracking.client import open_existing, run_id_in, tracking_uri
from pipelines.runtime.tracking.logged_model import files_of
from pipelines.runtime.tracking.model_registry import ADDRESS, REGISTERED, run_behind

IN_MLFLOW = ("runs:/", REGISTERED)


def open_runs_model(run: RunFolder) -> nn.Module:
    """Open the model of a run that was just checked against the user's recipe and code. Only that code is trusted."""
    config = config_in(run.model)
    is_named = set(config.code_names) <= set(map(user_code.name_of, run.recipe().code_references))
    is_same = user_code.digests(config.code).items() <= run.record().get("code", {}).items()
    return open_model(run.location.uri, trust_code=is_named and is_same)


def open_model(
    text: str, storage: str | None = None, trust_code: bool = False, mlflow_uri: str | None = None
) -> nn.Module:
    """Load a model in eval mode, with its `config`. `storage` and `mlflow_uri` say which MLflow store to ask."""
    with tempfile.TemporaryDirectory() as scratch:
        local = local_copy(text, Path(scratch), storage, mlflow_uri)
        if not os.path.exists(local) and is_pretrained_name(text):
            return load_pretrained(text)
        return couplformer.load(local, trust_code)


def open_given(options: ModelOptions, text: str, needs_classes: bool = True) -> nn.Module:
    """Open a model as the command's options say."""
    if needs_classes and is_pretrained_name(absolute(text)):
        check_has_classes(describe(text))
    return open_model(text, options.storage, options.trust_code, options.mlflow_uri)


def model_address(text: str) -> str:
    """Rewrite a MODEL argument so that it means the same in any process, and refuse a folder without a model."""
    if names_folder(address := absolute(text)) and saved_at(address) is None:
        raise UsageError(f"{address} is not a finished run or a model folder")
    return address


def absolute(text: str) -> str:
    """Rewrite a MODEL argument as `model_address` does, for a model that may be gone."""
    is_name = text.startswith(IN_MLFLOW) or (is_pretrained_name(text) and not os.path.exists(text))
    return text if is_name else Location.of(input_text(text)).uri


def pinned(text: str, storage: str | None, mlflow_uri: str | None) -> str:
    """Replace a registered model by its run, since an alias can move. Any other MODEL comes back as it is."""
    if not text.startswith(REGISTERED):
        return text
    return run_behind(text, tracking_uri(mlflow_uri, storage_location(storage)))


def with_pinned_models(recipe: Recipe) -> Recipe:
    """Pin the registered models that a recipe reads, so that its run records which ones they were."""
    models = {key: pinned(text, recipe.storage, recipe.mlflow.uri) for key, text in recipe.source_models.items()}
    return recipe if models == recipe.source_models else changed(recipe, models)


def model_and_modes(text: str) -> tuple[str, str]:
    """Split a benchmark's MODEL from its `@mode,...`. The `@alias` of a registered model is not a mode."""
    return (text, "") if ADDRESS.fullmatch(text) else split_modes(text)


def model_code(address: str) -> user_code.Code:
    folder = saved_at(address)
    return missing_code(config_in(folder)) if folder else {}


def missing_code(config: ModelConfig) -> user_code.Code:
    """Read the user's code for workers, if the model names some and has no copy, as those of version 0.2.0."""
    return {} if config.code else user_code.collect(config.code_names)


def local_copy(text: str, scratch: Path, storage: str | None, mlflow_uri: str | None) -> str:
    """Return a path for what `text` names, fetched into `scratch` if need be. A timm name comes back as it is."""
    if text.startswith(IN_MLFLOW):
        run = pinned(text, storage, mlflow_uri)
        _fetch_from_mlflow(run, tracking_uri(mlflow_uri, storage_location(storage)), scratch)
        return str(scratch)
    if (location := Location.of(input_text(text))).is_local:
        return location.uri if "://" in text else os.path.expanduser(input_text(text))
    if (folder := model_folder(location)) is None:
        raise UsageError(f"{location} is not a finished run or a model folder")
    for name in (CONFIG, WEIGHTS):
        Location.of(scratch / name).write((folder / name).read(), durable=False)
    return str(scratch)


def _fetch_from_mlflow(text: str, uri: str, scratch: Path) -> None:
    client = open_existing(uri)
    from mlflow.artifacts import download_artifacts
    from mlflow.exceptions import MlflowException

    scratch.mkdir(exist_ok=True)
    try:
        files = files_of(client, run_id_in(text))
        for name in (CONFIG, WEIGHTS):
            download_artifacts(f"{files}/{name}", dst_path=str(scratch), tracking_uri=uri)
    except (MlflowException, OSError) as error:
        raise UsageError(f"{text} has no model in {without_password(uri)}: {error}") from error


def short_names(texts: list[str]) -> list[str]:
    """Name each model after its folder, unless two would then be alike."""
    names = [os.path.basename(text.rstrip("/").removesuffix("/model")) for text in texts]
    return names if len(set(names)) == len(names) else texts
