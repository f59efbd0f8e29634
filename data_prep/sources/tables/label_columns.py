"""Which of a table's columns hold its labels, and what they say for each row."""

import re
import unicodedata

from data_prep.errors import DataError
from data_prep.names import is_image_name, words_in
from data_prep.sources.tables import flags
from data_prep.sources.tables.table import Table
from data_prep.sources.tables.text import plain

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
# Only these spellings outrank a column of classes beside them. Columns of `yes` or `x` may well be remarks.
_FLAGS = {"0": False, "0.0": False, "false": False, "": False, "1": True, "1.0": True, "true": True}


def candidates(table: Table) -> list[int]:
    """List the columns that may hold the labels. One is the answer; none means that the table has no labels."""
    if table.named_label_columns:
        return table.named_label_columns
    free = free_columns(table)
    marks = [column for column in free if _is_flag(table, column) and not _is_about_something_else(table, column)]
    if _are_one_hot(table, marks):
        return marks
    possible = [column for column in free if not _is_about_something_else(table, column)]
    exact = [column for column in possible if plain(table.header[column]) in _LABEL_WORDS]
    worded = [column for column in possible if not _LABEL_WORDS.isdisjoint(words_in(table.header[column]))]
    if len(in_words := _without_synonyms(table, worded)) == 1:
        return in_words
    is_pair = not table.shape.has_header and len(table.header) == 2
    columns = exact or worded or [column for column in possible if is_pair or _holds_classes(table.values(column))]
    return _without_synonyms(table, columns)


def free_columns(table: Table) -> list[int]:
    """List the columns that are not empty, and do not hold the images, the splits or the groups."""
    taken = {*table.image_columns, table.split_column, table.group_column}
    return [column for column in range(len(table.header)) if column not in taken and any(table.values(column))]


def flag_columns(table: Table) -> list[int]:
    return [
        column for column in free_columns(table) if flags.is_label_column(table.header[column], table.values(column))
    ]


def chosen(table: Table) -> list[int]:
    """Return the one column of labels or the several 0/1 columns, or refuse a table that has neither."""
    columns = candidates(table)
    if table.options.label_column:
        return columns
    _refuse_other_tasks(table, columns)
    if (len(columns) == 1 and not table.options.multi_label) or _are_one_hot(table, columns):
        return columns
    marks = flag_columns(table)
    worded = [column for column in columns if not _LABEL_WORDS.isdisjoint(words_in(table.header[column]))]
    if len(marks) > 1 and set(worded) <= set(marks) and (len(columns) != 1 or columns[0] in marks):
        # Beside `label_cat` and `label_dog`, `is_blurred` is no label.
        prefixed = [column for column in marks if not _LABEL_WORDS.isdisjoint(words_in(table.header[column])[:1])]
        return prefixed if len(prefixed) > 1 else marks
    if not columns:
        everything = table.headings(list(range(len(table.header))))
        raise DataError(f"{table.file} has no column of classes among {everything}; name one with --label-column")
    if len(columns) > 1:
        names = table.headings(columns)
        raise DataError(f"{table.file} may have its labels in any of {names}; name one with --label-column")
    return columns


def labels_in(table: Table, columns: list[int]) -> list[list[str]]:
    """Return each row's labels: the text of its one cell, or the headings of the columns that it marks."""
    if len(columns) == 1:
        cells = [unicodedata.normalize("NFC", row.cells[columns[0]]) for row in table.rows]
        return [[cell] if cell else [] for cell in cells]
    named = [row for row in table.rows if row.cells[table.image_column]]
    headings = [table.header[column] for column in columns]
    if problem := flags.first_problem(headings, [[row.cells[column] for column in columns] for row in named]):
        raise DataError(f"{table.file}, line {named[problem[0]].line}: {problem[1]}")
    return [[table.header[column] for column in columns if flags.is_yes(row.cells[column])] for row in table.rows]


def is_guessed(table: Table) -> bool:
    """Tell whether a table has a header, and yet nothing in it says which column holds the labels."""
    columns = candidates(table)
    if table.named_label_columns or are_flags(table, columns):
        return False
    return table.shape.has_header and all(_LABEL_WORDS.isdisjoint(words_in(table.header[one])) for one in columns)


def is_named_as_labels(table: Table) -> bool:
    """Tell whether a table's file name, its header or its lack of one shows that it holds labels."""
    return not _LABEL_WORDS.isdisjoint(words_in(table.file.stem)) or not is_guessed(table)


def are_flags(table: Table, columns: list[int]) -> bool:
    """Tell whether each of several columns marks one class with 0 or 1."""
    return len(columns) > 1 and all(_is_flag(table, column) for column in columns)


def has_boxes(header: list[str]) -> bool:
    headings = set(map(plain, header))
    by_corners = {"x1", "y1", "x2", "y2"} <= headings
    by_size = {"x", "y"} <= headings and not headings.isdisjoint({"w", "width"})
    return by_corners or by_size or not _BOX_HEADINGS.isdisjoint(headings)


def _refuse_other_tasks(table: Table, columns: list[int]) -> None:
    names = table.values(table.image_column)
    masks = [column for column, heading in enumerate(table.header) if plain(heading) in _MASK_HEADINGS]
    others = [column for column in range(len(table.header)) if column != table.image_column]
    files = [column for column in columns or others if names and is_image_name(table.values(column)[0])]
    is_repeated = len(set(names)) < len(names)
    if files or (masks and (is_repeated or not table.has_usual_header)):
        raise DataError(
            f"{table.file} has masks or other images in {table.headings(files or masks)}. To train on masks, "
            "give their folder with --layout masks. If the table also has a column of classes, name it with "
            "--label-column."
        )
    # A 0/1 column may be the label `box`.
    coordinates = [heading for column, heading in enumerate(table.header) if not _is_label_named_box(table, column)]
    if has_boxes(coordinates) and (is_repeated or not table.has_usual_header):
        raise DataError(
            f"{table.file} is a table of boxes; convert it to COCO's format to train a detector. "
            "To classify the whole images, name the column of classes with --label-column."
        )


def _is_label_named_box(table: Table, column: int) -> bool:
    heading = table.header[column]
    return plain(heading) in ("box", "boxes") and flags.is_label_column(heading, table.values(column))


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


def _are_one_hot(table: Table, columns: list[int]) -> bool:
    if not are_flags(table, columns):
        return False
    rows = zip(*map(table.values, columns), strict=True)
    return {sum(_FLAGS[value.lower()] for value in row) for row in rows} == {1}


def _without_synonyms(table: Table, columns: list[int]) -> list[int]:
    """Of a class's number and its name in two columns, keep the name."""
    if len(columns) != 2:
        return columns
    first, second = map(table.values, columns)
    are_synonyms = len(set(zip(first, second, strict=True))) == len(set(first)) == len(set(second))
    in_words = [column for column in columns if not all(value.isdecimal() for value in table.values(column))]
    return in_words if are_synonyms and len(in_words) == 1 else columns
