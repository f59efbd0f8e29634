"""Finding a saved model's folder, and telling whether two folders hold the same model."""

import hashlib

from couplformer.saved import CONFIG, WEIGHTS
from data_prep.files import Location


def model_folder(location: Location) -> Location | None:
    return next((place for place in (location, location / "model") if (place / CONFIG).is_file()), None)


def saved_at(place: str) -> Location | None:
    """Find the model folder for what `model_place` returned. A timm name or an MLflow run has none."""
    return model_folder(Location(place)) if names_folder(place) else None


def names_folder(place: str) -> bool:
    return place.startswith("/") or "://" in place


def model_fingerprint(place: str) -> str:
    if (folder := saved_at(place)) is None:
        return place  # a timm name and an MLflow run do not change
    return hashlib.sha256(b"".join((folder / name).read() for name in (CONFIG, WEIGHTS))).hexdigest()
