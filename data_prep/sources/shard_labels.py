"""The label in a WebDataset sample's `.cls`, `.json` or `.txt` member."""

import json
import re
import unicodedata
from typing import Any, NamedTuple

from data_prep.errors import DataError
from data_prep.listing import Item, numbered_classes
from data_prep.names import some_of
from data_prep.sources.tables.text import plain
from data_prep.text import SAVE_AS_UTF_8, decode

SUFFIXES = ("cls", "json", "txt")  # in order of preference
# A JSON object's keys, in order of preference. The first group that it has gives a number, a name or both.
_KEYS = [
    re.compile(rf"{word}(id|idx|index|name|text|str)?") for word in ("labels?", "(class|cls)", "target", "category")
]
LONGEST_NAME = 200
FEW_SAMPLES = 8  # among so few, every class may occur only once


class Label(NamedTuple):
    number: int | None
    name: str | None
    is_garbled: bool = False


def label_in(content: bytes, suffix: str) -> Label:
    """Raise a ValueError, which says what the member holds instead, if it has no label."""
    decoded = decode(content)
    label = _label_in_text(decoded.text.strip(), suffix)
    return label._replace(is_garbled=decoded.garbles(label.name or ""))


def _label_in_text(text: str, suffix: str) -> Label:
    if suffix != "json":
        return _label([text])
    try:
        record = json.loads(text)
    except (ValueError, RecursionError):
        raise ValueError("is not valid JSON") from None
    if not isinstance(record, dict):
        return _label([record])
    for keys in _KEYS:
        if values := [value for key, value in record.items() if keys.fullmatch(plain(key))]:
            return _label(values)
    raise ValueError(f"has no key such as 'label' or 'class', but only {some_of(list(record), most=12)}")


def _label(values: list[Any]) -> Label:
    numbers = set()
    names = set()
    for value in values:
        value = value[0] if isinstance(value, list) and len(value) == 1 else value
        text = str(int(value) if isinstance(value, bool) else value).strip()
        if whole := re.fullmatch(r"(\d{1,18})(\.0+)?", text):
            numbers.add(int(whole[1]))
        elif isinstance(value, str) and _is_a_name(text):
            names.add(unicodedata.normalize("NFC", text))
        else:
            raise ValueError(f"holds {text[:60]!r}, which is not the number or the name of one class")
    if len(numbers) > 1 or len(names) > 1:
        raise ValueError(f"holds several labels, {some_of(sorted(map(str, numbers | names)))}")
    return Label(min(numbers, default=None), min(names, default=None))


def _is_a_name(text: str) -> bool:
    """Tell a name from several lines, and from a row of numbers such as a box."""
    return 0 < len(text) <= LONGEST_NAME and text.isprintable() and not re.fullmatch(r"[-\d\s.,;eE]*\d", text)


def numbered(samples: list[tuple[Item, Label]], listed: list[str] | None, source: str) -> tuple[list[str], list[Item]]:
    """Return the classes, and the items with their labels. `listed` are the names in a `classes.txt`."""
    if garbled := next((item.name for item, label in samples if label.is_garbled), None):
        raise DataError(f"the label of {garbled} {SAVE_AS_UTF_8}")
    labels = {label for _, label in samples}
    if all(label.number is not None for label in labels):
        items = [item._replace(label=label.number or 0) for item, label in samples]
        classes = list(numbered_classes(items, listed))
        stated: dict[int, str] = {}
        for number, name in sorted((label.number or 0, label.name) for label in labels if label.name):
            if stated.setdefault(number, name) != name:
                raise DataError(f"{source} calls the class {number} both {stated[number]!r} and {name!r}")
        if not listed and len(set(stated.values())) == len(stated):
            classes = [stated.get(number, name) for number, name in enumerate(classes)]
        return classes, items

    names = [label.name or str(label.number) for _, label in samples]
    distinct = sorted(set(names))
    if not listed and len(names) > FEW_SAMPLES and 2 * len(distinct) > len(names):
        raise DataError(
            f"the {len(names)} samples of {source} have {len(distinct)} different labels, such as {distinct[0]!r}, so "
            "these look like captions. If they are classes, list them in a classes.txt beside the shards."
        )
    numbers = {name: number for number, name in enumerate(listed or distinct)}
    if unlisted := [name for name in distinct if name not in numbers]:
        raise DataError(f"the class list of {source} lacks the label(s) {some_of(unlisted)}")
    return listed or distinct, [
        item._replace(label=numbers[name]) for (item, _), name in zip(samples, names, strict=True)
    ]
