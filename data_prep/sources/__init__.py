"""Readers for the layouts that users' data comes in, and the choice between them."""

import logging
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from data_prep.errors import DataError
from data_prep.files import Location
from data_prep.listing import Listing, entries
from data_prep.manifest import is_prepared
from data_prep.names import SPLIT_NAMES, some_of
from data_prep.selection import EVERYTHING, Selection
from data_prep.sources import (
    archives,
    choice,
    cifar,
    coco,
    digits,
    downloads,
    findings,
    folders,
    foreign_shards,
    idx,
    imagenet,
    other_tasks,
    parquet,
    tiny_imagenet,
)
from data_prep.sources.segmentation import coco_masks
from data_prep.sources.states import last_change as last_change
from data_prep.sources.states import signature as signature
from data_prep.sources.survey import Folder, Survey
from data_prep.sources.tables import discovery, reading, text
from data_prep.sources.tables.options import TableOptions
from data_prep.text import SAVE_AS_UTF_8, UNREADABLE

log = logging.getLogger(__name__)

NAMED = ("digits", *downloads.NAMES)
# These are known by files of their own, and are tried in this order. Each has `matches(path)` and `read(path, work)`.
LAYOUTS = {
    "cifar": cifar,
    "idx": idx,
    "tiny-imagenet": tiny_imagenet,
    "imagenet": imagenet,
    "coco": coco,
    "coco-masks": coco_masks,  # `coco` matches the same files first, so this one has to be asked for
    "webdataset": foreign_shards,
    "parquet": parquet,
}
# These could take almost any folder, so they are chosen from a survey of it. `unlabelled` has to be asked for.
OPEN_LAYOUTS = ("csv", "folders", *other_tasks.LAYOUTS, "unlabelled")
# These choose their own files, and so take a selection too. The other layouts of a survey see only what it keeps.
SELECTING = ("coco", "coco-masks", "webdataset", "parquet")
# The ImageNets account for their own files, as a task's own reader does. What these leave unread gets a warning.
CHECKED_FOR_LEFTOVERS = ("cifar", "idx", "coco", "coco-masks", "webdataset", "parquet", *OPEN_LAYOUTS)


@dataclass
class _Place:
    """Where the data lies, inside any archive and wrapper folders."""

    path: Path
    layout: str | None = None
    survey: Survey | None = None
    folder: Folder | None = None  # `path` in the survey
    unpacked: Path | None = None  # the folder that stands for the archive
    warnings: list[str] = field(default_factory=list)


def layout_names() -> list[str]:
    return [*LAYOUTS, *OPEN_LAYOUTS]


def add_layout(name: str, reader: Any) -> None:
    """Add a reader, to be tried before the others."""
    others = {key: value for key, value in LAYOUTS.items() if key != name}
    LAYOUTS.clear()
    LAYOUTS.update({name: reader} | others)


def resolve(source: str | Path) -> str:
    """Return a source as a data set's name, a URI, or an absolute path that exists. A local file wins over a name."""
    if str(source) in NAMED and not os.path.exists(source):
        return str(source)
    location = Location.of(source)
    if foreign_shards.is_pattern(location):
        if missing := next((shard for shard in foreign_shards.shards_at(location) if not shard.is_file()), None):
            raise DataError(f"{missing} does not exist; it is one of the shards of {location}")
        return location.uri
    if location.is_local and not location.path.exists():
        raise DataError(f"{location} does not exist (data sets known by name: {', '.join(NAMED)})")
    if not location.is_local and not (location.is_file() or (not location.is_http and location.children())):
        raise DataError(f"{location} does not exist, or is neither a prepared set nor WebDataset shards")
    if not location.is_file() and is_prepared(location):
        raise DataError(f"{location} is already a prepared set; use it as it is, or prepare from the original images")
    return location.uri


def read(
    source: str,
    work: Path,
    layout: str | None = None,
    table: TableOptions = TableOptions(),
    keep_downloads: bool = True,
    selection: Selection = EVERYTHING,
) -> Listing:
    """List a resolved source. `work` is scratch space that must last until the shards are written."""
    if layout is not None and layout not in layout_names():
        raise DataError(f"there is no layout {layout!r}; choose from {', '.join(layout_names())}")
    are_shards = source not in NAMED and _can_only_be_shards(Location.of(source))
    if are_shards and layout not in (None, "webdataset"):
        raise DataError(f"{source} can only be read as WebDataset shards, and not in the {layout} layout")
    if table != TableOptions():
        if layout not in (None, "csv", "parquet") or source in NAMED or are_shards:
            raise DataError(f"the options for a table's columns do not apply to {layout or source}")
        layout = layout or ("parquet" if source.lower().endswith(".parquet") else "csv")
    if selection and source in NAMED:
        raise DataError(f"--include and --exclude do not apply to {source}")
    if source == "digits":
        return digits.read(work)
    if are_shards:
        selection.root = foreign_shards.folder_of(Location.of(source)).uri
        listing = foreign_shards.read(Location.of(source), work, selection)
        findings.check_encodings(listing)
        listing.warnings += findings.about_classes(listing)
    else:
        path = downloads.fetch(source, None if keep_downloads else work) if source in NAMED else Path(source)
        listing = _read_local(source, _locate(path, work, layout, selection), work, table, selection)
    if selection:
        selection.require_effect(source)
        log.info("Left out %d file(s) by the include and exclude patterns", len(selection.left_out))
    return listing


def _can_only_be_shards(source: Location) -> bool:
    return not source.is_local or foreign_shards.is_pattern(source)


