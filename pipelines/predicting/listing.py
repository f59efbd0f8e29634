"""Finding the images in whatever `predict` is given. Labels play no part, and no image is decoded.

This finds the sources, which are the image files and whatever holds images. `entries.py` lists what each one holds.
"""

import hashlib
import logging
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from data_prep import sources
from data_prep.files import Location, Stamp
from data_prep.listing import files_under
from data_prep.logins import take_login
from data_prep.manifest import MANIFEST, Manifest, is_prepared
from data_prep.names import arrays_are_images, is_clutter, printable, suffix_of
from data_prep.sources import archives, cifar, coco, foreign_shards, idx
from data_prep.sources.survey import IMAGE_SUFFIXES, TEXT_SUFFIXES
from data_prep.sources.tables import discovery, text
from data_prep.sources.tables.options import TableOptions
from pipelines.runtime.errors import UsageError
from pipelines.runtime.locations import input_text
from pipelines.runtime.storage.outputs import is_own_output

log = logging.getLogger(__name__)

PLAN = "_plan"  # in a folder of predictions; readers of Parquet skip the names that start with an underscore
RECORD = f"{PLAN}/prediction.json"
HEAD_BYTES = 16
_DRAWING = re.compile(r"(.*?)(\.[0-9a-f]{6})?\.(mask\.png|overlay\.jpg|objects\.jpg|heat\.png)", re.DOTALL)
_IMAGE_START = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|II[*+]\0|MM\0[*+]|BM....\0{4}|P[1-6]\s+[#\d]|....ftyp(avif|heic)",
    re.DOTALL,
)


class Kind(StrEnum):
    IMAGE = "image"
    ARCHIVE = "archive"  # WebDataset shards included
    PARQUET = "parquet"
    PREPARED = "prepared"
    DATASET = "dataset"  # in a layout of its own, such as CIFAR's


class Source(NamedTuple):
    name: str  # as the user knows it
    uri: str
    kind: Kind
    stamp: str  # changes with the content, and stays when the source is moved
    digest: str = ""  # of a local file that has been planned; it also stays when a copy gets a new time


def find_sources(texts: list[str]) -> dict[Source, str]:
    """List the sources that IMAGE arguments name, once each, with the place of the argument that named it."""
    found: dict[str, tuple[Source, str]] = {}
    for given in (one for typed in texts for one in _expanded(input_text(take_login(typed)))):
        is_named = given in sources.NAMED and not os.path.exists(given)
        place = given if is_named else Location.of(given).uri
        own = [Source(given, given, Kind.DATASET, given)] if is_named else _sources_at(given)
        for source in own:
            found.setdefault(source.uri, (source, place))
    return dict(found.values())


def image_files(texts: list[str]) -> list[str]:
    """List the files for a command that takes only image files, and folders of them."""
    found = find_sources(texts)
    places = {place for source, place in found.items() if source.kind is Kind.IMAGE}
    if other := next((place for place in found.values() if place not in places), None):
        raise UsageError(f"there are no image files under {other}; unpack an archive first")
    return [source.uri for source in found if source.kind is Kind.IMAGE]


def kind_of(name: str, read_head: Callable[[], bytes]) -> Kind | None:
    """Tell what a file is by its name, so that a damaged image is reported, or else by its first bytes."""
    name = name.lower()
    if name.endswith(IMAGE_SUFFIXES):
        return Kind.IMAGE
    if name.endswith(archives.SUFFIXES):
        return Kind.ARCHIVE
    if name.endswith(".parquet"):
        return Kind.PARQUET
    is_label = name.endswith((*TEXT_SUFFIXES, ".cls"))
    return Kind.IMAGE if not is_label and _IMAGE_START.match(read_head()) else None


def in_folder(folder: Location, shown: str) -> Iterator[Source]:
    """List the sources under a folder, with `shown` before their names. What `predict` has written is left out."""
    stamps = _stamps_under(folder)
    wholes = [name.removesuffix(RECORD) for name in stamps if f"/{name}".endswith(f"/{RECORD}")]
    for name in stamps:
        if os.path.basename(name) == MANIFEST and is_prepared((folder / name).parent):
            wholes.append(name.removesuffix(MANIFEST))
            yield _prepared(shown + wholes[-1], (folder / name).parent)
    inside = tuple(wholes)
    kinds = {name: _kind_of_file(folder / name) for name in stamps if not name.startswith(inside)}

    images = [name for name, kind in kinds.items() if kind is Kind.IMAGE]
    left_out = {name for name in images if _is_a_drawing(folder / name)}
    if left_out:
        log.info("Passed over %d drawing(s) of an earlier `predict` in %s", len(left_out), shown)
    left_out |= _arrays_of_labels(folder, [name for name in images if name not in left_out])
    for name, kind in kinds.items():
        if kind and name not in left_out:
            yield Source(printable(shown + name), (folder / name).uri, kind, _as_text(name, stamps[name]))

    for name in dict.fromkeys(os.path.dirname(name) for name, kind in kinds.items() if not kind and folder.is_local):
        if cifar.matches(path := folder.path / name) or idx.matches(path):
            yield _dataset(shown + name, Location.of(path))


