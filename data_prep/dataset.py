"""A prepared set, opened for reading."""

import copy
import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from data_prep.errors import DataError
from data_prep.files import Location
from data_prep.holdout import (
    SIBLINGS,
    STRATIFIED,
    USUAL_HOLDOUT,
    Draw,
    Fold,
    Holdout,
    fitting_folds,
    groups_in,
    held_in,
    held_in_fold,
    one_sided_classes,
)
from data_prep.images import Picture, decoder
from data_prep.index import ORIGINAL_SIZE, source_ids, stored_ids, upgraded_index, with_column
from data_prep.labels import CLASS_LABELS, LabelCodec
from data_prep.manifest import INDEX, SPLITS, Manifest

HOLDOUT_SEED = 0  # fixed, so that runs with different seeds are scored on the same images
LEAST_TO_STOP_BY = 30  # groups in `val`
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

    `holdout` takes that share or fold of `train` as `val`, for a set whose source has no `val` of its own, and 0 gives
    back what `prepare` held out.
    `auto` takes a tenth if there is no `val` at all. `draw` is the rule for that; by default the set's own.
    """

    def __init__(self, folder: str | Path | Location, holdout: Holdout = None, draw: Draw | None = None) -> None:
        self.folder = Location.of(folder)
        self.manifest = Manifest.read(self.folder)
        self._files = self.manifest.files_in(self.folder)
        try:
            stored = (self._files / INDEX).read()
        except FileNotFoundError:
            raise DataError(f"{self.folder / INDEX} is missing; prepare the set again") from None
        if hashlib.sha256(stored).hexdigest() != self.manifest.index_sha256:
            raise DataError(f"{self.folder / INDEX} does not match its manifest; prepare the set again")
        index = pq.ParquetFile(pa.BufferReader(stored)).read()
        self._knows_look_alikes = "look_alikes" in index.column_names
        self.index = upgraded_index(index)
        self.counts = dict(self.manifest.splits)
        self.decode = decoder()
        if self.manifest.depth and self.manifest.pixel_range:
            black, white = self.manifest.pixel_range
            self.decode = decoder((black, white), len(self.manifest.mean), self.manifest.depth)
        if holdout == "auto":
            holdout = None if "val" in self.counts else USUAL_HOLDOUT
        self.holdout = holdout if holdout or self.manifest.holdout else None
        self.draw: Draw | None = None  # how `val` was taken from `train`, if it was
        if self.holdout:
            self.draw = draw or self.manifest.draw
            self._hold_out(self.holdout, self.draw)
        elif self.holdout == 0:
            self._set_splits(self._without_val())
        elif self.manifest.holdout:
            self.draw = self.manifest.draw
        self.whole_index = self.index  # with the rows that `without` leaves out
        self.is_kept = np.ones(len(self.index), dtype=bool)

    def _hold_out(self, part: float | Fold, draw: Draw) -> None:
        key = "folds" if isinstance(part, Fold) else "data.holdout"
        if "val" in self.counts and not self.manifest.holdout:
            raise DataError(f"{self.folder} already has a val split; remove {key}")
        splits = self._without_val()
        train = np.flatnonzero(splits == "train")
        rows = self.index.take(train)
        if isinstance(part, Fold) and not self._knows_look_alikes:
            raise DataError(
                f"{self.folder} was prepared by an earlier version, which looked for no siblings, so folds would part "
                "them. Run `couplformer prepare SOURCE --out DIR` with a new DIR, and cross-validate on that."
            )
        if isinstance(part, Fold):
            held = train[held_in_fold(rows, part, HOLDOUT_SEED)]
        else:
            ids = source_ids(rows) if draw == SIBLINGS else stored_ids(rows)
            held = train[held_in(rows, draw, part, HOLDOUT_SEED, ids)]
        if not len(held):
            raise DataError(f"{self.folder} has too few training images per class for {key}")
        splits[held] = "val"
        self._set_splits(splits)

    def _without_val(self) -> np.ndarray:
        splits = self.index["split"].to_numpy()
        return np.where(splits == "val", "train", splits)

    def _set_splits(self, splits: np.ndarray) -> None:
        self.index = with_column(self.index, "split", splits)
        self.counts = {name: count for name in SPLITS if (count := int((splits == name).sum()))}

    def without(self, left_out: np.ndarray) -> "PreparedSet":
        """Return the set less the rows that a mask over all of them marks."""
        part = copy.copy(self)
        part.index = self.index.filter(~left_out)
        part.is_kept = self.is_kept.copy()
        part.is_kept[self.is_kept] = ~left_out
        part._set_splits(part.index["split"].to_numpy())
        return part

    def folds(self, seed: int) -> np.ndarray:
        """Give each training image its fold of a cross-validation, or -1 if it cannot be held out."""
        return fitting_folds(self.index["label"].to_numpy()[self.is_in("train")], self.groups("train"), seed)

    def cross_validated(self) -> "PreparedSet":
        """Return the set with the images that `folds` holds out as its `val`. A set with a `val` stays as it is."""
        if "val" in self.counts or not (is_held := self.folds(HOLDOUT_SEED) >= 0).any():
            return self
        splits = self.whole_index["split"].to_numpy()
        splits[np.flatnonzero(self.whole_rows("train"))[is_held]] = "val"
        part = copy.copy(self)
        part.whole_index = with_column(self.whole_index, "split", splits)
        part._set_splits(splits[self.is_kept])
        return part

    def whole_rows(self, split: str) -> np.ndarray:
        """Mark a split's rows in `whole_index`."""
        return (self.whole_index["split"].to_numpy() == split) & self.is_kept

    def holdout_warning(self) -> str | None:
        """Word a warning if a draw by content has left a class on one side only."""
        if self.draw in (None, STRATIFIED) or isinstance(self.holdout, Fold) or self.manifest.codec is not CLASS_LABELS:
            return None
        rows = self.index.filter(pc.not_equal(self.index["split"], "test"))
        return one_sided_classes(rows["label"].to_numpy(), rows["split"].to_numpy() == "val", self.manifest.classes)

    def groups(self, split: str) -> np.ndarray:
        """Number the groups of a split's samples. Siblings have the same number, in whichever split they are."""
        return groups_in(self.whole_index)[self.is_kept][self.is_in(split)]

    def too_few_to_stop_by(self) -> str | None:
        """Say so if the score on `val` is too noisy to end a run by."""
        groups = self.groups("val")
        if not 0 < (count := len(np.unique(groups))) < LEAST_TO_STOP_BY:
            return None
        return f"val has only {len(groups)} images" + (f" in {count} groups" if count < len(groups) else "")

    def is_in(self, split: str) -> np.ndarray:
        """Mark a split's rows among all."""
        return (self.index["split"].to_numpy() == split) | (split == "all")

    @property
    def scored_split(self) -> str | None:
        """The split that models are scored on unless another is asked for."""
        return next((name for name in ("val", "test") if name in self.counts), None)

    def split(self, name: str, repeats: int | None = None) -> Samples:
        """Return one split's samples, or every sample if `name` is `all`. Each is listed `repeats` times."""
        if name != "all" and name not in self.counts:
            raise DataError(f"{self.folder} has no {name!r} split; it has {', '.join(self.counts)} (or use 'all')")
        rows = self.index if name == "all" else self.index.filter(pc.equal(self.index["split"], name))
        if repeats:
            rows = rows.take(np.arange(len(rows)).repeat(repeats))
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
