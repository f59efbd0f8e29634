"""Which of a table's columns hold its labels, and whether they give each image one class."""

import re
import unicodedata
from collections import Counter

from data_prep.errors import DataError
from data_prep.names import is_image_name, words_in
from data_prep.sources.tables.table import Table
from data_prep.sources.tables.text import plain

MULTI_LABEL = "Multi-label classification is not supported."
FEW_ROWS = 8  # in so short a table, every label may occur only once
_LABEL_WORDS = frozenset(
    "label labels class classes classid category categories target tag tags dx diagnosis species breed".split()  # noqa: SIM905
)
_OTHER_WORDS = frozenset(
    """width height size bytes channels format date time timestamp url link source license licence author photographer
    credit copyright owner note notes comment comments caption description hash md sha checksum fold kfold patient
    subject index unnamed camera score confidence prediction predicted valid reviewer annotator""".split()  # noqa: SIM905
)
_BOX_HEADINGS = {"xmin", "xmax", "ymin", "ymax", "bbox", "bboxx", "box", "boxes", "xcenter"}
_MASK_HEADINGS = {"encodedpixels", "rle", "rlemask", "maskrle", "segmentation"}
_FLAGS = {"0": False, "0.0": False, "false": False, "": False, "1": True, "1.0": True, "true": True}


def candidates(table: Table) -> list[int]:
    """List the columns that may hold the labels. One is the answer; none means that the table has no labels."""
    named = table.column("label", table.options.label_column)
    if named is not None:
        return [named]
    taken = {*table.image_columns, table.split_column, table.group_column}
    free = [column for column in range(len(table.header)) if column not in taken and any(table.values(column))]
    flags = [column for column in free if _is_flag(table, column) and not _is_about_something_else(table, column)]
    if len(flags) > 1 and set(_flags_per_row(table, flags)) == {1}:
        return flags
    possible = [column for column in free if not _is_about_something_else(table, column)]
    exact = [column for column in possible if plain(table.header[column]) in _LABEL_WORDS]
    worded = [column for column in possible if not _LABEL_WORDS.isdisjoint(words_in(table.header[column]))]
    if len(in_words := _without_synonyms(table, worded)) == 1:
        return in_words
    is_pair = not table.shape.has_header and len(table.header) == 2
    columns = exact or worded or [column for column in possible if is_pair or _holds_classes(table.values(column))]
    return _without_synonyms(table, columns)


def labels_of(table: Table) -> list[str]:
    """Return each row's label, or refuse a table that does not give each image one class."""
    columns = candidates(table)
    if not table.options.label_column:
        _refuse_other_tasks(table, columns)
    if not columns:
        everything = table.headings(list(range(len(table.header))))
        raise DataError(f"{table.file} has no column of classes among {everything}; name one with --label-column")
    if len(columns) == 1:
        return [unicodedata.normalize("NFC", row.cells[columns[0]]) for row in table.rows]
    names = table.headings(columns)
    if not are_flags(table, columns):
        raise DataError(f"{table.file} may have its labels in any of {names}; name one with --label-column")
    if several := sum(count > 1 for count in _flags_per_row(table, columns)):
        raise DataError(
            f"{table.file} marks {several} image(s) with several of the labels {names}. {MULTI_LABEL} "
            "To train on one of these columns, name it with --label-column."
        )
    marked = ([column for column in columns if _FLAGS.get(row.cells[column].lower())] for row in table.rows)
    return [table.header[found[0]] if found else "" for found in marked]


def is_guessed(table: Table) -> bool:
    """Tell whether a table has a header, and yet nothing in it says which column holds the labels."""
    columns = candidates(table)
    if table.column("label", table.options.label_column) is not None or are_flags(table, columns):
        return False
    return table.shape.has_header and all(_LABEL_WORDS.isdisjoint(words_in(table.header[one])) for one in columns)


def is_named_as_labels(table: Table) -> bool:
    """Tell whether a table's file name, its header or its lack of one shows that it holds labels."""
    return not _LABEL_WORDS.isdisjoint(words_in(table.file.stem)) or not is_guessed(table)


def are_flags(table: Table, columns: list[int]) -> bool:
    """Tell whether each of several columns marks one class with 0 or 1."""
    return len(columns) > 1 and all(_is_flag(table, column) for column in columns)


def has_boxes(table: Table) -> bool:
    headings = set(map(plain, table.header))
    by_corners = {"x1", "y1", "x2", "y2"} <= headings
    by_size = {"x", "y"} <= headings and not headings.isdisjoint({"w", "width"})
    return by_corners or by_size or not _BOX_HEADINGS.isdisjoint(headings)


