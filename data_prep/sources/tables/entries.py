"""The rows of a table, each checked and matched with its image."""

import logging
import os
import re
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

from data_prep.errors import DataError
from data_prep.listing import Item, file_item
from data_prep.names import SPLIT_NAMES, some_of
from data_prep.sources.tables import flags, label_columns
from data_prep.sources.tables.table import Table
from data_prep.sources.tables.text import Row, plain

log = logging.getLogger(__name__)

SPREADSHEET_ERROR = re.compile(r"#(N/A|DIV/0!|VALUE!|REF!|NAME\?|NUM!|NULL!)")


class Entry(NamedTuple):
    table: Table
    row: Row
    labels: list[str]
    item: Item

    @property
    def place(self) -> str:
        return f"{self.table.file}, line {self.row.line}"


def labels_in(table: Table) -> list[list[str]]:
    """Return each row's labels: the text of its one cell, or the headings of the columns that it marks."""
    label_columns.require_clear_columns(table)
    rows = [row.cells for row in table.rows]
    if not table.has_flags:
        cells = [unicodedata.normalize("NFC", row[table.label_columns[0]]) for row in rows]
        return [[cell] if cell else [] for cell in cells]
    headings = {column: table.header[column] for column in table.label_columns}
    return flags.marked(rows, headings, lambda number: f"{table.file}, line {table.rows[number].line}")


def entries_of(table: Table, root: str, is_alone: bool) -> Iterator[Entry]:
    """List a table's rows. An image that is not named by its path gets its path from `root` as a name."""
    all_labels = labels_in(table)
    images_in, labels_at = table.headings([table.image_column]), table.headings(table.label_columns)
    log.info("%s: images in column %s, labels in %s", table.file.name, images_in, labels_at)
    _require_distinct_headings(table)
    for row, labels, written, images in zip(table.rows, all_labels, table.paths, table.images, strict=True):
        name = row.cells[table.image_column].replace("\\", "/")
        split = "" if table.split_column is None else row.cells[table.split_column]
        group = "" if table.group_column is None else unicodedata.normalize("NFC", row.cells[table.group_column])
        if not (name or labels or split or group):
            continue
        problem = _problem(table, row, name, ", ".join(labels), split)
        if len(images) > 1:
            choices = some_of([os.path.relpath(image, root) for image in images])
            problem = f"{name} may be any of {choices}; name the folder with --image-folder, or write each image's path"
        if problem:
            raise DataError(f"{table.file}, line {row.line}: {problem}")
        path = images[0] if images else written
        if path != written or not is_alone:
            name = path.removeprefix(f"{root}/")
        yield Entry(table, row, labels, file_item(path, name, 0, table.split_of(row), group or None))


def _require_distinct_headings(table: Table) -> None:
    headings = [plain(heading) for heading in table.header]
    options = table.options
    roles = (
        ("path", table.image_column, options.image_column),
        ("label", table.label_columns[0], options.label_column),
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
    if SPREADSHEET_ERROR.fullmatch(label) or re.search(r"[\x00-\x1f]", label):
        return f"the label {label!r} is a spreadsheet error or holds a control character"
    if table.split_column is not None and split.lower() not in SPLIT_NAMES:
        return f"the split {split!r} is none of train, val and test" if split else "the split is empty"
    return None
