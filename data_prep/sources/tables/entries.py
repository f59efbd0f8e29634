"""The rows of one or more tables, each checked and matched with its image."""

import logging
import os
import re
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

from data_prep.errors import DataError
from data_prep.listing import Item, file_item
from data_prep.names import SPLIT_NAMES, some_of
from data_prep.sources.tables import label_columns
from data_prep.sources.tables.table import Table
from data_prep.sources.tables.text import Row, plain

log = logging.getLogger(__name__)

SPREADSHEET_ERROR = re.compile(r"#(N/A|DIV/0!|VALUE!|REF!|NAME\?|NUM!|NULL!)")
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f]")


class Entry(NamedTuple):
    table: Table
    row: Row
    labels: list[str]
    from_flags: bool  # whether the labels are the headings of 0/1 columns, and not the text of a cell
    item: Item

    @property
    def place(self) -> str:
        return f"{self.table.file}, line {self.row.line}"


def columns_of(tables: list[Table]) -> dict[Table, list[int]]:
    """Choose each table's label columns."""
    columns = {}
    for table in tables:
        table.require_one_image_column()
        columns[table] = label_columns.chosen(table)
    marked = {table.header[column] for table in tables if len(columns[table]) > 1 for column in columns[table]}
    for table in tables:
        # In a short table only one of the 0/1 columns may vary, which then looks like a column of two classes.
        if table.shape.has_header and len(columns[table]) == 1 and table.header[columns[table][0]] in marked:
            columns[table] = [column for column, heading in enumerate(table.header) if heading in marked]
    return columns


def entries_of(table: Table, columns: list[int], root: str, is_alone: bool) -> Iterator[Entry]:
    """List a table's rows. An image that is not named by its path gets its path from `root` as a name."""
    all_labels = label_columns.labels_in(table, columns)
    images_in = table.headings([table.image_column])
    log.info("%s: images in column %s, labels in %s", table.file.name, images_in, table.headings(columns))
    _require_distinct_headings(table, columns[0])
    for row, labels, written, images in zip(table.rows, all_labels, table.paths, table.images, strict=True):
        name = row.cells[table.image_column].replace("\\", "/")
        split = "" if table.split_column is None else row.cells[table.split_column]
        group = "" if table.group_column is None else unicodedata.normalize("NFC", row.cells[table.group_column])
        if not (name or labels or split or group):
            continue
        if problem := _problem(table, row, name, ", ".join(labels), split):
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
        item = file_item(path, name, 0, table.split_of(row), group or None)
        yield Entry(table, row, labels, len(columns) > 1, item)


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
    if not name:
        return "the path is empty"
    if SPREADSHEET_ERROR.fullmatch(label) or _CONTROL_CHARACTER.search(label):
        return f"the label {label!r} is a spreadsheet error or holds a control character"
    if table.split_column is not None and split.lower() not in SPLIT_NAMES:
        return f"the split {split!r} is none of train, val and test" if split else "the split is empty"
    return None