def list_among(labels: set[str]) -> str | None:
    """Find a label that is a list of other labels, as `red,blue` is. `tench, Tinca tinca` is not."""
    ordered = sorted(labels)
    return _punctuated_list(ordered) or _list_of_words(ordered, r"\s*[+/&]\s*") or _list_of_words(ordered, r"\s+")


def _punctuated_list(labels: list[str]) -> str | None:
    """Find a list whose parts all occur in other labels too."""
    parts = {label: _parts(label, r"\s*[,;|]\s*") for label in labels}
    if _are_compound_names(labels):
        return None
    uses = Counter(part for found in parts.values() for part in found)
    lists = [label for label in labels if len(parts[label]) > 1]
    evident = [label for label in lists if _is_bracketed(label) or all(uses[part] > 1 for part in parts[label])]
    return evident[0] if evident and 10 * len(evident) >= len(lists) else None


def _are_compound_names(labels: list[str]) -> bool:
    """Tell whether every label is a pair such as `apple, ripe`, whose halves never change places."""
    pairs = [re.split(r"\s*,\s*", label) for label in labels]
    if any(len(pair) != 2 for pair in pairs) or any(re.search(r"[\[{;|]", label) for label in labels):
        return False
    return {first for first, _ in pairs}.isdisjoint(second for _, second in pairs)


def _list_of_words(labels: list[str], separator: str) -> str | None:
    """Find a list with a separator that names have too (`orange juice`), which takes more evidence."""
    parts = {label: _parts(label, separator) for label in labels}
    lists = [label for label in labels if len(parts[label]) > 1]
    alone = {label for label in labels if not re.search(separator, label)}  # the grade `3+3` is not the label `3`
    made_of_labels = [label for label in lists if parts[label] <= alone]
    if 2 * len(made_of_labels) > len(lists):
        return made_of_labels[0]
    # Tags combine freely: into more labels than there are tags, and of many lengths.
    outnumber_words = len(labels) > len(set().union(*parts.values()))
    return lists[0] if lists and outnumber_words and len(set(map(len, parts.values()))) > 2 else None


def _is_bracketed(label: str) -> bool:
    return re.fullmatch(r"\[\s*['\"].*\]", label) is not None


def _parts(label: str, separator: str) -> set[str]:
    return {part.strip("'\" ") for part in re.split(separator, label.strip("[]{}"))} - {""}


def _refuse_other_tasks(table: Table, columns: list[int]) -> None:
    names = table.values(table.image_column)
    masks = [column for column, heading in enumerate(table.header) if plain(heading) in _MASK_HEADINGS]
    others = [column for column in range(len(table.header)) if column != table.image_column]
    files = [column for column in columns or others if names and is_image_name(table.values(column)[0])]
    is_repeated = len(set(names)) < len(names)
    if files or (masks and (is_repeated or not table.has_usual_header)):
        raise DataError(
            f"{table.file} has masks or other images in {table.headings(files or masks)}. Segmentation is not "
            "supported. If the table also has a column of classes, name it with --label-column."
        )
    if has_boxes(table) and (is_repeated or not table.has_usual_header):
        raise DataError(
            f"{table.file} is a table of boxes; convert it to COCO's format to train a detector. "
            "To classify the whole images, name the column of classes with --label-column."
        )


def _is_about_something_else(table: Table, column: int) -> bool:
    words = words_in(table.header[column])
    return not _OTHER_WORDS.isdisjoint(words) and _LABEL_WORDS.isdisjoint(words)


def _holds_classes(values: list[str]) -> bool:
    """Tell whether values repeat as classes do, and are not measurements."""
    distinct = set(values)
    are_measurements = any(re.fullmatch(r"-?\d*[.,]\d*[1-9]\d*", value) for value in distinct)
    are_numbers = all(value.isdecimal() for value in distinct)
    repeat = len(distinct) < len(values) or (len(values) <= FEW_ROWS and not are_numbers)
    return len(distinct) > 1 and repeat and not are_measurements and not any(map(is_image_name, distinct))


def _is_flag(table: Table, column: int) -> bool:
    return all(value.lower() in _FLAGS for value in table.values(column))


def _flags_per_row(table: Table, columns: list[int]) -> list[int]:
    rows = zip(*map(table.values, columns), strict=True)
    return [sum(_FLAGS[value.lower()] for value in row) for row in rows]


def _without_synonyms(table: Table, columns: list[int]) -> list[int]:
    """Of a class's number and its name in two columns, keep the name."""
    if len(columns) != 2:
        return columns
    first, second = map(table.values, columns)
    are_synonyms = len(set(zip(first, second, strict=True))) == len(set(first)) == len(set(second))
    in_words = [column for column in columns if not all(value.isdecimal() for value in table.values(column))]
    return in_words if are_synonyms and len(in_words) == 1 else columns
