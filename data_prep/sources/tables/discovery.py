"""Finding the tables in a source, and choosing those that make up the set."""

import json
import logging
import os
import re
from pathlib import Path

from data_prep.errors import DataError
from data_prep.listing import Listing
from data_prep.names import SPLIT_NAMES, is_image_name, some_of, split_in_words, stem_of, suffix_of, words_in
from data_prep.selection import EVERYTHING, Selection
from data_prep.sources.survey import MOST_FILES, Folder, Survey
from data_prep.sources.tables import entries, label_columns, lists, reading, text
from data_prep.sources.tables.class_names import lists_beside
from data_prep.sources.tables.finder import ImageFinder
from data_prep.sources.tables.options import TableOptions
from data_prep.sources.tables.table import NoImagesError, Table, open_table

log = logging.getLogger(__name__)

# A table in a folder with such a name lies beside its images' folder, and not above it.
_TABLE_FOLDERS = {"annotations", "annotation", "labels", "meta", "metadata", "splits", "lists", "csv", "tables"}


def open_file(file: Path, options: TableOptions, selection: Selection = EVERYTHING) -> Table:
    """Open a table that was given as the source."""
    above = file.parent.parent if file.parent.name.lower() in _TABLE_FOLDERS else file.parent
    return open_table(file, _finder(file, above, options, selection), options)


def files_named_in(file: Path) -> list[str]:
    """List the images that a table may refer to, whichever options it is read with, and its class lists."""
    try:
        table = open_file(file, TableOptions())
    except NoImagesError:
        return []
    if len(table.image_columns) > 1:
        return table.finder.scope.all_images
    labels = [{table.header[column]} if table.has_flags else table.distinct[column] for column in table.label_columns]
    has_numbers = any(re.fullmatch(r"[\d\W]+", "".join(written)) for written in labels)
    return [image for images in table.images for image in images] + (lists_beside(file) if has_numbers else [])


class FoundTables:
    """The tables under a folder that name its images."""

    def __init__(self, survey: Survey, options: TableOptions) -> None:
        self.survey = survey
        self.all: list[Table] = []
        self.errors: dict[Path, str] = {}  # why other files that look like tables were not taken
        for file, scope in _table_files(survey.root, survey.root):
            self._open(file, _finder(file, scope, options, survey.selection), options)
        self.labelled = list(filter(_has_labels, self.all))
        self.files = {str(file) for file in (*self.errors, *(table.file for table in self.all))}

    def account_for(self, listing: Listing) -> Listing:
        """Count the tables as explained, with a warning about those that could not be opened."""
        if names := [self.survey.name_of(file) for file in self.errors if str(file) not in listing.explained]:
            listing.warnings.append(f"Did not use {some_of(names)}; give such a table as the source to see why")
        listing.explained |= self.files
        return listing

    def reasons(self) -> list[str]:
        """Say why each table is not read."""
        return [*map(_why_not_read, self.all[:3]), *list(self.errors.values())[:3]]

    def to_read(self) -> list[Table]:
        """Choose the tables that make up the set: one, or one for each split or folder."""
        if not self.labelled:
            raise DataError([*self.reasons(), f"{self.survey.root.path} has no table that names its images"][0])
        _share_flag_columns(self.labelled)
        # Beside a table with a `label` column, the `age` and `sex` of an unlabelled test table are not labels.
        named = [table for table in self.labelled if names_its_labels(table)]
        flagged = [table for table in self.labelled if table.has_flags and not (named and table.split == "test")]
        tables = [table for table in self.labelled if table in named + flagged] or self.labelled
        if {"train"} < {table.split for table in tables} - {None}:
            tables = [table for table in tables if table.split]  # and not the table that they were cut from
        tables = [table for table in tables if not _has_placeholders(table, tables)]
        tables = [table for table in tables if table.split or not _lists_classes(table)] or tables
        first_in: dict[tuple[Path, str], Table] = {}
        for table in tables:
            first = first_in.setdefault((table.file.parent, table.split or "train"), table)
            if first is not table:
                _require_the_same(first, table, self.survey)
                self.all.remove(table)
        tables = list(first_in.values())
        if len(tables) == 1:
            tables[0].split = None
        return tables

    def _open(self, file: Path, finder: ImageFinder, options: TableOptions) -> None:
        try:
            table = open_table(file, finder, options)
            if not table.has_usual_header and not _lists_images(table):
                raise NoImagesError(f"few rows of {file} name an image; if they lie elsewhere, pass --image-folder")
        except (DataError, PermissionError) as error:
            if suffix_of(file.name) != ".txt" or not isinstance(error, NoImagesError):  # it may well be prose
                self.errors[file] = str(error)
            return
        table.split = _split_of(file, self.survey)
        self.all.append(table)


def names_its_labels(table: Table) -> bool:
    """Tell whether an option, a heading or the lack of a header shows which column holds the labels."""
    is_worded = any(label_columns.speaks_of_labels(table.header[column]) for column in table.label_columns)
    return bool(table.named_label_columns) or is_worded or not table.shape.has_header


def _share_flag_columns(tables: list[Table]) -> None:
    """A short table may fill only one of the others' 0/1 columns, which then looks like a column of classes."""
    marked = {table.header[column] for table in tables if table.has_flags for column in table.label_columns}
    for table in tables:
        if not table.has_flags and table.header[table.label_columns[0]] in marked:
            table.label_columns = [column for column, heading in enumerate(table.header) if heading in marked]
            table.has_flags = True


