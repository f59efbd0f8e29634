"""Finding the images in whatever `predict` is given. Labels play no part, and no image is decoded."""

import io
import os
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from data_prep import sources
from data_prep.dataset import PreparedSet
from data_prep.errors import DataError
from data_prep.files import Location
from data_prep.listing import Item, files_under
from data_prep.manifest import Manifest, is_prepared
from data_prep.names import arrays_are_images, is_clutter, is_image_name, printable, suffix_of
from data_prep.sources.archives import naming_damage, tar_members
from data_prep.sources.foreign_shards import shards_at
from pipelines.runtime.errors import UsageError
from pipelines.runtime.locations import input_text


class Entry(NamedTuple):
    """Where one image's bytes lie."""

    name: str
    path: str
    offset: int = 0
    size: int | None = None  # None for a whole file
    crc32: int | None = None
    content: bytes | None = None  # instead of a path, for an image that only this process can get at


@dataclass(frozen=True)
class Source:
    """An IMAGE argument: image files, a prepared set, or anything that `prepare` reads."""

    text: str
    uri: str
    files: list[str] | None = None  # if it is an image file, or a folder of them
    manifest: Manifest | None = None  # if it is a prepared set

    @classmethod
    def of(cls, text: str) -> "Source":
        text = input_text(text)
        if text in sources.NAMED and not os.path.exists(text):
            return cls(text, text)
        location = Location.of(text)
        if not is_image_name(location.name) and is_prepared(location):
            return cls(text, location.uri, manifest=Manifest.read(location))
        if location.is_local and not location.path.exists():
            raise UsageError(f"{text} does not exist")
        return cls(text, location.uri, _image_files(location) or None)

    @property
    def root(self) -> str:
        """The folder that holds it, or that it is."""
        location = Location(self.uri)
        return location.parent.uri if location.is_local and location.is_file() else self.uri

    def file_entries(self) -> Iterator[Entry]:
        shown = self.text.rstrip("/")
        return (Entry(printable(shown + file.removeprefix(self.uri)), file) for file in self.files or ())

    def signature(self, out: Location) -> str:
        """Name the present content of a source that is not loose files."""
        if self.manifest:
            return self.manifest.index_sha256
        return sources.signature(sources.resolve(self.uri), out)

    def entries(self, split: str | None, scratch: Path) -> Iterator[Entry]:
        """List the images of a source that is not loose files."""
        return _of_a_prepared_set(self.uri, split or "all") if self.manifest else self._of_other_layouts(scratch)

    def _of_other_layouts(self, scratch: Path) -> Iterator[Entry]:
        found = False
        for shard in [] if self.uri in sources.NAMED else shards_at(Location(self.uri)):
            for entry in _in_a_tar(shard):
                found = True
                yield entry
        if not found:
            for item in _items(self.uri, scratch):
                yield _of_an_item(item, scratch)


def image_files(texts: list[str]) -> list[str]:
    """List the files for a command that takes only image files, and folders of them."""
    files = []
    for source in map(Source.of, texts):
        if not source.files:
            raise UsageError(f"there are no image files under {source.text}")
        files += source.files
    return files


def _image_files(location: Location) -> list[str]:
    if location.is_file():
        return [location.uri] if is_image_name(location.name) else []
    if location.is_http:
        raise UsageError(f"{location} is neither a file nor a prepared set")
    if location.is_local:
        files = list(filter(is_image_name, files_under(location.uri)))
        has_arrays = arrays_are_images(files)
    else:
        names = sorted(name for name in location.file_sizes() if not any(map(is_clutter, name.split("/"))))
        files = [f"{location}/{name}" for name in names if is_image_name(name)]
        has_arrays = all(suffix_of(file) == ".npy" for file in files)
    return files if has_arrays else [file for file in files if suffix_of(file) != ".npy"]


def _of_a_prepared_set(uri: str, split: str) -> Iterator[Entry]:
    samples = PreparedSet(uri).split(split)
    names = samples.source.combine_chunks()
    for row in np.lexsort((samples.offset, samples.shard)):  # in the order of their bytes, which are then read in runs
        shard = samples.shards[samples.shard[row]].location.uri
        offset, size, crc32 = (int(column[row]) for column in (samples.offset, samples.size, samples.crc32))
        yield Entry(names[row].as_py(), shard, offset, size, crc32)


def _in_a_tar(shard: Location) -> Iterator[Entry]:
    """List a tar's images where they lie. Unlike `prepare`, this needs no label beside them."""
    stream = open(shard.path, "rb") if shard.is_local else io.BytesIO(shard.read())  # noqa: SIM115
    with stream, naming_damage(shard), tarfile.open(fileobj=stream, mode="r:") as tar:
        for member in tar_members(tar, shard):
            if member.isfile() and is_image_name(member.name) and not is_clutter(member.name.rsplit("/", 1)[-1]):
                yield Entry(printable(f"{shard.name}:{member.name}"), shard.uri, member.offset_data, member.size)


def _items(source: str, scratch: Path) -> list[Item]:
    """Read a source as `prepare` does. An archive may also hold images without labels."""
    (scratch / "labelled").mkdir()
    try:
        return sources.read(source, scratch / "labelled").items
    except DataError as error:
        (scratch / "unlabelled").mkdir()
        try:
            return sources.read(source, scratch / "unlabelled", "unlabelled").items
        except DataError:
            raise DataError(f"there are no images to predict in {source}: {error}") from None


def _of_an_item(item: Item, scratch: Path) -> Entry:
    if item.raw_shape:
        pixels = np.frombuffer(Location(item.path).read_range(item.offset, item.size), np.uint8).reshape(item.raw_shape)
        encoded = io.BytesIO()
        Image.fromarray(np.moveaxis(pixels, 0, -1) if pixels.ndim == 3 else pixels).save(encoded, "PNG")
        return Entry(item.name, "", content=encoded.getvalue())
    if Path(item.path).is_relative_to(scratch):  # it was unpacked here
        content = Location(item.path).read_range(item.offset, item.size) if item.size else b""
        return Entry(item.name, "", content=content)
    return Entry(item.name, item.path, item.offset, item.size) if item.offset else Entry(item.name, item.path)
