"""A stage's data and models: their absolute places, and fingerprints of what they hold."""

import hashlib
import json
import os
from typing import Any

from couplformer.pretrained import is_pretrained_name
from couplformer.saved import CONFIG, WEIGHTS
from data_prep import sources
from data_prep.files import Location
from data_prep.manifest import Manifest, is_prepared
from pipelines.runtime.errors import UsageError
from pipelines.runtime.places import input_text
from pipelines.runtime.user_code import UserCode

PENDING = "\0"  # stands for the output of a stage that has not run yet


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def data_place(text: Any) -> str:
    if not isinstance(text, str):
        raise UsageError(f"{text!r} is not a path")
    if text == PENDING:
        return text
    location = Location.of(text := input_text(text))
    return location.uri if is_prepared(location) else sources.resolve(text)


def data_fingerprint(place: str, storage: Location) -> str:
    location = Location.of(place)
    return Manifest.read(location).fingerprint if is_prepared(location) else sources.signature(place, storage)


def model_place(text: str) -> str:
    is_name = is_pretrained_name(text) and not os.path.exists(text)
    if text == PENDING or text.startswith("runs:/") or is_name:
        return text
    location = Location.of(input_text(text))
    if _model_folder(location.uri) is None:
        raise UsageError(f"{location} is not a finished run or a model folder")
    return location.uri


def model_fingerprint(place: str) -> str:
    if (folder := _model_folder(place)) is None:
        return place  # a timm name and an MLflow run do not change
    return digest([hashlib.sha256((folder / name).read()).hexdigest() for name in (CONFIG, WEIGHTS)])


def model_code(place: str) -> UserCode:
    """The source of the attention class that a saved model names. Nothing is imported."""
    folder = _model_folder(place)
    return UserCode.of(folder and (folder / CONFIG).read_json().get("arguments", {}).get("attention"))


def code_fingerprint(code: UserCode) -> dict[str, str]:
    return {name: hashlib.sha256(source).hexdigest() for name, source in code.files.items()}


def _model_folder(place: str) -> Location | None:
    if not (place.startswith("/") or "://" in place):
        return None
    return next(
        (folder for folder in (Location(place), Location(place) / "model") if (folder / CONFIG).is_file()), None
    )
