"""One table, opened: its rows, and the columns that hold the images, the splits and the groups."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from data_prep.errors import DataError
from data_prep.names import SPLIT_NAMES, is_clutter, is_image_name, some_of, split_in_words, words_in
from data_prep.sources.tables import text
from data_prep.sources.tables.finder import ImageFinder
from data_prep.sources.tables.options import TableOptions, column_named, columns_named
from data_prep.sources.tables.text import Row, Shape

ROWS_TRIED = 200
_IMAGE_WORDS = {"image", "img", "file", "filename", "filenames", "path", "photo", "picture"}
_NAME_THE_COLUMN = "It needs a header row with `path` and `label` columns, or --image-column and --label-column."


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

    @property
    def header(self) -> list[str]:
        return self.shape.header

    @property
    def image_column(self) -> int:
        return self.image_columns[0]

    @property
    def has_usual_header(self) -> bool:
        return {"path", "label"} <= text.usual_columns(self.header).keys()

    def column(self, role: str, asked: str | None) -> int | None:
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
        column = self.column("label", None)
        return [] if column is None else [column]

    def values(self, column: int) -> list[str]:
        """List a column's cells in the rows that name an image."""
        return [row.cells[column] for row in self.rows if row.cells[self.image_column]]

    def headings(self, columns: list[int]) -> str:
        return some_of([self.header[column] for column in columns], most=12)

    @cached_property
    def split_column(self) -> int | None:
        column = self.column("split", self.options.split_column)
        if column is not None:
            return column
        label_columns = self.named_label_columns
        for column in range(len(self.header)):
            first_is_a_split = bool(self.rows) and self.rows[0].cells[column].lower() in SPLIT_NAMES
            if first_is_a_split and column not in label_columns:
                splits = {SPLIT_NAMES.get(value.lower()) for value in self.values(column)}
                if len(splits - {None}) > 1 and (None not in splits or len(splits) > 2):
                    return column
        return None

    @cached_property
    def group_column(self) -> int | None:
        return self.column("group", self.options.group_column)

    def split_of(self, row: Row) -> str | None:
        return self.split if self.split_column is None else SPLIT_NAMES.get(row.cells[self.split_column].lower())

    @cached_property
    def paths(self) -> list[str]:
        """Each row's name for its image, taken as a path."""
        return [self.finder.path_of(row.cells[self.image_column]) for row in self.rows]

    @cached_property
    def images(self) -> list[list[str]]:
        """For each row, the images that it may mean: usually one, and none if the image is missing."""
        names = [row.cells[self.image_column] for row in self.rows]
        found = [[path] if os.path.isfile(path) else [] for path in self.paths]
        # Where most names are paths, a missing image must not be replaced by its namesake in another folder.
        search = self.finder.near_path if 2 * sum(map(len, found)) > len(found) else self.finder.anywhere
        found = [images or (search(name) if name else []) for name, images in zip(names, found, strict=True)]
        if all(len(images) < 2 for images in found):
            return found
        homes = {os.path.dirname(images[0]) for images in found if len(images) == 1}
        return [self._narrowed(images, row, homes) for images, row in zip(found, self.rows, strict=True)]

    def _narrowed(self, images: list[str], row: Row, homes: set[str]) -> list[str]:
        """Choose among namesakes by the row's split, its other cells, and where the table's other images lie."""
        if len(images) < 2:
            return images
        others = [cell for column, cell in enumerate(row.cells) if column != self.image_column]
        split = self.split_of(row) or split_in_words(self.file.stem)
        images = self.finder.narrowed(images, split, [self.file.stem, *others])
        return [image for image in images if os.path.dirname(image) in homes] or images

    def require_one_image_column(self) -> None:
        if len(self.image_columns) > 1:
            raise DataError(
                f"{self.file} has several columns that name images: {self.headings(self.image_columns)}. "
                f"{_NAME_THE_COLUMN} To train on masks, give their folder with --layout masks."
            )


def open_table(file: Path, finder: ImageFinder, options: TableOptions) -> Table:
    start = text.start_of(file)
    shape = (
        text.usual_shape(start)
        or text.shape_by_values(start, lambda cell: is_image_name(cell) and bool(finder.at_path(cell)))
        or text.shape_by_values(start, lambda cell: bool(finder.anywhere(cell)))
        or text.shape_by_values(start, is_image_name)
    )
    rows = text.read_rows(file, shape) if shape else []
    columns = _image_columns(file, shape, rows, finder, options) if shape else []
    if shape is None or not columns:
        first = start.strip().partition("\n")[0][:80]
        raise NoImagesError(
            f"{file} has no column that names images in {finder.base}; it starts with {first!r}. "
            f"{_NAME_THE_COLUMN} If the images lie elsewhere, pass --image-folder."
        )
    rows = [row for row in rows if not _is_aside(row, columns[0])]
    return Table(file, shape, rows, columns, finder, options)


def _image_columns(file: Path, shape: Shape, rows: list[Row], finder: ImageFinder, options: TableOptions) -> list[int]:
    """Find the column whose cells name the most images. Several are returned if nothing tells them apart."""
    if options.image_column:
        return [column_named(file, shape.header, options.image_column)]
    tried = rows[:: max(1, len(rows) // ROWS_TRIED)]
    cells = [{row.cells[column] for row in tried} - {""} for column in range(len(shape.header))]
    usual = text.usual_columns(shape.header)

    def hits(column: int, find: Callable[[str], list[str]]) -> int:
        return sum(1 for cell in cells[column] if find(cell))

    if "path" in usual and hits(usual["path"], finder.at_path):
        return [usual["path"]]
    # Row numbers and numeric labels match files such as `7.jpg` by chance, so names with a suffix come first.
    with_suffix = [column for column, values in enumerate(cells) if any(map(is_image_name, values))]
    others = [column for column in range(len(cells)) if column != usual.get("label") and len(cells[column]) > 1]
    for columns, find in ((with_suffix, finder.at_path), (with_suffix, finder.anywhere), (others, finder.anywhere)):
        counts = {column: hits(column, find) for column in columns}
        if most := max(counts.values(), default=0):
            best = [column for column in columns if 2 * counts[column] > most]
            return _most_likely(best, counts, shape.header, tried)
    return [usual["path"]] if "path" in usual else with_suffix[:1]


def _most_likely(columns: list[int], hits: dict[int, int], header: list[str], rows: list[Row]) -> list[int]:
    """Choose among columns that all name images, by their headings and then by how many they name."""
    named = [column for column in columns if not _IMAGE_WORDS.isdisjoint(words_in(header[column]))]
    headed = [column for column in columns if header[column] and not header[column].startswith("Unnamed")]
    columns = named or headed or columns
    most = max(hits[column] for column in columns)
    by_content = {tuple(row.cells[column] for row in rows): column for column in columns if hits[column] == most}
    return list(by_content.values())


def _is_aside(row: Row, image_column: int) -> bool:
    """Tell whether a row is a comment, or lists a file such as `.DS_Store`."""
    name = row.cells[image_column]
    is_comment = row.cells[0].startswith("#") and not is_image_name(name)
    return is_comment or is_clutter(name.replace("\\", "/").rpartition("/")[2])
