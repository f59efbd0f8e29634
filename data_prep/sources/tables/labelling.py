"""Gathering each image's labels from its rows, and deciding whether the set has one class per image or several."""

from typing import NamedTuple

from data_prep.errors import DataError
from data_prep.listing import Item
from data_prep.names import words_in
from data_prep.sources.tables import flags, lists
from data_prep.sources.tables.class_names import class_names
from data_prep.sources.tables.entries import Entry
from data_prep.sources.tables.table import Table
from data_prep.sources.tables.text import plain

# Fewer exceptions than this to one label per image are taken for slips.
LEAST_IMAGES = 3
LEAST_SHARE = 0.05
_PLURALS = {"labels", "tags", "classes", "categories", "ids"}
_PRESENCE_HEADINGS = {"confidence", "present", "presence", "value"}


class Labelling(NamedTuple):
    images: dict[Item, set[str]]
    is_multi_label: bool
    warnings: list[str]


def gather(entries: list[Entry], columns: dict[Table, list[int]]) -> Labelling:
    options = entries[0].table.options
    images = _by_image(entries)
    differing = [rows for rows in images if len({tuple(entry.labels) for entry in rows if entry.labels}) > 1]
    has_row_per_label = _are_many(len(differing), len(images)) or (options.multi_label and bool(differing))
    separator = None if options.single_label else _separator(entries, columns, has_row_per_label)
    if separator:
        entries = _with_lists_split(entries, separator)
        images = _by_image(entries)
    has_lists = any(len(entry.labels) > 1 for entry in entries)
    if options.single_label and has_lists:
        several = next(entry for entry in entries if len(entry.labels) > 1)
        raise DataError(f"{several.place}: the image has several labels; leave out --single-label")
    if not options.multi_label and (options.single_label or has_lists or not has_row_per_label):
        _require_agreement(images, has_lists)
    is_multi_label = options.multi_label or has_lists or has_row_per_label or _has_bare_images(images)

    distinct = {(entry.item.path, *sorted(entry.labels)) for entry in entries}
    repeats = len(entries) - len(distinct)
    warnings = [f"{repeats} row(s) repeat an earlier one and were counted once"] if repeats else []
    if has_row_per_label:
        images = _by_image(_without_absent_labels(entries, columns))
    labels = {rows[0].item: {label for entry in rows for label in entry.labels} for rows in images}
    if not any(labels.values()):
        raise DataError(f"{entries[0].table.file} gives none of its images a label")
    warnings += _doubts(labels, is_multi_label, entries[0].table, columns)
    return Labelling(labels, is_multi_label, warnings)


def _are_many(count: int, total: int) -> bool:
    return count >= max(LEAST_IMAGES, LEAST_SHARE * total)


def _by_image(entries: list[Entry]) -> list[list[Entry]]:
    images: dict[str, list[Entry]] = {}
    for entry in entries:
        rows = images.setdefault(entry.item.path, [])
        if rows and rows[0].item.split != entry.item.split:
            raise DataError(f"{_repeat(rows[0], entry)}, in another split")
        rows.append(entry)
    return list(images.values())


def _repeat(first: Entry, again: Entry) -> str:
    other_table = "" if first.table is again.table else f" of {first.table.file.name}"
    return f"{again.place}: {again.item.name} is also on line {first.row.line}{other_table}"


def _separator(entries: list[Entry], columns: dict[Table, list[int]], has_row_per_label: bool) -> str | None:
    """Find what separates the labels in a cell. Return None if each cell is one name."""
    table = entries[0].table
    written = {label for entry in entries if not entry.from_flags for label in entry.labels}
    cells = set(class_names(written).values())  # `1,0` may be the number 1
    separator = lists.separator_among(cells)
    if separator == lists.PUNCTUATION:
        return separator
    if has_row_per_label:
        return None
    is_multi_label = table.options.multi_label
    has_empty_cells = not all(entry.labels for entry in entries)
    if (is_multi_label or has_empty_cells) and any(map(lists.looks_like_a_list, cells)):
        return lists.PUNCTUATION
    is_plural = _has_plural_heading(table, columns)
    if separator is None and is_multi_label:
        if any("," in cell for cell in cells):
            return lists.PUNCTUATION
        return lists.SPACES if is_plural else None
    if separator is None or is_multi_label or is_plural or lists.words_combine_freely(cells, separator):
        return separator
    raise DataError(
        f"{table.file} may have several labels in a cell, such as {lists.list_among(cells)!r}. If it has, pass "
        "--multi-label. If each such cell is the name of one class, pass --single-label."
    )


