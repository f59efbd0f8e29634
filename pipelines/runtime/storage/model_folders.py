"""Finding a saved model's folder, and telling whether two folders hold the same model."""

import hashlib

from torch import nn

from couplformer.saved import CONFIG, WEIGHTS, ModelConfig, model_files
from data_prep.files import Location


def model_folder(location: Location) -> Location | None:
    return next((folder for folder in (location, location / "model") if (folder / CONFIG).is_file()), None)


def config_in(folder: Location) -> ModelConfig:
    return ModelConfig.from_json((folder / CONFIG).read(), folder / CONFIG)


def write_model(folder: Location, model: nn.Module, config: ModelConfig) -> None:
    for name, content in model_files(model, config).items():
        (folder / name).write(content)


def saved_at(model: str) -> Location | None:
    """Find the model folder for what `model_address` returned. A timm name or an MLflow run has none."""
    return model_folder(Location(model)) if names_folder(model) else None


def names_folder(model: str) -> bool:
    return model.startswith("/") or "://" in model


def model_fingerprint(model: str) -> str:
    if (folder := saved_at(model)) is None:
        return model  # a timm name and an MLflow run do not change
    return hashlib.sha256(b"".join((folder / name).read() for name in (CONFIG, WEIGHTS))).hexdigest()