def _is_a_drawing(file: Location) -> bool:
    """A drawing's name begins with the whole name of its image, suffix and all. Without one, its receipt tells."""
    found = _DRAWING.fullmatch(file.name)
    return found is not None and (found[1].lower().endswith(IMAGE_SUFFIXES) or is_own_output(file))


def _arrays_of_labels(folder: Location, images: list[str]) -> set[str]:
    arrays = {name for name in images if suffix_of(name) == ".npy"}
    if folder.is_local:
        are_images = arrays_are_images([(folder / name).uri for name in images])
    else:
        are_images = 3 * len(arrays) >= len(images)
    if are_images or not arrays:
        return set()
    log.warning("Took %d .npy file(s) for labels, such as %s; name them if they are images", len(arrays), min(arrays))
    return arrays


def _expanded(given: str) -> list[str]:
    """Turn a pattern such as `train-{000..099}.tar` into its shards."""
    location = Location.of(given)
    if not foreign_shards.is_pattern(location):
        return [given]
    is_relative = location.is_local and not given.startswith(("/", "~"))
    return [os.path.relpath(shard.uri) if is_relative else shard.uri for shard in foreign_shards.shards_at(location)]


def _sources_at(given: str) -> list[Source]:
    location = Location.of(given)
    if location.is_local and not location.path.exists():
        raise UsageError(f"{given} does not exist")
    if _is_a_file(location):
        return _of_a_file(given, location)
    if is_prepared(location):
        return [_prepared(given, location)]
    if found := list(in_folder(location, f"{given.rstrip('/')}/")):
        return found
    raise UsageError(f"there are no images under {given}")


def _is_a_file(location: Location) -> bool:
    if location.is_local:
        return not location.path.is_dir()
    # A web server may also answer for the folder of a prepared set.
    return (location.name.lower().endswith(IMAGE_SUFFIXES) or not is_prepared(location)) and location.is_file()


def _of_a_file(given: str, file: Location) -> list[Source]:
    kind = _kind_of_file(file)
    if kind is None and file.is_local:
        if idx.matches(file.path):
            return [Source(printable(given), file.uri, Kind.DATASET, _stamp_of(file))]
        if named := _images_named_in(file.path):
            return [
                Source(printable(name), path, Kind.IMAGE, _stamp_of(Location(path))) for path, name in named.items()
            ]
    return [Source(printable(given), file.uri, kind or Kind.IMAGE, _stamp_of(file))]


def _images_named_in(file: Path) -> dict[str, str]:
    """Map the path of each image in a table or a COCO file to its name there. It needs no label."""
    if text.is_table_file(file):
        table = discovery.open_file(file, TableOptions())
        named = (path for written, found in zip(table.paths, table.images, strict=True) for path in found or [written])
        return {path: path.removeprefix(f"{file.parent}/") for path in named if not os.path.isdir(path)}
    if not coco.matches(file):
        return {}
    with tempfile.TemporaryDirectory(prefix="couplformer-") as scratch:
        return {item.path: item.name for item in coco.read(file, Path(scratch)).items}


def _stamps_under(folder: Location) -> dict[str, Stamp | None]:
    if folder.is_local:
        return {file.removeprefix(folder.uri).lstrip("/"): Location(file).stamp() for file in files_under(folder.uri)}
    stamps = folder.remote_stamps()
    return {name: stamps[name] for name in sorted(stamps) if not any(map(is_clutter, name.split("/")))}


def _kind_of_file(file: Location) -> Kind | None:
    def read_head() -> bytes:
        is_readable = not file.is_local or (os.path.isfile(file.uri) and os.access(file.uri, os.R_OK))
        return file.read_range(0, HEAD_BYTES) if is_readable else b""

    return kind_of(file.name, read_head)


def _stamp_of(file: Location) -> str:
    stamp = file.stamp()
    return _as_text(file.name, stamp) + (stamp.version if stamp and file.is_http else "")


def _as_text(name: str, stamp: Stamp | None) -> str:
    """The file's own name helps to recognise it after a move. A store's listing gives no versions."""
    return printable(f"{os.path.basename(name)} {stamp and stamp[:2]}")


def _prepared(name: str, folder: Location) -> Source:
    return Source(printable(name.rstrip("/:")), folder.uri, Kind.PREPARED, Manifest.read(folder).index_sha256)


def _dataset(name: str, folder: Location) -> Source:
    stamps = " ".join(_stamp_of(folder / child) for child in folder.children())
    return Source(printable(name.rstrip("/:")), folder.uri, Kind.DATASET, hashlib.sha256(stamps.encode()).hexdigest())