def _has_plural_heading(table: Table, columns: dict[Table, list[int]]) -> bool:
    return len(columns[table]) == 1 and not _PLURALS.isdisjoint(words_in(table.header[columns[table][0]]))


def _with_lists_split(entries: list[Entry], separator: str) -> list[Entry]:
    cells = {entry.labels[0] for entry in entries if entry.labels and not entry.from_flags}
    parts = lists.split_cells(cells, separator)
    return [
        entry._replace(labels=sorted(set(parts[entry.labels[0]]))) if entry.labels and not entry.from_flags else entry
        for entry in entries
    ]


def _require_agreement(images: list[list[Entry]], has_lists: bool) -> None:
    """Refuse an image whose rows give it different labels."""
    differing = [rows for rows in images if any(set(entry.labels) != set(rows[0].labels) for entry in rows)]
    if not differing:
        return
    first, *others = differing[0]
    again = next(entry for entry in others if set(entry.labels) != set(first.labels))
    if first.table.options.single_label:
        raise DataError(f"{_repeat(first, again)}, with another label; correct that, or leave out --single-label")
    if has_lists:
        reason = "Each row of this table gives all of an image's labels, so its rows must agree."
    else:
        reason = (
            f"Only {len(differing)} of {len(images)} images have such rows, which looks like a mistake: a table is "
            f"read as multi-label if at least {LEAST_IMAGES} images and {LEAST_SHARE:.0%} of all do."
        )
    raise DataError(
        f"{_repeat(first, again)}, with another label. {reason} "
        "Correct the rows, or pass --multi-label to give an image the labels of all its rows."
    )


def _has_bare_images(images: list[list[Entry]]) -> bool:
    """Where no image has several labels, tell whether some have none on purpose. Refuse labels that seem forgotten."""
    bare = [rows[0] for rows in images if not rows[0].labels]
    if not bare:
        return False
    first = bare[0]
    if first.from_flags and not first.table.options.single_label and _are_many(len(bare), len(images)):
        return True
    raise DataError(
        f"{first.place}: the label is empty, and no image has several. "
        "Fill it in or remove the row. To keep images that have no label, pass --multi-label."
    )


def _without_absent_labels(entries: list[Entry], columns: dict[Table, list[int]]) -> list[Entry]:
    """Beside one row per label, a 0/1 column may say whether the image has that label, as in Open Images."""
    for table in columns:
        for column, heading in enumerate(table.header):
            if plain(heading) not in _PRESENCE_HEADINGS or column in columns[table]:
                continue
            entries = [
                entry._replace(labels=[]) if entry.table is table and _says_no(entry.row.cells[column]) else entry
                for entry in entries
            ]
    return entries


def _says_no(cell: str) -> bool:
    return bool(cell) and flags.is_no(cell)


def _doubts(
    labels: dict[Item, set[str]], is_multi_label: bool, table: Table, columns: dict[Table, list[int]]
) -> list[str]:
    """Warn where the other task may be the one that was meant."""
    if table.options.multi_label or table.options.single_label:
        return []
    if is_multi_label:
        several = [item.name for item, found in labels.items() if len(found) > 1]
        if len(several) >= LEAST_SHARE * len(labels):
            return []
        example = f", such as {several[0]}" if several else ""
        return [f"The table is read as multi-label, although {len(several)} image(s) have several labels{example}"]
    names = sorted(set().union(*labels.values()))
    are_tags = plain(table.header[columns[table][0]]) == "tags"
    suspects = [name for name in names if lists.looks_like_a_list(name) or (are_tags and " " in name)]
    return [f"The label {name!r} is one class; if it is a list of labels, pass --multi-label" for name in suspects[:1]]
