"""One shard's worth of work: check each image, write the tar, and note its rows of the index."""

import contextlib
import io
import json
import os
import tarfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import ExifTags, Image

from data_prep import look_alikes
from data_prep.depth import Depth, stored_bands
from data_prep.files import Location
from data_prep.images import (
    Picture,
    PixelRange,
    UnreadableImageError,
    deep_values_and_gaps,
    is_cut,
    is_deep,
    open_image,
    upright_rgb,
    usual_range,
)
from data_prep.index import INDEX_SCHEMA
from data_prep.labels import CLASS_LABELS, LabelCodec
from data_prep.listing import Item
from data_prep.pixels import PixelFacts

MAX_IMAGE_BYTES = 512 << 20
_KEPT_AS = {"JPEG": "jpg", "MPO": "jpg", "PNG": "png", "WEBP": "webp"}


@dataclass(frozen=True)
class ShardJob:
    shard: str  # a name under `out`, or a foreign shard's full path
    items: list[Item]
    first_key: int
    out: Location | None  # None for a foreign shard, which is only indexed
    part: Path  # where the outcome goes; once it exists, the job is done
    resize: int | None = None
    codec: LabelCodec = CLASS_LABELS
    pixel_range: PixelRange | None = None  # without one, each deep image gets its usual range
    depth: Depth | None = None  # what every image must have, if the set is kept at full depth

    @property
    def patterns(self) -> Path:
        """Where its images' patterns go, by which look-alikes are found."""
        return self.part.with_suffix(".patterns")


@dataclass(frozen=True)
class Part:
    rows: pa.Table
    shard_bytes: int
    histogram: np.ndarray  # (3, 256) pixel counts
    unreadable: list[str]
    pixels: PixelFacts


def run_job(job: ShardJob) -> int:
    """Check the job's images, write its shard and its rows of the index, and return the number of images."""
    rows = []
    thumbnails = []
    unreadable = []
    histogram = np.zeros(3 * 256, dtype=np.int64)
    pixels = PixelFacts()
    tar = None if job.out is None else _Tar()
    read = _foreign_reader(job.shard) if tar is None else _read_file
    for number, item in enumerate(job.items, job.first_key):
        try:
            original = read(item)
            data, suffix, picture, original_size = _stored(original, item, job, pixels, histogram)
        except UnreadableImageError as error:
            unreadable.append(f"{item.name}: {error}")
            continue
        thumbnails.append(look_alikes.thumbnail(picture))
        size = picture.size if isinstance(picture, Image.Image) else picture.shape[1::-1]
        key = f"{number:09d}"
        offset = item.offset
        label_place = {}
        if tar is not None:
            offset = tar.add(key, suffix, data)
            label_place = tar.add_labels(key, item, job.codec)
        else:
            data = original
        is_changed = item.raw_shape is None and data != original
        row = {
            "key": key,
            "split": item.split,
            "shard": job.shard,
            "offset": offset,
            "size": len(data),
            "crc32": zlib.crc32(data),
            "width": size[0],
            "height": size[1],
            "label": item.label,
            "source": item.name,
            "group": item.group,
            "adler32": zlib.adler32(data),
            "original_width": original_size[0],
            "original_height": original_size[1],
            "original_id": len(original) << 32 | zlib.crc32(original) if is_changed else 0,
            "original_adler32": zlib.adler32(original) if is_changed else 0,
        }
        rows.append(row | label_place)

    if tar is not None and job.out is not None and rows:
        (job.out / job.shard).write(tar.finish())
    shard = Location.of(job.shard) if job.out is None else job.out / job.shard
    facts = {
        "shard_bytes": shard.size() if rows else 0,
        "histogram": histogram.tolist(),
        "unreadable": unreadable,
        "pixels": asdict(pixels),
    }
    schema = pa.schema([*INDEX_SCHEMA, *job.codec.index_columns.items()])
    table = pa.Table.from_pylist(rows, schema.with_metadata({"facts": json.dumps(facts)}))
    job.patterns.write_bytes(look_alikes.patterns_of(thumbnails).tobytes())
    Location.of(job.part).write(parquet_bytes(table))
    return len(job.items)


def read_part(path: Path) -> Part:
    table = pq.ParquetFile(path).read()
    facts = json.loads(table.schema.metadata[b"facts"])
    histogram = np.array(facts["histogram"]).reshape(3, 256)
    pixels = PixelFacts(**facts["pixels"])
    return Part(table.replace_schema_metadata(), facts["shard_bytes"], histogram, facts["unreadable"], pixels)


def parquet_bytes(table: pa.Table) -> bytes:
    buffer = io.BytesIO()
    pq.write_table(table, buffer, compression="zstd")
    return buffer.getvalue()


