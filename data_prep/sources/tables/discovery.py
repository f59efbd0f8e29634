"""Finding the tables in a source, and where each one's images may lie."""

import os
from pathlib import Path

from data_prep.errors import DataError
from data_prep.names import SPLIT_NAMES, is_image_name, some_of, split_in_words, stem_of, suffix_of, words_in
from data_prep.sources.survey import Folder, Survey
from data_prep.sources.tables import label_columns, lists, rivals, text
from data_prep.sources.tables.finder import ImageFinder
from data_prep.sources.tables.options import TableOptions
from data_prep.sources.tables.table import NoImagesError, Table, open_table

MOST_FILES = 30  # more text files than this in a folder describe one image each
# A table in a folder with such a name lies beside its images' folder, and not above it.
_TABLE_FOLDERS = {"annotations", "annotation", "labels", "meta", "metadata", "splits", "lists", "csv", "tables"}


def open_file(file: Path, options: TableOptions) -> Table:
    """Open a table that was given as the source."""
    above = file.parent.parent if file.parent.name.lower() in _TABLE_FOLDERS else file.parent
    return open_table(file, _finder(file, above, options), options)


def files_named_in(file: Path) -> list[str]:
    """List the images that a table may refer to, whichever options it is read with."""
    try:
        table = open_file(file, TableOptions())
    except NoImagesError:
        return []
    if len(table.image_columns) > 1:
        return table.finder.scope.all_images
    return [image for images in table.images for image in images]


class FoundTables:
    """The tables under a folder that name its images."""

    def __init__(self, survey: Survey, options: TableOptions) -> None:
        self.survey = survey
        self.all: list[Table] = []
        self.errors: list[DataError] = []  # why other files that look like tables were not taken
        self._unread: list[Path] = []
        self._copies: list[Table] = []  # they say the same as a table that is read
        for file, scope in _table_files(survey.root, survey.root):
            self._open(file, _finder(file, scope, options), options)
        self.labelled = list(filter(_has_labels, self.all))

    def files(self) -> set[str]:
        return {str(file) for file in (*self._unread, *(table.file for table in self.all + self._copies))}

    def warnings(self) -> list[str]:
        names = [self.survey.name_of(file) for file in self._unread]
        return [f"Did not use {some_of(names)}; give such a table as the source to see why"] if names else []

    def to_read(self) -> list[Table]:
        """Choose the tables that make up the set: one, or one for each split or folder."""
        if not self.labelled:
            reasons = [*map(self.why_not_read, self.all), *map(str, self.errors)]
            raise DataError(reasons[0] if reasons else f"{self.survey.root.path} has no table that names its images")
        # Beside a table with a `label` column, the `age` of an unlabelled test table is not a label.
        guessed = [table for table in self.labelled if label_columns.is_guessed(table)]
        tables = [table for table in self.labelled if table not in guessed] or guessed
        tables += rivals.other_forms(tables, guessed, self.survey.root.path)
        if {"train"} < {table.split for table in tables} - {None}:
            tables = [table for table in tables if table.split]  # and not the table that they were cut from
        tables = [table for table in tables if not _has_placeholders(table, tables)]
        tables = [table for table in tables if table.split or not _lists_classes(table)] or tables
        self._copies = rivals.copies_among(tables, self.survey.root.path)
        tables = [table for table in tables if table not in self._copies]
        self.all = [table for table in self.all if table not in self._copies]
        if len(tables) == 1:
            tables[0].split = None
        return tables

    def why_not_read(self, table: Table) -> str:
        try:
            table.require_one_image_column()
            label_columns.labels_in(table, label_columns.chosen(table))
        except DataError as error:
            return str(error)
        return f"{table.file} names images; if it has their labels, give it as the source"

    def _open(self, file: Path, finder: ImageFinder, options: TableOptions) -> None:
        is_text = suffix_of(file.name) == ".txt"  # it may well be prose
        try:
            table = open_table(file, finder, options)
            if not table.has_usual_header and not _lists_images(table):
                raise NoImagesError(
                    f"few rows of {file} name an image; if the images lie elsewhere, pass --image-folder"
                )
        except (DataError, PermissionError) as error:
            if not is_text or not isinstance(error, NoImagesError):
                self.errors.append(DataError(str(error)))
                self._unread.append(file)
            return
        table.split = _split_of(file, self.survey)
        self.all.append(table)


