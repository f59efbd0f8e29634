"""One table, opened: its rows, and the columns that hold the images, the splits and the groups."""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from data_prep.errors import DataError
from data_prep.names import SPLIT_NAMES, is_clutter, is_image_name, some_of, split_in_words, words_in
from data_prep.sources.tables import flags, label_columns, lists, text
from data_prep.sources.tables.finder import ImageFinder
from data_prep.sources.tables.options import TableOptions, column_named, columns_named
from data_prep.sources.tables.text import Row, Shape
from data_prep.text import read_lines

ROWS_TRIED = 200
_IMAGE_WORDS = {"image", "img", "file", "filename", "filenames", "path", "photo", "picture"}


class NoImagesError(DataError):
    """None of a file's columns names images, so it may be no table of labels at all."""


@dataclass(eq=False)
class Table:
    file: Path
    shape: Shape
    rows: list[Row]
    image_columns: list[int]  # one, unless it is unclear
    finder: ImageFinder
    options: TableOptions
    split: str | None = None  # of all its rows, by the name of the file or its folder

    def __post_init__(self) -> None:
        self.header = self.shape.header
        self.has_usual_header = text.is_usual_header(self.header)
        self.image_column = self.image_columns[0]
        self.named_rows = [row for row in self.rows if row.cells[self.image_column]]
        # Most questions about a column need only its different values.
        columns = zip(*(row.cells for row in self.named_rows), strict=False)
        self.distinct = [set(next(columns, ())) for _ in self.header]

    def values(self, column: int) -> list[str]:
        return [row.cells[column] for row in self.named_rows]

    def headings(self, columns: list[int]) -> str:
        return some_of([self.header[column] for column in columns], most=12)

    def _column(self, role: str, asked: str | None) -> int | None:
        """Find the column that an option names, or else the one with the role's usual heading."""
        if asked:
            return column_named(self.file, self.header, asked)
        column = text.usual_columns(self.header).get(role)
        return None if column == self.image_column else column

    @cached_property
    def named_label_columns(self) -> list[int]:
        """The columns that --label-column names, or else the one with a usual heading for labels."""
        if self.options.label_column:
            return columns_named(self.file, self.header, self.options.label_column)
        column = self._column("label", None)
        return [] if column is None else [column]

    @cached_property
    def split_column(self) -> int | None:
        column = self._column("split", self.options.split_column)
        if column is not None:
            return column
        for column, first in enumerate(self.rows[0].cells[: len(self.header)] if self.rows else []):
            if first.lower() in SPLIT_NAMES and column not in self.named_label_columns:
                splits = {SPLIT_NAMES.get(value.lower()) for value in self.distinct[column]}
                if len(splits - {None}) > 1:
                    return column
        return None

    @cached_property
    def group_column(self) -> int | None:
        column = self._column("group", self.options.group_column)
        if column is None or self.options.group_column or text.plain(self.header[column]).startswith("group"):
            return column
        # A column such as `patient_id` may be what is to be learned, or hold one value throughout.
        is_label = column in self.named_label_columns or len(self.header) == 2
        return None if is_label or len(self.distinct[column]) < 2 else column

    @cached_property
    def free_columns(self) -> list[int]:
        """The columns that are not empty, and do not hold the images, the splits or the groups."""
        taken = {*self.image_columns, self.split_column, self.group_column}
        return [column for column, values in enumerate(self.distinct) if column not in taken and any(values)]

    @cached_property
    def mark_columns(self) -> list[int]:
        """The columns that say yes or no."""
        marks = flags.are_marks
        return [column for column in self.free_columns if marks(self.distinct[column]) or marks(self.values(column))]

    @cached_property
    def label_columns(self) -> list[int]:
        return self.named_label_columns or label_columns.candidates(self)

    @cached_property
    def has_flags(self) -> bool:
        """Whether the labels are the headings of 0/1 columns, and not the text of a cell."""
        return len(self.label_columns) > 1 and {*self.mark_columns, *self.named_label_columns} >= {*self.label_columns}

    def split_of(self, row: Row) -> str | None:
        return self.split if self.split_column is None else SPLIT_NAMES.get(row.cells[self.split_column].lower())

    @cached_property
    def paths(self) -> list[str]:
        """Each row's name for its image, taken as a path."""
        return [self.finder.path_of(row.cells[self.image_column]) for row in self.rows]

    @cached_property
    def images(self) -> list[list[str]]:
        """For each row, the images that it may mean: usually one, and none if the image is missing."""
        found = [[path] if os.path.isfile(path) else [] for path in self.paths]
        # Where most names are paths, a missing image must not be replaced by its namesake in another folder.
        search = self.finder.near_path if 2 * sum(map(len, found)) > len(found) else self.finder.anywhere
        own_split = split_in_words(self.file.stem)
        for images, row in zip(found, self.rows, strict=True):
            if not images and (name := row.cells[self.image_column]):
                images += self.finder.in_split(search(name), self.split_of(row) or own_split)
        return found


