"""The classes that a table's labels name, and their order."""

import logging
import os
import re
import unicodedata
from pathlib import Path

from data_prep.errors import DataError
from data_prep.sources import class_lists

log = logging.getLogger(__name__)


def numbered(labels: set[str]) -> tuple[list[str], dict[str, int]]:
    """Return the classes, and the class number of each label as it is written."""
    names = class_names(labels)
    classes = list(dict.fromkeys(names.values()))
    numbers = {name: number for number, name in enumerate(classes)}
    return classes, {label: numbers[name] for label, name in names.items()}


def class_names(labels: set[str]) -> dict[str, str]:
    """Map each label as written to its class, in class order. Numbers sort as numbers, and `1.0` is `1`."""
    numbers = {label: whole_number(label) for label in labels}
    if None in numbers.values():
        return {label: label for label in sorted(labels)}
    return dict(sorted(((label, str(number)) for label, number in numbers.items()), key=lambda p: (int(p[1]), p[1])))


def lists_beside(table: Path) -> list[str]:
    """Find the files in a table's folder that are named as class lists."""
    files = (str(table.parent / name) for name in sorted(os.listdir(table.parent)) if name != table.name)
    return [file for file in files if class_lists.is_class_list(file) and os.path.isfile(file)]


def names_of_numbers(classes: list[str], files: list[str]) -> list[str] | None:
    """Name classes that are numbers by one of these class lists.

    A plain list counts from 0 or from 1. Where the numbers do not show which, they stay numbers.
    """
    numbers = list(map(int, classes))
    found = {}
    for listed in class_lists.among(files):
        names = listed.names_by_value()
        if listed.entries[0].value is None and 0 not in numbers:
            names = {number + 1: name for number, name in names.items()} if len(names) in numbers else {}
        if len({names[number] for number in numbers if number in names}) == len(numbers):
            found[listed.file] = [names[number] for number in numbers]
    if not found:
        return None
    first, *others = found
    if differing := [file for file in others if found[file] != found[first]]:
        raise DataError(f"{first} and {differing[0]} list different classes; make them the same, or remove one")
    log.info("%s names the labels' numbers", os.path.basename(first))
    return found[first]


def whole_number(label: str) -> str | None:
    """Write a label in plain digits, or return None if it is not a whole number.

    Leading zeros stay, since `007` may be a code. `1,000` is ambiguous, and so stays text.
    """
    label = unicodedata.normalize("NFKC", label)
    if found := re.fullmatch(r"(-?[0-9]{1,18})([.,]0{1,2})?", label):
        return found[1]
    is_scientific = re.fullmatch(r"[0-9](\.[0-9]+)?[eE]\+0?[0-9]", label)
    return str(int(float(label))) if is_scientific and float(label).is_integer() else None
