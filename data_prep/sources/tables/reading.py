"""From one or more tables to a listing, with a check of every row."""

import logging
import os
import re
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

from data_prep.errors import DataError
from data_prep.listing import Item, Listing, file_item
from data_prep.names import SPLIT_NAMES, look_alike_warnings, some_of, split_in_words
from data_prep.sources.tables import label_columns
from data_prep.sources.tables.table import Table
from data_prep.sources.tables.text import Row, plain

log = logging.getLogger(__name__)

SPREADSHEET_ERROR = re.compile(r"#(N/A|DIV/0!|VALUE!|REF!|NAME\?|NUM!|NULL!)")
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f]")
_MISSING_VALUES = {"NA", "N/A", "NaN", "nan", "NULL", "null"}  # as R, pandas and databases write them
_FRACTION = re.compile(r"-?\d+[.,]\d+")
_SPLIT_FLAGS = {"isvalid", "isval", "istest", "istrain", "istraining", "istrainingimg"}


class Entry(NamedTuple):
    table: Table
    line: int
    label: str
    item: Item


def read(tables: list[Table], root: str) -> Listing:
    """List the images of some tables. Those that are not named by their path get their path from `root` as a name."""
    entries: dict[str, Entry] = {}
    repeats = 0
    for table in tables:
        for entry in _entries(table, root, is_alone=len(tables) == 1):
            first = entries.setdefault(entry.item.path, entry)
            if first is not entry:
                _require_agreement(first, entry)
                repeats += 1
    if not entries:
        raise DataError(f"{tables[0].file} lists no images")

    names = _class_names({entry.label for entry in entries.values()})
    classes = list(dict.fromkeys(names.values()))
    if not tables[0].options.single_label and (listed := label_columns.list_among(set(classes))):
        raise DataError(
            f"{tables[0].file} has several labels in a cell, such as {listed!r}. {label_columns.MULTI_LABEL} "
            "If each such cell is the name of one class, pass --single-label."
        )
    numbers = {name: number for number, name in enumerate(classes)}
    items = [entry.item._replace(label=numbers[names[entry.label]]) for entry in entries.values()]
    items.sort(key=lambda item: item.name)  # so that reordering the rows does not change the set
    items = _with_splits_of_folders(items, root)
    warnings = [*_warnings(classes, items, repeats), *(line for table in tables for line in _unused_columns(table))]
    return Listing(classes, items, warnings=list(dict.fromkeys(warnings)), layout="csv")


def _entries(table: Table, root: str, is_alone: bool) -> Iterator[Entry]:
    table.require_one_image_column()
    labels = label_columns.labels_of(table)
    columns = label_columns.candidates(table)
    images_in = table.headings([table.image_column])
    log.info("%s: images in column %s, labels in %s", table.file.name, images_in, table.headings(columns))
    _require_distinct_headings(table, columns[0])
    for row, label, written, images in zip(table.rows, labels, table.paths, table.images, strict=True):
        name = row.cells[table.image_column].replace("\\", "/")
        split = "" if table.split_column is None else row.cells[table.split_column]
        group = "" if table.group_column is None else unicodedata.normalize("NFC", row.cells[table.group_column])
        if not (name or label or split or group):
            continue
        if problem := _problem(table, row, name, label, split):
            raise DataError(f"{table.file}, line {row.line}: {problem}")
        if len(images) > 1:
            choices = some_of([os.path.relpath(image, root) for image in images])
            raise DataError(
                f"{table.file}, line {row.line}: {name} may be any of {choices}; "
                "name the folder with --image-folder, or write each image's path"
            )
        path = images[0] if images else written
        if path != written or not is_alone:
            name = path.removeprefix(f"{root}/")
        yield Entry(table, row.line, label, file_item(path, name, 0, table.split_of(row), group or None))


def _require_distinct_headings(table: Table, label_column: int) -> None:
    headings = [plain(heading) for heading in table.header]
    options = table.options
    roles = (
        ("path", table.image_column, options.image_column),
        ("label", label_column, options.label_column),
        ("split", table.split_column, options.split_column),
        ("group", table.group_column, options.group_column),
    )
    for role, column, asked in roles:
        if column is not None and not asked and headings[column] and headings.count(headings[column]) > 1:
            raise DataError(f"{table.file} has more than one {role} column")


def _problem(table: Table, row: Row, name: str, label: str, split: str) -> str | None:
    if any(row.cells[len(table.header) :]):
        return f"more cells than the header; put quotes round a value that holds {table.shape.delimiter!r}"
    if "\n" in label or "\n" in name:
        return "a cell spans lines; is a quote left open above?"
    if not name or not label:
        return f"the {'label' if name else 'path'} is empty"
    if SPREADSHEET_ERROR.fullmatch(label) or _CONTROL_CHARACTER.search(label):
        return f"the label {label!r} is a spreadsheet error or holds a control character"
    if table.split_column is not None and split.lower() not in SPLIT_NAMES:
        return f"the split {split!r} is none of train, val and test" if split else "the split is empty"
    return None


