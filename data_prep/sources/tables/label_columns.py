"""Which of a table's columns hold its labels."""

import re
from typing import TYPE_CHECKING

from data_prep.errors import DataError
from data_prep.names import is_image_name, words_in
from data_prep.sources.tables import flags
from data_prep.sources.tables.text import plain

if TYPE_CHECKING:
    from data_prep.sources.tables.table import Table

FEW_ROWS = 8  # in so short a table, every label may occur only once
_LABEL_WORDS = frozenset(
    """label labels class classes classid category categories target tag tags dx diagnosis species breed choice
    choices""".split()  # noqa: SIM905
)
_OTHER_WORDS = frozenset(
    """width height size bytes channels format date time timestamp url link source license licence author photographer
    credit copyright owner note notes comment comments caption description hash md sha checksum fold kfold patient
    subject index unnamed camera score confidence prediction predicted valid reviewer annotator""".split()  # noqa: SIM905
)
_BOX_HEADINGS = {"xmin", "xmax", "ymin", "ymax", "bbox", "bboxx", "box", "boxes", "xcenter"}
_MASK_HEADINGS = {"encodedpixels", "rle", "rlemask", "maskrle", "segmentation"}


def speaks_of_labels(name: str) -> bool:
    return not _LABEL_WORDS.isdisjoint(words_in(name))


def candidates(table: "Table") -> list[int]:
    """List the columns that may hold the labels: the 0/1 columns, or those of classes, of which one is the answer."""
    header = table.header
    marks = [column for column in table.mark_columns if flags.may_be_a_label(header[column])]
    for columns in (marks, table.mark_columns):  # `train` may be a class, and `is_valid` may lie beside the classes
        if _are_one_hot(table, columns):
            return columns
    worded = [column for column in table.free_columns if speaks_of_labels(header[column])]
    if len(in_words := _without_synonyms(table, worded)) == 1:
        return in_words
    if len(marks) > 1 and set(worded) <= set(marks) and any(len(table.distinct[column]) > 1 for column in marks):
        return worded or marks  # beside `label_cat` and `label_dog`, `is_blurred` is no label
    exact = [column for column in worded if plain(header[column]) in _LABEL_WORDS]
    is_pair = not table.shape.has_header and len(header) == 2
    others = [column for column in table.free_columns if is_pair or _holds_classes(table, column)]
    return _without_synonyms(table, exact or worded or others)


def require_clear_columns(table: "Table") -> None:
    """Refuse a table that has neither one column of labels nor several 0/1 columns."""
    columns = table.label_columns
    if len(table.image_columns) > 1:
        raise DataError(
            f"{table.file} has several columns that name images: {table.headings(table.image_columns)}; name one with "
            "--image-column. To train on masks, give their folder with --layout masks."
        )
    if table.options.label_column:
        return
    _refuse_other_tasks(table)
    if not columns:
        everything = table.headings(list(range(len(table.header))))
        raise DataError(f"{table.file} has no column of classes among {everything}; name one with --label-column")
    if len(columns) > 1 and not table.has_flags:
        names = table.headings(columns)
        raise DataError(f"{table.file} may have its labels in any of {names}; name one with --label-column")


def passed_over(table: "Table") -> list[int]:
    """List the columns that could be labels too: further 0/1 columns, and further columns of classes."""
    marks = set(table.mark_columns)
    others = sorted(set(table.free_columns).difference(table.label_columns))
    if table.has_flags:
        return [column for column in others if column in marks or _holds_classes(table, column)]
    unused = [column for column in others if column in marks and flags.may_be_a_label(table.header[column])]
    if len(unused) + (table.label_columns[0] in marks) < 2:
        unused = []
    chosen = table.label_columns[0]
    worded = [one for one in others if speaks_of_labels(table.header[one]) and not _are_synonyms(table, chosen, one)]
    return sorted({*unused, *worded})


def has_boxes(header: list[str]) -> bool:
    headings = set(map(plain, header))
    by_corners = {"x1", "y1", "x2", "y2"} <= headings
    by_size = {"x", "y"} <= headings and not headings.isdisjoint({"w", "width"})
    return by_corners or by_size or not _BOX_HEADINGS.isdisjoint(headings)


def _refuse_other_tasks(table: "Table") -> None:
    masks = [column for column, heading in enumerate(table.header) if plain(heading) in _MASK_HEADINGS]
    possible = table.label_columns or table.free_columns
    files = [column for column in possible if table.named_rows and is_image_name(table.named_rows[0].cells[column])]
    is_repeated = len(table.distinct[table.image_column]) < len(table.named_rows)
    is_doubtful = is_repeated or not table.has_usual_header
    if files or (masks and is_doubtful):
        raise DataError(
            f"{table.file} has masks or other images in {table.headings(files or masks)}. To train on masks, "
            "give their folder with --layout masks. If the table also has a column of classes, name it with "
            "--label-column."
        )
    marks = {table.header[column] for column in table.mark_columns}  # a 0/1 column may be the label `box`
    if is_doubtful and has_boxes([heading for heading in table.header if heading not in marks]):
        raise DataError(
            f"{table.file} is a table of boxes; convert it to COCO's format to train a detector. "
            "To classify the whole images, name the column of classes with --label-column."
        )


def _holds_classes(table: "Table", column: int) -> bool:
    """Tell whether a column's values repeat as classes do, and are not measurements or facts about the record."""
    values = table.distinct[column]
    rows = len(table.named_rows)
    if not _OTHER_WORDS.isdisjoint(words_in(table.header[column])) or any(map(is_image_name, values)):
        return False
    are_measurements = any(re.fullmatch(r"-?\d*[.,]\d*[1-9]\d*", value) for value in values)
    repeat = len(values) < rows or (rows <= FEW_ROWS and not all(map(str.isdecimal, values)))
    return len(values) > 1 and repeat and not are_measurements


def _are_one_hot(table: "Table", columns: list[int]) -> bool:
    yes = {value for column in columns for value in table.distinct[column] if flags.is_yes(value)}
    return len(columns) > 1 and all(sum(row.cells[one] in yes for one in columns) == 1 for row in table.named_rows)


def _without_synonyms(table: "Table", columns: list[int]) -> list[int]:
    """Of a class's number and its name in two columns, keep the name."""
    if len(columns) != 2:
        return columns
    in_words = [column for column in columns if not all(map(str.isdecimal, table.distinct[column]))]
    return in_words if len(in_words) == 1 and _are_synonyms(table, *columns) else columns


def _are_synonyms(table: "Table", first: int, second: int) -> bool:
    pairs = set(zip(table.values(first), table.values(second), strict=True))
    return len(pairs) == len(table.distinct[first]) == len(table.distinct[second])