def _why_not_read(table: Table) -> str:
    try:
        entries.labels_in(table)
    except DataError as error:
        return str(error)
    return f"{table.file} names images; if it has their labels, give it as the source"


def _require_the_same(first: Table, second: Table, survey: Survey) -> None:
    """Refuse two tables for one split and folder, unless they are forms of one labelling."""
    both = f"{first.file.parent} has several tables ({first.file.name}, {second.file.name}); give one of them"
    try:
        one, other = _statements(first, survey.root.path), _statements(second, survey.root.path)
    except DataError as error:
        raise DataError(f"{both}\n  - {error}") from None
    if differing := sorted(path for path in one.keys() | other.keys() if one.get(path) != other.get(path)):
        path = differing[0]
        raise DataError(
            f"{both}\n  - they disagree on {len(differing)} image(s): {survey.name_of(path)} has "
            f"{one.get(path, 'no row')} in {first.file.name}, and {other.get(path, 'no row')} in {second.file.name}"
        )
    log.info("%s and %s agree, so only the first is used", first.file.name, second.file.name)


def _statements(table: Table, root: str) -> dict[str, str]:
    """Put into words all that a table says about each image."""
    listing = reading.read([table], root)
    statements = {}
    for item in listing.items:
        numbers = json.loads(item.annotation) if item.annotation else [item.label]
        labels = " + ".join(repr(listing.classes[number]) for number in numbers) or "no label"
        split = f" with the split {item.split}" if item.split else ""
        statements[item.path] = labels + split + (f" with the group {item.group!r}" if item.group else "")
    return statements


def _has_placeholders(table: Table, tables: list[Table]) -> bool:
    """Tell whether a test table gives every image one label, such as -1, that no other table has."""
    labels = table.distinct[table.label_columns[0]]
    others = [other.distinct[other.label_columns[0]] for other in tables if other.split != "test"]
    has_one = table.split == "test" and len(table.label_columns) == 1 and len(labels) <= 1
    return has_one and bool(others) and all(map(labels.isdisjoint, others))


def _has_labels(table: Table) -> bool:
    """Tell a table of labels from a list of images, a list of classes and a competition's sample submission."""
    try:
        columns = table.label_columns
    except DataError:  # it lacks a column that an option names
        return False
    if not columns or "submission" in words_in(table.file.stem):
        return False
    labels = table.distinct[columns[0]]
    if len(columns) > 1 or table.named_label_columns:
        return len(columns) > 1 or any(labels) or not table.rows
    are_unique = len(labels) == len(table.named_rows) > label_columns.FEW_ROWS  # as checksums are
    return not _lists_classes(table) and not (are_unique and not table.shape.has_header)


def _lists_classes(table: Table) -> bool:
    """Tell whether a table gives each of some numbers a name. Its numbers match files such as `1.jpg` by chance."""
    labels = table.distinct[table.label_columns[0]]
    are_numbers = all(map(str.isdecimal, table.distinct[table.image_column]))
    return len(labels) == len(table.named_rows) and are_numbers and not lists.punctuated_list(sorted(labels))


def _finder(file: Path, scope: Folder | Path, options: TableOptions, selection: Selection) -> ImageFinder:
    if options.image_folder is None:
        return ImageFinder(str(file.parent), scope, selection)
    places = (os.path.abspath(file.parent / options.image_folder), os.path.abspath(options.image_folder))
    folder = next(filter(os.path.isdir, places), None)
    if folder is None:
        raise DataError(f"--image-folder: there is no folder {places[0]}")
    return ImageFinder(folder, Path(folder), selection)


def _table_files(folder: Folder, scope: Folder) -> list[tuple[Path, Folder]]:
    """List the files that may be tables, each with the nearest folder around it that has images."""
    if folder.image_count and folder.name.lower() not in _TABLE_FOLDERS:
        scope = folder
    found = []
    for suffix in text.SUFFIXES:
        files = [file for file in folder.others if file.lower().endswith(suffix)]
        for file in filter(os.path.isfile, files if len(files) <= MOST_FILES else []):
            if suffix != ".txt" or not scope.images_named(stem_of(file)):  # such a file describes its image
                found.append((Path(file), scope))
    for inner in folder.folders:
        found += _table_files(inner, scope)
    return found


def _lists_images(table: Table) -> bool:
    """Tell a table from prose that mentions an image, and from numbers that match file names by chance."""
    found = sum(map(bool, table.images))
    long_rows = (row for row in table.rows if any(row.cells[len(table.header) :]))
    if suffix_of(table.file.name) == ".txt" and (long_row := next(long_rows, None)):
        if found == len(table.rows) and is_image_name(long_row.cells[table.image_column]):
            raise DataError(f"{table.file}, line {long_row.line} has more cells than others; save it as a CSV table")
        return False
    return 2 * found > len(table.rows) or (found > 1 and any(map(is_image_name, table.distinct[table.image_column])))


def _split_of(file: Path, survey: Survey) -> str | None:
    """Find the split that a table's own name gives, or else the name of a folder around it."""
    *folders, _ = Path(survey.name_of(file)).parts
    # `train_test_split.csv` and `train_val.csv` are about several splits.
    if len({SPLIT_NAMES[word] for word in words_in(file.stem) if word in SPLIT_NAMES}) > 1:
        return None
    return next(filter(None, map(split_in_words, [file.stem, *reversed(folders)])), None)
