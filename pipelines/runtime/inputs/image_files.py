"""Resolving IMAGE arguments: files, or folders of them at any depth."""

import os

from data_prep.listing import files_under
from data_prep.manifest import MANIFEST
from data_prep.names import arrays_are_images, is_image_name, suffix_of
from pipelines.runtime.errors import UsageError


def image_files(texts: list[str]) -> list[str]:
    return [file for text in texts for file in _files_at(text)]


def _files_at(text: str) -> list[str]:
    if not os.path.exists(text):
        raise UsageError(f"{text} does not exist")
    files = list(filter(is_image_name, files_under(text))) if os.path.isdir(text) else [text]
    if os.path.isdir(text) and not arrays_are_images(files):
        files = [file for file in files if suffix_of(file) != ".npy"]
    if not files and os.path.isfile(os.path.join(text, MANIFEST)):
        raise UsageError(f"{text} is a prepared set, not image files. `predict` reads one only with --out NAME.parquet")
    if not files:
        raise UsageError(f"there are no images under {text}")
    return files
