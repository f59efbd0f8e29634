"""The classes that a table's labels name, and their order."""

import re
import unicodedata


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


def whole_number(label: str) -> str | None:
    """Write a label in plain digits, or return None if it is not a whole number.

    Leading zeros stay, since `007` may be a code. `1,000` is ambiguous, and so stays text.
    """
    label = unicodedata.normalize("NFKC", label)
    if found := re.fullmatch(r"(-?[0-9]{1,18})([.,]0{1,2})?", label):
        return found[1]
    is_scientific = re.fullmatch(r"[0-9](\.[0-9]+)?[eE]\+0?[0-9]", label)
    return str(int(float(label))) if is_scientific and float(label).is_integer() else None
