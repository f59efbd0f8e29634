"""A stage's data and models: their absolute paths, and fingerprints of what they hold."""

import hashlib
import json
from pathlib import Path
from typing import Any

from couplformer import user_code
from couplformer.user_code.sources import users_spec
from data_prep import sources
from data_prep.files import Location
from data_prep.manifest import Manifest, is_prepared
from pipelines.runtime.errors import UsageError
from pipelines.runtime.inputs import models
from pipelines.runtime.locations import input_text
from pipelines.workflows.definition import Workflow

PENDING = "\0"  # before a reference whose stage has not run yet


def is_pending(text: str | None) -> bool:
    return bool(text and text.startswith(PENDING))


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def resolve_data(text: Any) -> str:
    if not isinstance(text, str):
        raise UsageError(f"{text!r} is not a path")
    if is_pending(text):
        return text
    text = input_text(text)
    location = Location.of(text)
    return location.uri if is_prepared(location) else sources.resolve(text)


def data_fingerprint(path: str, storage: Location) -> str:
    location = Location.of(path)
    return Manifest.read(location).fingerprint if is_prepared(location) else sources.signature(path, storage)


def resolve_model(text: str, workflow: Workflow) -> str:
    """Resolve a MODEL. A registered one becomes its run, so a stage runs again when the alias has moved."""
    if is_pending(text):
        return text
    return models.model_address(models.pinned(text, workflow.common.storage, workflow.common.mlflow.uri))


def package_digests(attention: Any) -> dict[str, str]:
    """Fingerprint every file in the package of a user's attention, as the keys of version 0.2.0 did."""
    name = user_code.name_of(attention)
    if not name or not (spec := users_spec(name.replace(":", ".").split(".")[0])):
        return {}
    top = Path(next(iter(spec.submodule_search_locations or [str(spec.origin)])))
    files = top.rglob("*.py") if top.is_dir() else [top]
    return {str(file.relative_to(top.parent)): hashlib.sha256(file.read_bytes()).hexdigest() for file in files}
