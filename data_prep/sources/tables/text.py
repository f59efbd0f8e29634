"""A table's text as spreadsheets save it: its delimiter, its header and its rows."""

import contextlib
import csv
import itertools
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from data_prep.errors import DataError
from data_prep.names import is_image_name

SUFFIXES = (".csv", ".tsv", ".txt", ".tab")
DELIMITERS = ",;\t| "
HEADER_WITHIN_ROWS = 30
SUBJECTS = ("patient", "subject", "participant", "person", "case", "study", "lesion", "slide", "video", "sequence")
# In order of preference; compared without case, spaces or punctuation.
USUAL_HEADINGS = {
    "path": ("path", "imagepath", "filepath", "filename", "file", "image", "imagefile", "imagename", "img"),
    "label": ("label", "labels", "class", "classname", "category", "target"),
    "split": ("split", "subset", "set", "partition"),
    "group": ("group", "groupid", "patient", "video", *(f"{subject}id" for subject in SUBJECTS)),
}
_HEADINGS = {"id", "imageid", "name", *itertools.chain(*USUAL_HEADINGS.values())}
_PUNCTUATION = re.compile(r"[\W_]")

FirstRows = dict[str, list[list[str]]]
"""The cells of a file's first rows, under each delimiter."""


class Shape(NamedTuple):
    delimiter: str
    rows_above: int  # titles, empty rows and the header
    header: list[str]
    has_header: bool = True  # if not, the columns are named by their numbers


class Row(NamedTuple):
    line: int
    cells: list[str]  # at least one for each heading


def is_table_file(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES and path.is_file()


def first_rows(lines: list[str]) -> FirstRows:
    rows: FirstRows = {delimiter: [] for delimiter in DELIMITERS}
    for delimiter in DELIMITERS:
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        with contextlib.suppress(csv.Error):
            for cells in itertools.islice(reader, HEADER_WITHIN_ROWS):
                rows[delimiter].append(list(map(str.strip, cells)))
    return rows


def usual_shape(rows: FirstRows) -> Shape | None:
    """Find a header that has the usual headings of both a path and a label."""
    for delimiter in DELIMITERS.strip(" "):  # a sentence may have both words, with spaces between them
        for number, cells in enumerate(rows[delimiter]):
            if is_usual_header(cells):
                return Shape(delimiter, number + 1, cells)
    return None


def shape_by_values(rows: FirstRows, names_image: Callable[[str], object]) -> Shape | None:
    """Find the delimiter under which most rows have a cell that names an image, and the header above those rows."""
    naming = {
        delimiter: [number for number, cells in enumerate(found) if any(map(names_image, set(cells) - {""}))]
        for delimiter, found in rows.items()
    }
    most = max(map(len, naming.values()))
    shapes = [_shape_above(rows[one], naming[one], one) for one in DELIMITERS if 2 * len(naming[one]) > most]

    def merit(shape: Shape) -> tuple[bool, bool, bool, int]:
        """Under a wrong delimiter, `cat;photos/1.jpg` still ends in an image's name, but gives no even columns."""
        widths = [len(rows[shape.delimiter][number]) for number in naming[shape.delimiter]]
        has_columns = len(shape.header) > 1 and 2 * widths.count(len(shape.header)) > len(widths)
        return has_columns and shape.delimiter != " ", has_columns, shape.has_header, widths.count(len(shape.header))

    return max(shapes, key=merit, default=None)


def _shape_above(rows: list[list[str]], naming: list[int], delimiter: str) -> Shape:
    """Take the nearest row above the data that is as wide as the data, and does not look like data itself."""
    naming = [number for number in naming if not _is_numbered_header(rows[number])] or naming
    # A title may name an image by chance (`Week 3`), so the data starts at the first row of the usual width.
    widths = [len(rows[number]) for number in naming]
    width = max(widths, key=widths.count)
    first = naming[widths.index(width)]
    filled = min(sum(map(bool, rows[number])) for number in naming if number >= first)
    below = {(column, cell) for cells in rows[first:] for column, cell in enumerate(cells) if cell}
    possible: list[int] = []
    for number in reversed(range(first)):
        cells = rows[number]
        is_wide = len(cells) >= filled and sum(map(bool, cells)) >= min(2, filled)
        if any(map(is_image_name, cells)) or not (below.isdisjoint(enumerate(cells)) or _is_numbered_header(cells)):
            if not possible:
                first = number  # a row of data whose image is missing
        elif is_wide and cells[0] != "sep=":
            possible.append(number)
    if not possible:
        return Shape(delimiter, first, [str(number + 1) for number in range(width)], has_header=False)
    header = possible[0]
    while header - 1 in possible and len(rows[header - 1]) == width and _is_likelier(rows[header - 1], rows[header]):
        header -= 1
    return Shape(delimiter, header + 1, rows[header])


def _is_numbered_header(cells: list[str]) -> bool:
    """Recognise `image,0,1,2`, whose headings look like the 0/1 cells below them and may match images' names."""
    return len(cells) > 2 and plain(cells[0]) in _HEADINGS and all(cell.isdecimal() for cell in cells[1:])


def _is_likelier(above: list[str], below: list[str]) -> bool:
    """Tell whether a row is the header, and the one below it is data whose image is missing."""
    is_title = sum(map(bool, above)) == 1 < sum(map(bool, below))  # which a spreadsheet has filled up with commas
    if is_title or not _HEADINGS.isdisjoint(map(plain, below)):
        return False
    only_below_has_digits = bool(re.search(r"\d", "".join(below))) and not re.search(r"\d", "".join(above))
    return only_below_has_digits or not _HEADINGS.isdisjoint(map(plain, above))


def read_rows(file: Path, lines: list[str], shape: Shape) -> list[Row]:
    """Read the rows below the header, except empty ones and repeats of the header."""
    headings = [plain(cell) for cell in shape.header]
    width = len(headings)
    reader = csv.reader(lines, delimiter=shape.delimiter, skipinitialspace=True)
    rows = []
    try:
        for written in itertools.islice(reader, shape.rows_above, None):
            cells = list(map(str.strip, written)) + [""] * (width - len(written))
            is_header = plain(cells[0]) == headings[0] and list(map(plain, cells[:width])) == headings
            if any(cells) and not (shape.has_header and is_header):
                rows.append(Row(reader.line_num, cells))
    except csv.Error as error:
        raise DataError(f"{file}, line {reader.line_num}: {error}") from error
    return rows


def usual_columns(header: list[str]) -> dict[str, int]:
    headings = [plain(cell) for cell in header]
    found = {
        role: [headings.index(word) for word in words if word in headings] for role, words in USUAL_HEADINGS.items()
    }
    return {role: places[0] for role, places in found.items() if places}


def is_usual_header(cells: list[str]) -> bool:
    return {"path", "label"} <= usual_columns(cells).keys()


def plain(cell: str) -> str:
    return _PUNCTUATION.sub("", cell.lower())