def _read_local(source: str, place: _Place, work: Path, table: TableOptions, selection: Selection) -> Listing:
    def as_given(message: str) -> str:
        """Speak of the archive, not of where it was unpacked."""
        return message.replace(str(place.unpacked), source) if place.unpacked else message

    if selection and place.layout in LAYOUTS and place.layout not in SELECTING:
        raise DataError(f"--include and --exclude do not apply to the {place.layout} layout")
    try:
        listing = _read_at(place, work, table, selection)
    except DataError as error:
        if selection and place.survey:  # a misspelt pattern is the likelier cause
            selection.require_effect(source)
        if UNREADABLE in str(error) and SAVE_AS_UTF_8 not in str(error):
            place.warnings.append(f"The file with the {UNREADABLE} {SAVE_AS_UTF_8}")
        error.args = (as_given("\n".join([str(error), *place.warnings])),)
        raise
    if listing.in_place and place.unpacked:
        raise DataError(f"{source} holds WebDataset shards, which are indexed where they lie; unpack it first")
    log.info("Reading %s in the %s layout", source, listing.layout)
    listing.warnings = list(dict.fromkeys([*place.warnings, *map(as_given, listing.warnings)]))
    return listing


def _read_at(place: _Place, work: Path, table: TableOptions, selection: Selection) -> Listing:
    if place.layout == "parquet":
        listing = parquet.read(place.path, work, table, selection)
    elif place.layout in SELECTING:
        listing = LAYOUTS[place.layout].read(place.path, work, selection)
    elif place.layout in LAYOUTS:
        listing = LAYOUTS[place.layout].read(place.path, work)
    elif place.survey is None or place.folder is None:
        if place.path.suffix.lower() in (".yaml", ".yml"):
            raise DataError(f"{place.path} is not a source; for YOLO's settings, give the folder that holds the images")
        if place.layout != "csv" and not (place.layout is None and text.is_table_file(place.path)):
            raise DataError(
                f"{place.path} is not a folder, an archive, or a CSV, Parquet or COCO file of labelled images"
            )
        listing = reading.read([discovery.open_file(place.path, table, selection)], str(place.path.parent))
    elif place.layout == "unlabelled":
        listing = folders.read_unlabelled(place.folder)
    elif place.layout in other_tasks.LAYOUTS:
        listing = other_tasks.read_as(place.layout, place.survey)
    else:
        listing = choice.read(place.survey, place.folder, place.layout, table)
    listing.layout = place.layout or listing.layout
    findings.check_encodings(listing)
    listing.warnings += findings.about_classes(listing)
    if listing.layout in CHECKED_FOR_LEFTOVERS and place.path.is_dir():
        listing.warnings += findings.about_leftovers(place.survey or Survey(place.path, selection), listing)
    return listing


def _locate(path: Path, work: Path, asked: str | None, selection: Selection) -> _Place:
    """Look through an archive and wrapper folders, until a layout's own files are met or the content branches."""
    place = _Place(path, asked)
    candidates = [name for name in LAYOUTS if asked in (None, name)]
    selection.root = str(path if path.is_dir() else coco.root_of(path))
    while True:
        if layout := next((name for name in candidates if _matches(name, place, selection)), None):
            place.layout = layout
            return place
        if archives.is_archive(place.path) and not place.unpacked:
            log.info("Unpacking %s", place.path)
            unpacked = archives.unpack(place.path, work)
            selection.root = str(unpacked.folder)
            place = _Place(
                unpacked.folder, asked, unpacked=unpacked.folder, warnings=place.warnings + unpacked.warnings
            )
            continue
        if not place.path.is_dir():
            return place
        place.survey = place.survey or Survey(place.path, selection)
        place.folder = place.folder or place.survey.root
        if asked == "unlabelled":
            return place
        if inner := _only_folder(place.folder):
            place.folder = inner
            place.path = Path(inner.path)
        elif not place.unpacked and (archive := _only_archive(place.folder)):
            place = _Place(archive, asked, warnings=_tables_beside(archive))
        else:
            return place


def _matches(layout: str, place: _Place, selection: Selection) -> bool:
    if layout == place.layout == "webdataset":  # it was asked for, so a tar is no archive, whatever it holds
        return bool(foreign_shards.shards_at(Location.of(place.path)))
    if layout in SELECTING:
        return LAYOUTS[layout].matches(place.path, selection)
    return LAYOUTS[layout].matches(place.path)


def _only_folder(folder: Folder) -> Folder | None:
    """Find the one folder that holds all of the data, unless that is a split or a class."""
    inside = folder.image_folders or folder.folders
    if len(inside) != 1 or inside[0].name.lower() in SPLIT_NAMES:
        return None
    is_flat = 2 * len(inside[0].images) > inside[0].image_count
    return inside[0] if not is_flat or coco.matches(Path(inside[0].path)) else None


def _only_archive(folder: Folder) -> Path | None:
    found = [Path(file) for file in folder.others if file.lower().endswith(archives.SUFFIXES) and os.path.isfile(file)]
    return found[0] if len(found) == 1 and not folder.folders and not folder.images else None


def _tables_beside(archive: Path) -> list[str]:
    """Return a warning if an archive has tables next to it, which cannot refer to its members."""
    names = [file.name for file in entries(archive.parent) if file.suffix.lower() in (".csv", ".tsv")]
    return [f"Did not use {some_of(names)}; if that labels the images, unpack {archive} beside it"] if names else []
