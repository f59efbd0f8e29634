"""From one or more tables to a listing, with warnings about what may be mistakes in them."""

import os
import re
import unicodedata
from collections.abc import Iterator

from data_prep import label_sets
from data_prep.errors import DataError
from data_prep.listing import Item, Listing
from data_prep.names import printable, some_of, split_in_words
from data_prep.sources.tables import flags, label_columns, labelling
from data_prep.sources.tables.class_names import lists_beside, names_of_numbers, numbered, whole_number
from data_prep.sources.tables.entries import entries_of
from data_prep.sources.tables.table import Table
from data_prep.sources.tables.text import SUBJECTS, plain

_MISSING_VALUES = {"NA", "N/A", "NaN", "nan", "NULL", "null"}  # as R, pandas and databases write them
_FRACTION = re.compile(r"-?\d+[.,]\d+")


def read(tables: list[Table], root: str) -> Listing:
    """List the images of some tables, with one class each or with any number of labels."""
    entries = [entry for table in tables for entry in entries_of(table, root, len(tables) == 1)]
    if not entries:
        raise DataError(f"{tables[0].file} lists no images")
    found = labelling.gather(entries, tables)
    if found.is_multi_label:
        listing = _with_several_labels(found.images, tables, root)
    else:
        listing = _with_one_class(found.images, root)
    warnings = [*found.warnings, *_about_labels(listing), *listing.warnings]
    for table in tables:
        warnings += _about_columns(table, listing.classes)
    listing.warnings = list(dict.fromkeys(warnings))
    listing.explained = {str(table.file) for table in tables}
    if all(map(str.isdecimal, listing.classes)):
        _name_the_numbers(listing, tables[0])
    listing.layout = "csv"
    return listing


def _name_the_numbers(listing: Listing, table: Table) -> None:
    files = [file for file in lists_beside(table.file) if table.finder.selection.keeps(file, holds_images=False)]
    files = [file for file in files if file not in listing.explained]
    if named := names_of_numbers(listing.classes, files):
        listing.classes = named
    elif files:
        name = os.path.basename(files[0])
        listing.warnings.append(f"Did not use {name}: it does not show one name for each of the labels' numbers")
    listing.explained.update(files)


def _with_one_class(images: dict[Item, set[str]], root: str) -> Listing:
    classes, numbers = numbered(set().union(*images.values()))
    items = [item._replace(label=numbers[label]) for item, (label,) in images.items()]
    items.sort(key=lambda item: item.name)  # so that reordering the rows does not change the set
    listing = Listing(classes, _with_splits_of_folders(items, root))
    if len(classes) > 2 and all(map(_FRACTION.fullmatch, classes)) and 2 * len(classes) > len(items):
        listing.warnings.append(f"Each of {len(classes)} numbers is taken as a class; regression is not supported")
    tested = {classes[item.label] for item in listing.items if item.split == "test"}
    if len(tested) == 1 and len(classes) > 1:
        listing.warnings.append(f"Every test image has the label {tested.pop()!r}, which may be a placeholder")
    return listing


def _with_several_labels(images: dict[Item, set[str]], tables: list[Table], root: str) -> Listing:
    composed = {label: unicodedata.normalize("NFC", label) for label in set().union(*images.values())}
    classes, numbers = numbered(set(composed.values()))
    # The fingerprint covers the images' names, so they must not depend on how a table spells the paths.
    folders = {os.path.dirname(item.path) for item in images} | {str(table.file.parent) for table in tables}
    base = os.path.commonpath(folders).rstrip("/")
    items, sets = [], []
    for item in sorted(images, key=lambda item: item.path):
        labels = {numbers[composed[label]] for label in images[item]}
        name = printable(item.path.removeprefix(f"{base}/"))
        items.append(item._replace(name=name, annotation=str(sorted(labels))))
        sets.append(labels)
    return label_sets.listing_of(classes, _with_splits_of_folders(items, root), sets)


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
    pairs = {(splits[folder], item.annotation or item.label) for folder, item in zip(folders, items, strict=True)}
    if len(pairs) == len({label for _, label in pairs}) == len(found):  # the folders are the classes
        return items
    return [item._replace(split=splits[folder]) for folder, item in zip(folders, items, strict=True)]


def _about_columns(table: Table, classes: list[str]) -> Iterator[str]:
    used = {*table.label_columns}
    if label_columns.has_boxes([heading for column, heading in enumerate(table.header) if column not in used]):
        yield f"The boxes in {table.file.name} are not used; each whole image gets its row's label"
    splits = [heading for heading in table.header if plain(heading) in flags.SPLIT_FLAGS]
    if splits and table.split_column is None:
        yield f"The column {splits[0]!r} is not used; to give the splits, write train, val or test in a `split` column"
    if table.group_column is None and table.split_column is None and table.split is None:
        for column in (column for column in table.free_columns if plain(table.header[column]) in SUBJECTS):
            if 1 < len(table.distinct[column]) < len(table.named_rows):
                yield (
                    f"The column {table.header[column]!r} is not used; to keep each one's images on one side of the "
                    "hold-out, name it with --group-column"
                )
    unused = [] if table.options.label_column else label_columns.passed_over(table)
    if unused:
        yield f"Did not take {table.headings(unused)} as labels; to choose the columns, pass --label-column"
    if table.has_flags:
        headings = {unicodedata.normalize("NFC", table.header[column]) for column in used}
        if unmarked := sorted(headings.difference(classes)):
            yield f"No image has the label(s) {some_of(unmarked)}, so they are not among the classes"
        if lacking := [name for name in classes if name not in headings]:
            yield f"{table.file.name} has no column for {some_of(lacking)}; its images count as not having them"


def _about_labels(listing: Listing) -> Iterator[str]:
    words = [name for name in listing.classes if not whole_number(name)]
    if 0 < len(words) < len(listing.classes) / 2:
        yield f"Most labels are numbers, but {words[0]!r} is not; it is a class of its own"
    if missing := [name for name in listing.classes if name in _MISSING_VALUES]:
        yield f"The label {missing[0]!r} is a class of its own; if it marks images without a label, remove those rows"
    splits_of: dict[str, set[str | None]] = {}
    for item in listing.items:
        if item.group:
            splits_of.setdefault(item.group, set()).add(item.split)
    if straddling := [group for group, splits in splits_of.items() if len(splits) > 1]:
        yield f"The split column puts {len(straddling)} group(s) in more than one split, such as {straddling[0]!r}"