def _has_placeholders(table: Table, tables: list[Table]) -> bool:
    """Tell whether a test table gives every image one label, such as -1, that no other table has."""

    def labels(one: Table) -> set[str]:
        return set(one.values(label_columns.candidates(one)[0]))

    if table.split != "test" or len(labels(table)) > 1 or all(other.split == "test" for other in tables):
        return False
    is_one_column = len(label_columns.candidates(table)) == 1
    return is_one_column and all(labels(table).isdisjoint(labels(other)) for other in tables if other.split != "test")


def _has_labels(table: Table) -> bool:
    """Tell a table of labels from a list of images, a list of classes and a competition's sample submission."""
    try:
        columns = label_columns.candidates(table)
    except DataError:  # it lacks a column that an option names
        return False
    if not columns or "submission" in words_in(table.file.stem):
        return False
    labels = table.values(columns[0])
    if table.rows and not any(labels) and len(columns) == 1:
        return False
    if table.named_label_columns or len(columns) > 1:
        return True
    are_unique = len(set(labels)) == len(labels) > label_columns.FEW_ROWS  # as checksums are
    return not _lists_classes(table) and not (are_unique and not table.shape.has_header)


def _lists_classes(table: Table) -> bool:
    """Tell whether a table gives each of some numbers a name. Its numbers match files such as `1.jpg` by chance."""
    labels = table.values(label_columns.candidates(table)[0])
    are_numbers = all(name.isdecimal() for name in table.values(table.image_column))
    return len(set(labels)) == len(labels) and are_numbers and lists.separator_among(set(labels)) != lists.PUNCTUATION


def _finder(file: Path, scope: Folder | Path, options: TableOptions) -> ImageFinder:
    if options.image_folder is None:
        return ImageFinder(str(file.parent), scope)
    places = (os.path.abspath(file.parent / options.image_folder), os.path.abspath(options.image_folder))
    folder = next(filter(os.path.isdir, places), None)
    if folder is None:
        raise DataError(f"--image-folder: there is no folder {places[0]}")
    return ImageFinder(folder, Path(folder))


def _table_files(folder: Folder, scope: Folder) -> list[tuple[Path, Folder]]:
    """List the files that may be tables, each with the nearest folder around it that has images."""
    if folder.image_count and folder.name.lower() not in _TABLE_FOLDERS:
        scope = folder
    found = []
    for suffix in text.SUFFIXES:
        files = [file for file in folder.others if file.lower().endswith(suffix)]
        if len(files) <= MOST_FILES:
            found += [(Path(file), scope) for file in files if os.path.isfile(file) and not _is_sidecar(file, scope)]
    for inner in folder.folders:
        found += _table_files(inner, scope)
    return found


def _is_sidecar(file: str, scope: Folder) -> bool:
    return suffix_of(file) == ".txt" and bool(scope.images_named(stem_of(file)))


def _lists_images(table: Table) -> bool:
    """Tell a table from prose that mentions an image, and from numbers that match file names by chance."""
    found = sum(map(bool, table.images))
    if suffix_of(table.file.name) == ".txt" and any(any(row.cells[len(table.header) :]) for row in table.rows):
        return False
    has_suffixes = any(map(is_image_name, table.values(table.image_column)))
    return 2 * found > len(table.rows) or (has_suffixes and found > 1)


def _split_of(file: Path, survey: Survey) -> str | None:
    """Find the split that a table's own name gives, or else the name of a folder around it."""
    *folders, _ = Path(survey.name_of(file)).parts
    # `train_test_split.csv` and `train_val.csv` are about several splits.
    if len({SPLIT_NAMES[word] for word in words_in(file.stem) if word in SPLIT_NAMES}) > 1:
        return None
    return next(filter(None, map(split_in_words, [file.stem, *reversed(folders)])), None)