class _Tar:
    def __init__(self) -> None:
        from webdataset import TarWriter  # it imports torch, which listing a source does not need

        self.buffer = io.BytesIO()
        self.writer = TarWriter(self.buffer, encoder=False, mtime=0)

    def add(self, key: str, suffix: str, data: bytes) -> int:
        """Add one member, and return the offset of its bytes."""
        offset = self.writer.tarstream.offset + tarfile.BLOCKSIZE
        self.writer.write({"__key__": key, suffix: data})
        return offset

    def add_labels(self, key: str, item: Item, codec: LabelCodec) -> dict[str, int]:
        """Add a sample's label members, and return the index columns that locate the one which is read back."""
        place = {}
        for suffix, data in codec.encode(item).items():
            offset = self.add(key, suffix, data)
            if suffix == codec.member:
                place = dict(zip(codec.index_columns, (offset, len(data), zlib.crc32(data)), strict=True))
        return place

    def finish(self) -> bytes:
        self.writer.close()
        return self.buffer.getvalue()


def _read_file(item: Item) -> bytes:
    if item.size > MAX_IMAGE_BYTES:
        raise UnreadableImageError(f"larger than the limit of {MAX_IMAGE_BYTES >> 20} MiB")
    if not os.path.isfile(item.path):
        raise UnreadableImageError("no such file")
    try:
        return Location(item.path).read_range(item.offset, item.size)
    except OSError as error:
        raise UnreadableImageError(error.strerror or str(error)) from error


def _foreign_reader(shard: str) -> Callable[[Item], bytes]:
    if (location := Location.of(shard)).is_local:
        return _read_file
    whole = location.read()  # one request, not one per image
    return lambda item: whole[item.offset : item.offset + item.size]


def checksums(items: list[Item], in_one_foreign_shard: bool) -> list[int]:
    """Compute the CRC-32 of each item's bytes. One that cannot be read gets 0, and is reported when it is written."""
    read = _foreign_reader(items[0].path) if in_one_foreign_shard else _read_file
    found = []
    for item in items:
        try:
            found.append(zlib.crc32(read(item)))
        except UnreadableImageError:
            found.append(0)
    return found


def some_files(items: list[Item], count: int) -> Iterator[bytes]:
    """Read some of the items' files, spread over the list. Bare pixels and remote shards are left out."""
    for item in items[:: max(1, len(items) // count)]:
        with contextlib.suppress(UnreadableImageError):
            if item.raw_shape is None:
                yield _read_file(item)


def _stored(
    data: bytes, item: Item, job: ShardJob, facts: PixelFacts, histogram: np.ndarray
) -> tuple[bytes, str, Picture, tuple[int, int]]:
    """Return the bytes to store, their suffix, the picture, and its size before resizing. Count the pixels too."""
    if job.depth is None:
        return _stored_form(data, item, job, facts, histogram)
    data, suffix, bands, gaps, size = stored_bands(data, job.depth, job.resize)
    if job.codec.labelled_size(item) not in (None, size):
        raise UnreadableImageError(job.codec.wrong_size(item, size))
    facts.add_bands(bands, gaps)
    return data, suffix, bands, size


def _stored_form(
    data: bytes, item: Item, job: ShardJob, facts: PixelFacts, histogram: np.ndarray
) -> tuple[bytes, str, Image.Image, tuple[int, int]]:
    """Return the bytes to store, their suffix, the picture that they decode to, and its size before resizing."""
    gaps = None
    if item.raw_shape is None:
        image = open_image(data)
        if is_deep(image):
            gaps = deep_values_and_gaps(image, job.pixel_range)[1]
        suffix = _KEPT_AS.get(image.format or "")
        loses_values = is_cut(data, image)
        picture = upright_rgb(image, job.pixel_range)
        if job.pixel_range and is_deep(image) and job.pixel_range != usual_range(image):
            suffix = None  # its own bytes would decode at another scale
        annotated = job.codec.labelled_size(item)
        if annotated and picture.size != annotated:
            if image.size != annotated:
                raise UnreadableImageError(job.codec.wrong_size(item, picture.size))
            image.getexif()[ExifTags.Base.Orientation] = 1  # it was annotated as it is stored, without its rotation
            data, suffix, picture = _encode(upright_rgb(image, job.pixel_range), "jpg" if suffix == "jpg" else "png")
        facts.add(item.name, image, job.pixel_range)
        if loses_values:
            facts.cut.append(item.name)
    else:
        pixels = np.frombuffer(data, dtype=np.uint8).reshape(item.raw_shape)
        suffix = None
        picture = Image.fromarray(np.moveaxis(pixels, 0, -1) if pixels.ndim == 3 else pixels)
    size = picture.size
    if job.resize and min(picture.size) > job.resize:
        width, height = (max(1, round(side * job.resize / min(picture.size))) for side in picture.size)
        picture = picture.resize((width, height), Image.Resampling.LANCZOS)
        data, suffix, picture = _encode(picture, "jpg" if suffix == "jpg" else "png")
    elif suffix is None:
        data, suffix, picture = _encode(picture, "png")
    has_data = None if gaps is None else Image.fromarray(~gaps).resize(picture.size)
    histogram += picture.histogram(has_data)
    return data, suffix, picture, size


def _encode(picture: Image.Image, suffix: str) -> tuple[bytes, str, Image.Image]:
    buffer = io.BytesIO()
    picture.info = {}  # the rotation is already in the pixels
    options: dict[str, Any] = {"format": "JPEG", "quality": 95} if suffix == "jpg" else {"format": "PNG"}
    picture.save(buffer, **options)
    return buffer.getvalue(), suffix, upright_rgb(picture)
