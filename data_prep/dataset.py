"""A prepared set, opened for reading."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from data_prep.errors import DataError
from data_prep.files import Location
from data_prep.holdout import (
    CONTENT,
    USUAL_HOLDOUT,
    Draw,
    choose_holdout,
    content_ids,
    exact_ids,
    held_by_content,
    linked,
    numbered,
    one_sided_classes,
)
from data_prep.images import Picture, decoder
from data_prep.index import ORIGINAL_SIZE, upgraded_index
from data_prep.labels import CLASS_LABELS, LabelCodec
from data_prep.manifest import INDEX, Manifest

Holdout = float | Literal["auto"]
HOLDOUT_SEED = 0  # fixed, so that runs with different seeds are scored on the same images
NUMBER_COLUMNS = ("offset", "size", "crc32", "adler32", "label", "width", "height", *ORIGINAL_SIZE)


@dataclass(frozen=True)
class Shard:
    location: Location
    size: int


@dataclass(frozen=True)
class Samples:
    """Rows of the index. They are plain arrays, so that forked loader processes share them."""

    fingerprint: str
    shards: list[Shard]
    shard: np.ndarray
    offset: np.ndarray
    size: np.ndarray
    crc32: np.ndarray
    adler32: np.ndarray  # 0 where it is not known
    label: np.ndarray
    width: np.ndarray
    height: np.ndarray
    original_width: np.ndarray  # before `prepare --resize`; 0 where it is not known
    original_height: np.ndarray
    source: pa.ChunkedArray
    split: pa.ChunkedArray
    codec: LabelCodec
    label_places: np.ndarray | None  # the offset, size and checksum of each label, if the codec stores it in the shard
    manifest: Manifest
    decode: Callable[[bytes], Picture]

    def __len__(self) -> int:
        return len(self.label)


class PreparedSet:
    """The manifest and the index of a prepared set, from which its splits are read.

    `holdout` takes that share of `train` as `val`, for a set whose source has no `val` of its own.
    `auto` takes a tenth if there is no `val` at all. `draw` is the rule for that; by default the set's own.
    """

    def __init__(self, folder: str | Path | Location, holdout: Holdout = 0.0, draw: Draw | None = None) -> None:
        self.folder = Location.of(folder)
        self.manifest = Manifest.read(self.folder)
        self._files = self.manifest.files_in(self.folder)
        try:
            stored = (self._files / INDEX).read()
        except FileNotFoundError:
            raise DataError(f"{self.folder / INDEX} is missing; prepare the set again") from None
        if hashlib.sha256(stored).hexdigest() != self.manifest.index_sha256:
            raise DataError(f"{self.folder / INDEX} does not match its manifest; prepare the set again")
        self.index = upgraded_index(pq.ParquetFile(pa.BufferReader(stored)).read())
        self.counts = dict(self.manifest.splits)
        self.decode = decoder()
        if self.manifest.depth and self.manifest.pixel_range:
            black, white = self.manifest.pixel_range
            self.decode = decoder((black, white), len(self.manifest.mean), self.manifest.depth)
        if holdout == "auto":
            holdout = 0.0 if "val" in self.counts else USUAL_HOLDOUT
        self.holdout = holdout
        self.draw: Draw | None = None  # how `val` was taken from `train`, if it was
        if self.manifest.holdout:
            self.draw = self.manifest.draw
        if self.holdout:
            self.draw = draw or self.manifest.draw
            self._hold_out(self.holdout)

    def _hold_out(self, fraction: float) -> None:
        if "val" in self.counts and not self.manifest.holdout:
            raise DataError(f"{self.folder} already has a val split; remove data.holdout")
        splits = self.index["split"].to_numpy()
        splits[splits == "val"] = "train"
        train = np.flatnonzero(splits == "train")
        rows = self.index.take(train)
        labels = rows["label"].to_numpy()
        groups = rows["group"].to_pylist()
        if self.draw == CONTENT and len(train):
            ids = content_ids(rows["size"].to_numpy(), rows["crc32"].to_numpy())
            is_held = held_by_content(ids, labels, groups, fraction, HOLDOUT_SEED)
        else:
            is_held = choose_holdout(labels, groups, fraction, HOLDOUT_SEED)
        held = train[is_held]
        if not len(held):
            raise DataError(f"{self.folder} has too few training images per class for data.holdout")
        splits[held] = "val"
        self.index = self.index.set_column(self.index.schema.get_field_index("split"), "split", pa.array(splits))
        self.counts |= {"train": len(train) - len(held), "val": len(held)}

    def holdout_warning(self) -> str | None:
        """Word a warning if a draw by content has left a class on one side only."""
        if self.draw != CONTENT or self.manifest.codec is not CLASS_LABELS:
            return None
        rows = self.index.filter(pc.not_equal(self.index["split"], "test"))
        return one_sided_classes(rows["label"].to_numpy(), rows["split"].to_numpy() == "val", self.manifest.classes)

    def groups(self, split: str) -> np.ndarray:
        """Number the groups of a split's samples. Siblings have the same number, in whichever split they are."""
        index = self.index
        ids = exact_ids(content_ids(index["size"].to_numpy(), index["crc32"].to_numpy()), index["adler32"].to_numpy())
        numbers = linked(ids, numbered(index["group"].to_pylist()))
        return numbers if split == "all" else numbers[index["split"].to_numpy() == split]

    @property
    def scored_split(self) -> str | None:
        """The split that models are scored on unless another is asked for."""
        return next((name for name in ("val", "test") if name in self.counts), None)

    def split(self, name: str) -> Samples:
        """Return one split's samples, or every sample if `name` is `all`."""
        if name != "all" and name not in self.counts:
            raise DataError(f"{self.folder} has no {name!r} split; it has {', '.join(self.counts)} (or use 'all')")
        rows = self.index if name == "all" else self.index.filter(pc.equal(self.index["split"], name))
        names = pc.unique(rows["shard"])
        codec = self.manifest.codec
        label_places = None
        if codec.index_columns:
            label_places = np.stack([rows[column].to_numpy().astype(np.int64) for column in codec.index_columns], 1)
        return Samples(
            manifest=self.manifest,
            decode=self.decode,
            codec=codec,
            label_places=label_places,
            fingerprint=self.manifest.fingerprint,
            shards=[self._shard(shard) for shard in names.to_pylist()],
            shard=pc.index_in(rows["shard"], names).to_numpy(),
            source=rows["source"],
            split=rows["split"],
            **{column: rows[column].to_numpy() for column in NUMBER_COLUMNS},
        )

    def _shard(self, name: str) -> Shard:
        if "/" not in name:
            return Shard(self._files / name, self.manifest.shards[name])
        foreign = Location.of(name)
        if foreign.is_local and not self.folder.is_local:
            raise DataError(f"{self.folder} is remote but its index points at a local file, {name}")
        return Shard(foreign, self.manifest.shards[name])
