"""Readers for the layouts that users' data comes in, and the choice between them."""

import hashlib
import logging
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from data_prep.errors import DataError
from data_prep.files import Location
from data_prep.listing import Listing, entries, files_under, subfolders
from data_prep.manifest import is_prepared
from data_prep.names import SPLIT_NAMES, is_image_name
from data_prep.sources import (
    archives,
    cifar,
    coco,
    digits,
    downloads,
    folders,
    foreign_shards,
    idx,
    imagenet,
    parquet,
    table,
    tiny_imagenet,
    unlabelled,
)

log = logging.getLogger(__name__)

NAMED = ("digits", *downloads.NAMES)
# Tried in this order. Each has `matches(path)` and `read(path, work)`.
LAYOUTS = {
    "cifar": cifar,
    "idx": idx,
    "tiny-imagenet": tiny_imagenet,
    "imagenet": imagenet,
    "coco": coco,
    "webdataset": foreign_shards,
    "parquet": parquet,
    "csv": table,
    "folders": folders,
    "unlabelled": unlabelled,
}
ONLY_IF_ASKED = ("unlabelled",)  # it would take any folder, and drop its labels
MAX_NESTING = 8


def add_layout(name: str, reader: Any) -> None:
    """Add a reader, to be tried before the others: `folders` takes almost anything."""
    others = {key: value for key, value in LAYOUTS.items() if key != name}
    LAYOUTS.clear()
    LAYOUTS.update({name: reader} | others)


def resolve(source: str | Path) -> str:
    """Return a source as a data set's name, a URI, or an absolute path that exists. A local file wins over a name."""
    if str(source) in NAMED and not os.path.exists(source):
        return str(source)
    location = Location.of(source)
    if location.is_local and not location.path.exists():
        raise DataError(f"{location} does not exist (data sets known by name: {', '.join(NAMED)})")
    if not location.is_local and not (location.is_file() or (not location.is_http and location.children())):
        raise DataError(f"{location} does not exist, or is neither a prepared set nor WebDataset shards")
    if not location.is_file() and is_prepared(location):
        raise DataError(f"{location} is already a prepared set; use it as it is, or prepare from the original images")
    return location.uri


def read(source: str, work: Path, layout: str | None = None, keep_downloads: bool = True) -> Listing:
    """List a resolved source. `work` is scratch space that must last until the shards are written."""
    if layout is not None and layout not in LAYOUTS:
        raise DataError(f"there is no layout {layout!r}; choose from {', '.join(LAYOUTS)}")
    if source == "digits":
        return digits.read(work)
    if source not in NAMED and not Location.of(source).is_local:
        return foreign_shards.read(Location.of(source), work)
    path, layout = _locate(
        downloads.fetch(source, None if keep_downloads else work) if source in NAMED else Path(source), work, layout
    )
    log.info("Reading %s in the %s layout", source, layout)
    try:
        listing = LAYOUTS[layout].read(path, work)
    except DataError as error:  # speak of the archive, not of where it was unpacked
        unpacked = next((str(folder) for folder in (path, *path.parents) if folder.parent == work), None)
        raise DataError(str(error).replace(unpacked, source) if unpacked else str(error)) from error
    if listing.in_place and work in path.parents:
        raise DataError(f"{source} holds WebDataset shards, which are indexed where they lie; unpack it first")
    listing.layout = layout
    return listing


def _locate(path: Path, work: Path, asked: str | None) -> tuple[Path, str]:
    """Look through archives and wrapper folders until a layout fits."""
    has_unpacked = False
    candidates = [asked] if asked else [name for name in LAYOUTS if name not in ONLY_IF_ASKED]
    for _ in range(MAX_NESTING):
        if layout := next((name for name in candidates if LAYOUTS[name].matches(path)), None):
            return path, layout
        if archives.is_archive(path) and not has_unpacked:
            log.info("Unpacking %s", path)
            path = archives.unpack(path, work)
            has_unpacked = True
        elif path.is_dir() and (inner := _only_content(path, asked)):
            path = inner
        else:
            break
    if not path.is_dir() and asked not in ("csv", "parquet", "webdataset", "coco"):
        raise DataError(f"{path} is not a folder, an archive, or a CSV, Parquet or COCO file of labelled images")
    return path, asked or "folders"


def _only_content(folder: Path, asked: str | None) -> Path | None:
    """Find the table, archive or folder in `folder` that holds the data, if it is clear which."""
    content = entries(folder)
    if asked in (None, "csv"):
        tables = table.tables_in(folder)
        if len(tables) > 1:
            names = ", ".join(file.name for file in tables)
            raise DataError(f"{folder} has several tables ({names}); give one of them")
        if tables:
            return tables[0]
    inside = folders.image_folders(folder) or subfolders(folder) or list(filter(archives.is_archive, content))
    if len(inside) != 1 or inside[0].name.lower() in SPLIT_NAMES:
        return None
    return None if _is_class_folder(inside[0]) else inside[0]


def _is_class_folder(path: Path) -> bool:
    """Tell whether a folder holds images, and no table or COCO file that labels them."""
    if not path.is_dir():
        return False
    content = entries(path)
    has_images = any(is_image_name(file.name) for file in content)
    return has_images and not any(map(table.matches, content)) and not coco.matches(path)


def signature(source: str, out: Location) -> str:
    """Hash the names, sizes and times of the source's files. `out` is left out, in case it lies inside the source."""
    digest = hashlib.sha256(os.fsencode(source))
    for path, size, modified in _file_states(source, out):
        digest.update(os.fsencode(f"{path}\0{size}\0{modified}\n"))
    return digest.hexdigest()[:12]


def last_change(source: str, out: Location) -> int:
    """Return the time, in nanoseconds, at which a file of the source was last modified."""
    return max((modified for _, _, modified in _file_states(source, out)), default=0)


def _file_states(source: str, out: Location) -> Iterator[tuple[str, int, int]]:
    if source in NAMED:
        return
    if not (location := Location.of(source)).is_local:
        yield from ((shard.uri, shard.size() or 0, 0) for shard in foreign_shards.shards_at(location))
        return
    paths: Iterable[str] = files_under(source) if location.path.is_dir() else [source]
    if table.matches(location.path):
        paths = [source, *table.listed_files(location.path)]
    elif location.path.is_file() and coco.matches(location.path):
        paths = [source, *filter(is_image_name, files_under(coco.root_of(location.path)))]
    source_is_in_out = source.startswith(f"{out}/")
    for path in paths:
        is_own_output = path.startswith(f"{out}/") and not source_is_in_out
        if not is_own_output and os.path.exists(path):
            status = os.stat(path)
            yield path, status.st_size, status.st_mtime_ns
