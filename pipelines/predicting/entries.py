"""Where the bytes of each of a source's images lie, and the name that its answer goes under."""

import io
import logging
import os
import posixpath
import tarfile
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from PIL import Image

from data_prep import sources
from data_prep.dataset import PreparedSet
from data_prep.errors import DataError
from data_prep.files import Location
from data_prep.listing import Item
from data_prep.manifest import MANIFEST
from data_prep.names import is_clutter, printable
from data_prep.reader import ShardReader
from data_prep.sources import archives, parquet
from pipelines.predicting.listing import HEAD_BYTES, Kind, Source, in_folder, kind_of

log = logging.getLogger(__name__)

MOST_NESTED_ARCHIVES = 3


class Entry(NamedTuple):
    name: str
    path: str
    offset: int = 0
    size: int | None = None  # None for a whole file
    crc32: int | None = None  # in a prepared set
    original_size: tuple[int, int] | None = None  # the width and height of an image that `prepare` has shrunk
    content: bytes | None = None  # instead of a path, for an image that no file holds


class Lister:
    """Lists sources' images, and gives no name twice.

    A name is the source's, a colon and the member's. A data set that `is_alone` in the output keeps its own names.
    """

    def __init__(self, split: str | None, with_sizes: bool, is_alone: bool, taken: Counter[str]) -> None:
        self.split = split
        self.with_sizes = with_sizes
        self.is_alone = is_alone
        self.taken = taken

    def entries(self, source: Source, scratch: Path) -> Iterator[Entry]:
        """`scratch` takes what has to be unpacked, so it must last until the entries have been read."""
        keeps_names = self.is_alone and source.kind is not Kind.ARCHIVE
        for entry in self._listed(source, "" if keeps_names else f"{source.name}:", scratch, 0):
            name = entry.name
            while self.taken[name]:
                self.taken[entry.name] += 1
                name = f"{entry.name} ({self.taken[entry.name]})"
            self.taken[name] += 1
            yield entry._replace(name=name)

    def _listed(self, source: Source, prefix: str, scratch: Path, depth: int) -> Iterator[Entry]:
        if source.kind is Kind.IMAGE:
            yield Entry(source.name, source.uri)
        elif source.kind is Kind.PREPARED:
            yield from self._of_a_prepared_set(source.uri, prefix)
        elif source.kind is Kind.ARCHIVE:
            yield from self._of_an_archive(source, Path(tempfile.mkdtemp(dir=scratch)), depth)
        else:
            if source.kind is Kind.PARQUET:  # its rows are named after the file already
                prefix = prefix.removesuffix(f"{printable(Location(source.uri).name)}:")
            for item in _items(source, Path(tempfile.mkdtemp(dir=scratch))):
                yield _of_an_item(item, prefix + item.name)

    def _of_a_prepared_set(self, uri: str, prefix: str) -> Iterator[Entry]:
        samples = PreparedSet(uri).split(self.split or "all")
        sizes = ShardReader(samples).original_sizes() if self.with_sizes else {}
        names = samples.source.combine_chunks()
        for row in np.lexsort((samples.offset, samples.shard)):  # in the order of their bytes, which are read in runs
            shard = samples.shards[samples.shard[row]].location.uri
            offset, size, crc32 = (int(column[row]) for column in (samples.offset, samples.size, samples.crc32))
            yield Entry(prefix + names[row].as_py(), shard, offset, size, crc32, sizes.get(row))

    def _of_an_archive(self, source: Source, work: Path, depth: int) -> Iterator[Entry]:
        if depth == MOST_NESTED_ARCHIVES:
            raise DataError(f"{source.name} lies in {depth} other archives; unpack it first")
        file = _on_disk(Location(source.uri), work)
        if in_place := _in_a_plain_tar(file, source):
            yield from in_place
            return
        unpacked = archives.unpack(file, work)
        for warning in unpacked.warnings:
            log.warning(warning)
        for inner in in_folder(Location.of(unpacked.folder), f"{source.name}:"):
            yield from self._listed(inner, f"{inner.name}:", work, depth + 1)


def _on_disk(file: Location, work: Path) -> Path:
    if not file.is_local:
        (work / file.name).write_bytes(file.read())
    return file.path if file.is_local else work / file.name


def _in_a_plain_tar(file: Path, source: Source) -> list[Entry]:
    """List an uncompressed tar's images where they lie. Return none if it has to be unpacked."""
    found = []
    places: dict[str, tuple[int, int]] = {}
    links: list[tarfile.TarInfo] = []
    with open(file, "rb") as stream, archives.naming_damage(source.name):
        try:
            tar = tarfile.open(fileobj=stream, mode="r:")  # noqa: SIM115
        except tarfile.ReadError:
            return []
        for member in archives.tar_members(tar, source.name):
            kind = _kind_of_member(member, stream)
            if kind not in (None, Kind.IMAGE) or posixpath.basename(member.name) == MANIFEST:
                return []
            if kind and member.isfile():
                place = places[posixpath.normpath(member.name)] = member.offset_data, member.size
                found.append((member, place))
            elif kind:
                links.append(member)
    for link in links:
        folder = posixpath.dirname(link.name) if link.issym() else ""
        found.append((link, places.get(posixpath.normpath(posixpath.join(folder, link.linkname)), (0, 0))))
    return [
        Entry(printable(f"{source.name}:{member.name.removeprefix('./')}"), source.uri, *place)
        for member, place in found
    ]


def _kind_of_member(member: tarfile.TarInfo, stream: IO[bytes]) -> Kind | None:
    def read_head() -> bytes:
        return os.pread(stream.fileno(), min(HEAD_BYTES, member.size), member.offset_data)

    name = posixpath.basename(member.name)
    return None if member.isdir() or is_clutter(name) else kind_of(name, read_head)


def _items(source: Source, work: Path) -> list[Item]:
    try:
        if source.kind is Kind.PARQUET:
            return parquet.images_in(_on_disk(Location(source.uri), work), work)
        return sources.read(source.uri, work).items
    except DataError as error:
        raise DataError(f"there are no images to predict in {source.name}: {error}") from None


def _of_an_item(item: Item, name: str) -> Entry:
    if not item.raw_shape:
        return Entry(name, item.path, item.offset, item.size)
    pixels = np.frombuffer(Location(item.path).read_range(item.offset, item.size), np.uint8).reshape(item.raw_shape)
    encoded = io.BytesIO()
    Image.fromarray(np.moveaxis(pixels, 0, -1) if pixels.ndim == 3 else pixels).save(encoded, "PNG")
    return Entry(name, "", content=encoded.getvalue())
