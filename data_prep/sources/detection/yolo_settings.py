"""Ultralytics' `data.yaml`: the names of the classes, and where each split's images lie."""

import os
from typing import NamedTuple

from data_prep.errors import DataError
from data_prep.names import SPLIT_NAMES, some_of, stem_of, suffix_of
from data_prep.sources import class_lists, split_lists
from data_prep.sources.class_lists import ClassList
from data_prep.sources.split_lists import Splits
from data_prep.sources.survey import Folder
from data_prep.sources.tables.text import plain
from data_prep.tree import MAX_DEPTH

SUFFIXES = (".yaml", ".yml")


class Settings(NamedTuple):
    file: str
    classes: ClassList | None
    places: dict[str, str]  # the split of each folder of images or list of them
    missing: list[str]  # the places that are not in the source
    has_keypoints: bool | None  # None if the file does not say


def find(root: Folder) -> Settings | None:
    """Read the YAML file that names the classes. Of several, take `data.yaml`, or else the one nearest to the top."""
    files = [file for file in root.all_others if suffix_of(file) in SUFFIXES and os.path.isfile(file)]
    files.sort(key=lambda file: (stem_of(file).lower() != "data", file.count("/")))
    found = [settings for file in files if (settings := _settings_in(file, root))]
    _require_the_same([settings.classes for settings in found])
    return found[0] if found else None


def classes(settings: Settings | None, root: Folder) -> ClassList | None:
    """Take the classes from the settings, or else from a list such as `classes.txt`."""
    listed = class_lists.find(root)
    if not (settings and settings.classes):
        return listed
    _require_the_same([settings.classes, listed])
    return settings.classes


def _require_the_same(lists: list[ClassList | None]) -> None:
    """Refuse lists that give one number different names."""
    first: dict[int, tuple[str, str]] = {}
    for listed in filter(None, lists):
        for number, name in listed.names_by_value().items():
            earlier, file = first.setdefault(number, (name, listed.file))
            if plain(earlier) != plain(name):
                raise DataError(
                    f"the class {number} is {earlier!r} in {file}, and {name!r} in {listed.file}; "
                    "make them the same, or leave one out with --exclude"
                )


def _settings_in(file: str, root: Folder) -> Settings | None:
    content = class_lists.load_yaml(file)
    is_usual = stem_of(file).lower() == "data"
    if content is None and is_usual:
        raise DataError(f"{file} is empty, is larger than 1 MiB, or is not valid YAML")
    if not isinstance(content, dict):
        return None
    entries = class_lists.entries_of(content.get("names"))
    if not entries and not is_usual:
        return None
    if not entries and isinstance(content.get("names"), list | dict) and content["names"]:
        raise DataError(f"the `names` of {file} are neither a list of names, nor a name for each number")
    count = _text(content, "nc")
    if entries and count.isdecimal() and count.lstrip("0") != str(len(entries)):
        raise DataError(f"{file} has `nc: {count}`, and {len(entries)} names; correct one of them")
    task = _text(content, "task")
    has_keypoints = True if "kpt_shape" in content or task == "pose" else False if task in ("segment", "obb") else None
    return Settings(file, ClassList(file, entries) if entries else None, *_places(content, file, root), has_keypoints)


def _text(content: dict[str, object], key: str) -> str:
    """Return a key's text. Nothing else is ever printed, since YAML's aliases can make a short list a vast one."""
    value = content.get(key)
    return value if isinstance(value, str) else ""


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
    found = split_lists.read(lists if places else split_lists.find(root, "main"), root.all_images, root, given)
    if settings and settings.missing:
        found.warnings.append(f"{os.path.basename(settings.file)} names {some_of(settings.missing)}, not in the source")
    return found


def _places(content: dict[str, object], file: str, root: Folder) -> tuple[dict[str, str], list[str]]:
    places: dict[str, str] = {}
    missing = []
    for key, split in SPLIT_NAMES.items():
        value = content.get(key)
        listed = [one for one in (value if isinstance(value, list) else [value]) if isinstance(one, str)]
        for written in (one for one in dict.fromkeys(listed) if one.lower() not in ("", "null", "~")):
            if place := _locate(f"{_text(content, 'path')}/{written}", file, root):
                places.setdefault(place, split)  # `val` may repeat `train`, and is then held out from it
            else:
                missing.append(written[:200])
    return places, missing


def _locate(written: str, file: str, root: Folder) -> str | None:
    """Find the longest end of a path that is in the source. The start is often `..`, or is of another machine."""
    parts = [part for part in written.replace("\\", "/").split("/") if part not in ("", ".", "..")][-MAX_DEPTH:]
    for start in range(len(parts)):
        for base in (os.path.dirname(file), root.path):
            if os.path.exists(place := os.path.join(base, *parts[start:])):
                return place
    return None