def _require_agreement(first: Entry, again: Entry) -> None:
    if (first.label, first.item.split) == (again.label, again.item.split):
        return
    other_table = "" if first.table is again.table else f" of {first.table.file.name}"
    repeat = f"{again.table.file}, line {again.line}: {again.item.name} is also on line {first.line}{other_table}"
    if first.label == again.label:
        raise DataError(f"{repeat}, in another split")
    raise DataError(f"{repeat}, with another label. {label_columns.MULTI_LABEL}")


def _with_splits_of_folders(items: list[Item], root: str) -> list[Item]:
    """Take the splits from the images' folders, if the tables give none and every image lies in a split's folder."""
    if any(item.split for item in items):
        return items
    folders = [item.path.rpartition("/")[0] for item in items]
    splits = {}
    for folder in set(folders):
        names = os.path.relpath(folder, root).split("/")
        splits[folder] = next(filter(None, map(split_in_words, names)), None)
    found = set(splits.values())
    if None in found or "train" not in found or len(found) < 2:
        return items
    pairs = {(splits[folder], item.label) for folder, item in zip(folders, items, strict=True)}
    if len(pairs) == len({label for _, label in pairs}) == len(found):  # the folders are the classes
        return items
    return [item._replace(split=splits[folder]) for folder, item in zip(folders, items, strict=True)]


def _unused_columns(table: Table) -> Iterator[str]:
    if label_columns.has_boxes(table):
        yield f"The boxes in {table.file.name} are not used; each whole image gets its row's label"
    flags = [heading for heading in table.header if plain(heading) in _SPLIT_FLAGS]
    if flags and table.split_column is None:
        yield f"The column {flags[0]!r} is not used; to give the splits, write train, val or test in a `split` column"


def _class_names(labels: set[str]) -> dict[str, str]:
    """Map each label as written to its class, in class order. Numbers sort as numbers, and `1.0` is `1`."""
    numbers = {label: _whole_number(label) for label in labels}
    if None in numbers.values():
        return {label: label for label in sorted(labels)}
    return dict(sorted(((label, str(number)) for label, number in numbers.items()), key=lambda p: (int(p[1]), p[1])))


def _whole_number(label: str) -> str | None:
    """Write a label in plain digits, or return None if it is not a whole number.

    Leading zeros stay, since `007` may be a code. `1,000` is ambiguous, and so stays text.
    """
    label = unicodedata.normalize("NFKC", label)
    if found := re.fullmatch(r"(-?[0-9]{1,18})([.,]0{1,2})?", label):
        return found[1]
    is_scientific = re.fullmatch(r"[0-9](\.[0-9]+)?[eE]\+0?[0-9]", label)
    return str(int(float(label))) if is_scientific and float(label).is_integer() else None


def _warnings(classes: list[str], items: list[Item], repeats: int) -> Iterator[str]:
    if repeats:
        yield f"{repeats} row(s) repeat an earlier one and were counted once"
    yield from look_alike_warnings(classes)
    if len(classes) == 1:
        yield f"There is only one class, {classes[0]!r}"
    trained = {item.label for item in items if item.split in (None, "train")}
    if trained and (unseen := [name for label, name in enumerate(classes) if label not in trained]):
        yield f"{len(unseen)} class(es) have no training images, such as {unseen[0]}"
    words = [name for name in classes if not _whole_number(name)]
    if 0 < len(words) < len(classes) / 2:
        yield f"Most labels are numbers, but {words[0]!r} is not; it is a class of its own"
    if missing := [name for name in classes if name in _MISSING_VALUES]:
        yield f"The label {missing[0]!r} is a class of its own; if it marks images without a label, remove those rows"
    if len(classes) > 2 and all(map(_FRACTION.fullmatch, classes)) and 2 * len(classes) > len(items):
        yield f"The labels are {len(classes)} different numbers, each taken as a class; regression is not supported"
    tested = {item.label for item in items if item.split == "test"}
    if len(tested) == 1 and len(classes) > 1:
        yield f"Every test image has the label {classes[tested.pop()]!r}; if that is a placeholder, remove those rows"
    splits_of: dict[str, set[str | None]] = {}
    for item in items:
        if item.group:
            splits_of.setdefault(item.group, set()).add(item.split)
    if straddling := [group for group, splits in splits_of.items() if len(splits) > 1]:
        yield f"The split column puts {len(straddling)} group(s) in more than one split, such as {straddling[0]!r}"
