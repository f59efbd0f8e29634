"""The categories of a COCO set's files, matched by name: each file may number them in its own way."""

import re
from collections import Counter
from pathlib import Path
from typing import Any

from data_prep.errors import DataError
from data_prep.names import some_of


class Categories:
    """The classes of a set, in the order of their ids. The ids of the first file are the ones that are kept."""

    def __init__(self, contents: dict[Path, dict[str, Any]]) -> None:
        self.warnings: list[str] = []
        listed = {file: _listed(file, content["categories"]) for file, content in contents.items()}
        parents = _unused_parents(contents)
        for file, number in parents:
            del listed[file][number]
        if parents:
            names = some_of(sorted(set(parents.values())))
            self.warnings.append(f"Left out the category {names}, which has no objects and only groups the others")

        # A name that one file uses twice does not identify a category.
        doubled = {name for names in listed.values() for name, uses in Counter(names.values()).items() if uses > 1}
        self._names = {
            file: {number: f"{name} ({number})" if name in doubled else name for number, name in names.items()}
            for file, names in listed.items()
        }
        id_of = self._ids()
        self.classes = sorted(id_of, key=lambda name: id_of[name])
        self.ids = [id_of[name] for name in self.classes]

    def labels_in(self, file: Path) -> dict[str, int]:
        """Map each of a file's category ids, as text, to its label."""
        labels = {name: label for label, name in enumerate(self.classes)}
        # A file may use an id that only the other files list.
        usual = {str(number): label for label, number in enumerate(self.ids)} if self._ids_agree else {}
        return usual | {str(number): labels[name] for number, name in self._names[file].items()}

    def _ids(self) -> dict[str, int]:
        id_of: dict[str, int] = {}
        self._ids_agree = True
        first = next(iter(self._names))
        free_id = 1 + max((number for names in self._names.values() for number in names), default=0)
        for file, names in self._names.items():
            taken = set(id_of.values())
            clashing = [name for number, name in names.items() if name not in id_of and number in taken]
            if clashing and len(clashing) == len(names):
                raise DataError(
                    f"{file} calls its categories {some_of(clashing)}, and {first} calls them "
                    f"{some_of(list(id_of))}; splits are matched by name, so give both the same names"
                )
            for number, name in names.items():
                id_of.setdefault(name, free_id + clashing.index(name) if name in clashing else number)
            free_id += len(clashing)
            if any(id_of[name] != number for number, name in names.items()):
                self._ids_agree = False
                self.warnings.append(f"{file} numbers its categories otherwise than {first}; they are matched by name")
            if clashing:
                self.warnings.append(f"{file} has categories that {first} lacks: {some_of(clashing)}")
        return id_of


def _listed(file: Path, categories: list[Any]) -> dict[int, str]:
    names: dict[int, str] = {}
    for category in categories:
        if not isinstance(category, dict) or not re.fullmatch(r"-?\d+", str(category.get("id"))):
            raise DataError(f"{file}: a category needs a whole number as its id, unlike {category!r}")
        number = int(category["id"])
        name = str(category.get("name", category["id"]))
        if names.setdefault(number, name) != name:
            raise DataError(f"{file} calls category {number} both {name!r} and {names[number]!r}")
    return names


def _unused_parents(contents: dict[Path, dict[str, Any]]) -> dict[tuple[Path, int], str]:
    """Find the categories that Roboflow adds above the real ones, by their file and id."""
    parents = {}
    for file, content in contents.items():
        groups = {str(category.get("supercategory")) for category in content["categories"]} - {"none", "None", ""}
        for category in content["categories"]:
            if str(category.get("name")) in groups and category.get("supercategory") in ("none", "", None):
                parents[file, int(category["id"])] = str(category["name"])
    used = {name for (file, number), name in parents.items() if _has_objects(contents[file], number)}
    return {place: name for place, name in parents.items() if name not in used}


def _has_objects(content: dict[str, Any], number: int) -> bool:
    return any(isinstance(one, dict) and str(one.get("category_id")) == str(number) for one in content["annotations"])