def open_table(file: Path, finder: ImageFinder, options: TableOptions) -> Table:
    lines = read_lines(file)
    if lines and "\0" in lines[0]:
        raise NoImagesError(f"{file} is not text, or is UTF-16 without a byte-order mark; save it as UTF-8")
    start = text.first_rows(lines)
    shape = (
        text.usual_shape(start)
        or text.shape_by_values(start, lambda cell: is_image_name(cell) and finder.at_path(cell))
        or text.shape_by_values(start, finder.anywhere)
        or text.shape_by_values(start, is_image_name)
    )
    rows = text.read_rows(file, lines, shape) if shape else []
    columns = _image_columns(file, shape, rows, finder, options) if shape else []
    if shape is None or not columns:
        first = next(filter(None, map(str.strip, lines)), "")[:80]
        raise NoImagesError(
            f"{file} has no column that names images in {finder.base}; it starts with {first!r}. "
            "It needs a header row with `path` and `label` columns, or --image-column and --label-column. "
            "If the images lie elsewhere, pass --image-folder."
        )
    rows = [row for row in rows if not _is_aside(row, columns[0])]
    if not shape.has_header and columns == [0] and lists.have_label_numbers([row.cells for row in rows]):
        shape = shape._replace(header=["1", "2"])
        rows = [Row(line, [cells[0], str(list(filter(None, cells[1:])))]) for line, cells in rows]
    table = Table(file, shape, rows, columns, finder, options)
    if not finder.selection:
        return table
    meant = zip(rows, table.images, table.paths, strict=True)
    kept = [row for row, images, path in meant if any(map(finder.selection.keeps, images or [path]))]
    return Table(file, shape, kept, columns, finder, options)


def _image_columns(file: Path, shape: Shape, rows: list[Row], finder: ImageFinder, options: TableOptions) -> list[int]:
    """Find the column whose cells name the most images. Several are returned if nothing tells them apart."""
    header = shape.header
    if options.image_column:
        return [column_named(file, header, options.image_column)]
    tried = rows[:: max(1, len(rows) // ROWS_TRIED)]
    cells = [{row.cells[column] for row in tried} - {""} for column in range(len(header))]
    usual = text.usual_columns(header)
    if "path" in usual and any(map(finder.at_path, cells[usual["path"]])):
        return [usual["path"]]
    # Row numbers and numeric labels match files such as `7.jpg` by chance, so names with a suffix come first.
    with_suffix = [column for column, values in enumerate(cells) if any(map(is_image_name, values))]
    others = [column for column in range(len(cells)) if column != usual.get("label") and len(cells[column]) > 1]
    for columns, find in ((with_suffix, finder.at_path), (with_suffix, finder.anywhere), (others, finder.anywhere)):
        hits = {column: sum(1 for cell in cells[column] if find(cell)) for column in columns}
        if most := max(hits.values(), default=0):
            return _most_likely({column: count for column, count in hits.items() if 2 * count > most}, header, tried)
    return [usual["path"]] if "path" in usual else with_suffix[:1]


def _most_likely(hits: dict[int, int], header: list[str], rows: list[Row]) -> list[int]:
    """Choose among columns that all name images, by their headings and then by how many they name."""
    named = [column for column in hits if not _IMAGE_WORDS.isdisjoint(words_in(header[column]))]
    headed = [column for column in hits if header[column] and not header[column].startswith("Unnamed")]
    columns = named or headed or list(hits)
    most = max(hits[column] for column in columns)
    by_content = {tuple(row.cells[column] for row in rows): column for column in columns if hits[column] == most}
    return list(by_content.values())


def _is_aside(row: Row, image_column: int) -> bool:
    """Tell whether a row is a comment, or lists a file such as `.DS_Store`."""
    name = row.cells[image_column]
    is_comment = row.cells[0].startswith("#") and not is_image_name(name)
    return is_comment or is_clutter(name.replace("\\", "/").rpartition("/")[2])
