"""What a MODEL argument names: a run folder, a model folder, an MLflow run or one of timm's pretrained models."""

import tempfile
from pathlib import Path

import torch
from torch import nn

import couplformer
from couplformer.pretrained import is_pretrained_name, load_pretrained
from couplformer.saved import CONFIG, WEIGHTS
from data_prep.files import Location
from pipelines.runtime import tracking_store
from pipelines.runtime.errors import UsageError
from pipelines.runtime.places import input_text, storage_location


def open_model(text: str, storage: str | None = None) -> nn.Module:
    """The model in eval mode, with its `config`."""
    if text.startswith("runs:/"):
        return _from_mlflow(text, storage_location(storage))
    location = Location.of(input_text(text))
    if location.is_local and not location.path.exists() and is_pretrained_name(text):
        return load_pretrained(text)
    if location.is_local:
        return couplformer.load(location.path)
    folder = next((place for place in (location, location / "model") if (place / CONFIG).is_file()), None)
    if folder is None:
        raise UsageError(f"{location} is not a finished run or a model folder")
    with tempfile.TemporaryDirectory() as scratch:
        for name in (CONFIG, WEIGHTS):
            (Path(scratch) / name).write_bytes((folder / name).read())
        return couplformer.load(scratch)


def choose_device(text: str) -> torch.device:
    if text == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(text)
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError) as error:
        raise UsageError(f"cannot use the device {text!r}: {str(error).splitlines()[0]}") from error
    return device


def _from_mlflow(text: str, storage: Location) -> nn.Module:
    run_id = text.removeprefix("runs:/").strip("/").split("/")[0]
    uri = tracking_store.tracking_uri(None, storage)
    where = tracking_store.without_password(uri)
    if (database := tracking_store.database_file(uri)) and not database.is_file():
        raise UsageError(f"there is no MLflow store at {where}; pass --storage or set MLFLOW_TRACKING_URI")
    client = tracking_store.open_client(uri)
    from mlflow.exceptions import MlflowException

    with tempfile.TemporaryDirectory() as scratch:
        try:
            for name in (CONFIG, WEIGHTS):
                client.download_artifacts(run_id, f"model/{name}", scratch)
        except (MlflowException, OSError) as error:
            raise UsageError(f"{text} has no model in {where}: {error}") from error
        return couplformer.load(scratch)
