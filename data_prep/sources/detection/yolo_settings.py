"""Ultralytics' `data.yaml`: the names of the classes, and where each split's images lie."""

import os
from typing import NamedTuple

from data_prep.errors import DataError
from data_prep.names import SPLIT_NAMES, stem_of, suffix_of
from data_prep.sources import class_lists, split_lists
from data_prep.sources.class_lists import ClassList
from data_prep.sources.split_lists import Splits
from data_prep.sources.survey import Folder

SUFFIXES = (".yaml", ".yml")


class Settings(NamedTuple):
    classes: ClassList
    places: dict[str, str]  # the split of each folder of images or list of them
    has_keypoints: bool


def find(root: Folder) -> Settings | None:
    """Read the YAML file that names the classes. Of several, take `data.yaml`, or else the one nearest to the top."""
    found = []
    for file in root.all_others:
        if suffix_of(file) in SUFFIXES and os.path.isfile(file):
            content = class_lists.load_yaml(file)
            if content is None and stem_of(file).lower() == "data":
                raise DataError(f"{file} is empty, or is not valid YAML")
            if isinstance(content, dict) and (entries := class_lists.entries_of(content.get("names"))):
                found.append(Settings(ClassList(file, entries), _places(content, file, root), "kpt_shape" in content))

    def rank(settings: Settings) -> tuple[bool, int]:
        return stem_of(settings.classes.file).lower() != "data", settings.classes.file.count("/")

    return min(found, key=rank, default=None)


def splits(settings: Settings | None, root: Folder) -> Splits:
    """Take the splits from the settings, then from lists such as `train.txt`, then from the folders' names."""
    places = settings.places if settings else {}
    lists = {place: split for place, split in places.items() if os.path.isfile(place)}
    folders = {f"{place}/": split for place, split in places.items() if place not in lists}
    # The innermost folder decides, since `train: images` may lie round `val: images/val`.
    inner_first = sorted(folders, key=len, reverse=True)
    given = {}
    for image in root.all_images:
        if folder := next(filter(image.startswith, inner_first), None):
            given[image] = folders[folder]
    return split_lists.read(lists if places else split_lists.find(root, "main"), root.all_images, root, given)


def _places(content: dict[str, object], file: str, root: Folder) -> dict[str, str]:
    places: dict[str, str] = {}
    for key, split in SPLIT_NAMES.items():
        value = content.get(key)
        for written in value if isinstance(value, list) else [value]:
            if isinstance(written, str) and (place := _locate(f"{content.get('path', '')}/{written}", file, root)):
                places.setdefault(place, split)  # `val` may repeat `train`, and is then held out from it
    return places


def _locate(written: str, file: str, root: Folder) -> str | None:
    """Find the longest end of a path that is in the source. The start is often `..`, or is of another machine."""
    parts = [part for part in written.replace("\\", "/").split("/") if part not in ("", ".", "..")]
    for start in range(len(parts)):
        for base in (os.path.dirname(file), root.path):
            if os.path.exists(place := os.path.join(base, *parts[start:])):
                return place
    return None
