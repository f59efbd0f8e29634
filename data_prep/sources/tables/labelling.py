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
_ANNOTATOR_HEADINGS = {"annotator", "annotatorid", "rater", "labeler", "labeller", "workerid"}
_PRESENCE_HEADINGS = {"confidence", "present", "presence", "value"}


class Labelling(NamedTuple):
    images: dict[Item, set[str]]
    is_multi_label: bool
    warnings: list[str]


def gather(entries: list[Entry], tables: list[Table]) -> Labelling:
    options = tables[0].options
    has_records = _read_records(entries)
    images = _by_image(entries)
    differing = [rows for rows in images if len({tuple(entry.labels) for entry in rows if entry.labels}) > 1]
    has_row_per_label = _are_many(len(differing), len(images)) or (options.multi_label and bool(differing))
    if has_row_per_label and not options.multi_label:
        _refuse_second_opinions(differing)
    if not (options.single_label or has_records):
        _split_lists(entries, has_row_per_label)
    several = next((entry for entry in entries if len(entry.labels) > 1), None)
    if options.single_label and several:
        raise DataError(f"{several.place}: the image has several labels; leave out --single-label")
    if not options.multi_label and (options.single_label or several or not has_row_per_label):
        _require_agreement(images, has_lists=bool(several))
    is_multi_label = options.multi_label or bool(several) or has_row_per_label or _has_bare_images(images)

    repeats = len(entries) - len({(entry.item.path, *sorted(entry.labels)) for entry in entries})
    warnings = [f"{repeats} row(s) repeat an earlier one and were counted once"] if repeats else []
    if has_row_per_label:
        _drop_absent_labels(entries, tables)
    labels = {rows[0].item: {label for entry in rows for label in entry.labels} for rows in images}
    if not any(labels.values()):
        raise DataError(f"{tables[0].file} gives none of its images a label")
    with_several = [item.name for item, found in labels.items() if len(found) > 1]
    if is_multi_label and not options.multi_label and len(with_several) < LEAST_SHARE * len(labels):
        example = f", such as {with_several[0]}" if with_several else ""
        warnings.append(f"The table is read as multi-label; only {len(with_several)} image(s) have several{example}")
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


def _read_records(entries: list[Entry]) -> bool:
    """Replace each JSON cell by its choices, and tell whether there are any. Beside them, other cells are one name."""
    has_records = False
    for entry in (entry for entry in entries if entry.labels and not entry.table.has_flags):
        try:
            choices = lists.choices_in(entry.labels[0])
        except ValueError as error:
            raise DataError(
                f"{entry.place}: the label is {error}. Of Label Studio's CSV only choices are read; export boxes and "
                "polygons in COCO's format, or name another column with --label-column."
            ) from None
        if choices is not None:
            entry.labels[:] = sorted(set(choices))
            has_records = True
    return has_records


def _refuse_second_opinions(differing: list[list[Entry]]) -> None:
    """Refuse rows that differ because several people labelled an image, and not because it has several labels."""
    first, *others = differing[0]
    table = first.table
    for column in (column for column in table.free_columns if plain(table.header[column]) in _ANNOTATOR_HEADINGS):
        for again in others:
            is_another = again.table is table and again.row.cells[column] != first.row.cells[column]
            if is_another and again.labels != first.labels:
                raise DataError(
                    f"{_repeat(first, again)}, with another label and another {table.header[column]!r}. Keep one row "
                    "for each image, or pass --multi-label to give an image the labels of all its rows."
                )


def _split_lists(entries: list[Entry], has_row_per_label: bool) -> None:
    """Replace each cell that lists labels by those labels."""
    written = [entry for entry in entries if entry.labels and not entry.table.has_flags]
    cells = {entry.labels[0] for entry in written}
    if written and (separator := _separator(written[0].table, cells, has_row_per_label)):
        parts = lists.split_cells(cells, separator)
        for entry in written:
            entry.labels[:] = sorted(set(parts[entry.labels[0]]))


def _separator(table: Table, written: set[str], has_row_per_label: bool) -> str | None:
    """Find what separates the labels in a cell. Return None if each cell is one name, and refuse a doubtful table."""
    cells = set(class_names(written).values())  # `1,0` may be the number 1
    separator, example = lists.evident_list(cells) or (None, None)
    if separator == lists.PUNCTUATION or has_row_per_label:
        return separator if separator == lists.PUNCTUATION else None
    is_asked = table.options.multi_label
    is_plural = not _PLURALS.isdisjoint(words_in(table.header[table.label_columns[0]]))
    if punctuated := min(filter(lists.looks_like_a_list, cells), default=None):
        if is_asked or "" in table.distinct[table.label_columns[0]]:
            return lists.PUNCTUATION
    elif separator is None:
        if is_asked and any("," in cell for cell in cells):
            return lists.PUNCTUATION
        return lists.SPACES if is_asked and is_plural else None
    elif is_asked or is_plural or lists.words_combine_freely(cells, separator):
        return separator
    raise DataError(
        f"{table.file} may have several labels in a cell, such as {punctuated or example!r}. If it has, pass "
        "--multi-label. If each such cell is the name of one class, pass --single-label."
    )


def _require_agreement(images: list[list[Entry]], has_lists: bool) -> None:
    """Refuse an image whose rows give it different labels."""
    differing = [rows for rows in images if any(set(entry.labels) != set(rows[0].labels) for entry in rows[1:])]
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
    table = bare[0].table
    if table.has_flags and not table.options.single_label and _are_many(len(bare), len(images)):
        return True
    raise DataError(
        f"{bare[0].place}: the label is empty, and no image has several. "
        "Fill it in or remove the row. To keep images that have no label, pass --multi-label."
    )


def _drop_absent_labels(entries: list[Entry], tables: list[Table]) -> None:
    """Beside one row per label, a 0/1 column may say whether the image has that label, as in Open Images."""
    presence = {
        table: {one for one in table.free_columns if plain(table.header[one]) in _PRESENCE_HEADINGS}
        - set(table.label_columns)
        for table in tables
    }
    for table, row, labels, _ in entries:
        if any(row.cells[column] and flags.is_no(row.cells[column]) for column in presence[table]):
            labels.clear()
