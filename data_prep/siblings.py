"""Keeping look-alikes on one side of a hold-out while a set is prepared.

They are known only once every image has been decoded, which happens as the shards are written. So the shards are
first written with the draw by content, and the few samples that must change sides are then copied across.
"""

import io
import itertools
import re
import tarfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from data_prep import look_alikes
from data_prep.files import Location
from data_prep.holdout import numbered, occurrences
from data_prep.index import source_ids, with_column
from data_prep.labels import LabelCodec
from data_prep.writer import ShardJob

END_OF_TAR = bytes(2 * tarfile.BLOCKSIZE)


def with_look_alikes(index: pa.Table, jobs: list[ShardJob], earlier: Sequence[pa.Table], work: Path) -> pa.Table:
    """Fill in the columns `look_alikes` and `lot`. `earlier` are the indexes of the source as it once was."""
    with open(work / "patterns", "wb") as joined:  # a large set's patterns need not fit in memory
        for job in jobs:
            joined.write(job.patterns.read_bytes())
    patterns = np.asarray(np.memmap(work / "patterns", look_alikes.PATTERN, mode="r"))
    names = [re.sub(r"\d+", lambda number: number[0].zfill(12), name) for name in index["source"].to_pylist()]
    by_name = np.array(sorted(range(len(names)), key=names.__getitem__))
    is_open = occurrences(numbered(index["group"].to_pylist())) == 1  # the source's word on a group is final
    numbers = look_alikes.find(patterns, index["label"].to_numpy(), by_name[is_open[by_name]])
    index = with_column(index, "look_alikes", np.where(occurrences(numbers) > 1, numbers + 1, 0))
    return with_column(index, "lot", _lots(source_ids(index), numbers, by_name, earlier))


def _lots(ids: np.ndarray, numbers: np.ndarray, by_name: np.ndarray, earlier: Sequence[pa.Table]) -> np.ndarray:
    """Choose for each look-alike the image whose bytes decide its side, so that a group that grows keeps its side.

    An image keeps the choice of an earlier index. New ones follow a known image, or else the first by name.
    """
    lots = ids.copy()
    is_known = np.zeros(len(ids), dtype=bool)
    for index in earlier:
        old_ids, old_lots = source_ids(index), index["lot"].to_numpy()
        places = pc.index_in(pa.array(ids), pa.array(old_ids)).fill_null(-1).to_numpy()
        lots = np.where((places >= 0) & (old_lots[places] > 0), old_lots[places], lots)
        is_known |= places >= 0
    in_order = by_name[np.argsort(~is_known[by_name], kind="stable")]
    first = in_order[np.unique(numbers[in_order], return_index=True)[1]]
    lots = np.where(is_known, lots, lots[first[numbers]])
    return np.where((occurrences(numbers) > 1) | (lots != ids), lots, np.uint64(0))


def spare_names(jobs: list[ShardJob]) -> list[str]:
    """List every name that `moved_across` may give to a shard."""
    return [f"{split}-{number:06d}.tar" for split in ("train", "val") for number in range(len(jobs))]


def moved_across(
    index: pa.Table, shards: dict[str, int], is_held: np.ndarray, codec: LabelCodec, out: Location
) -> tuple[pa.Table, dict[str, int]]:
    """Copy the samples whose side has changed into new shards. Return the index, and each shard's length."""
    splits = np.where(is_held, "val", "train")
    moves = splits != index["split"].to_numpy()
    index = with_column(index, "split", splits)
    shards = dict(shards)
    pieces = {}
    place = 0
    for name, members in itertools.groupby(index["shard"].to_pylist()):
        count = len(list(members))
        rows, leaves = index.slice(place, count), moves[place : place + count]
        place += count
        if "/" in name or not leaves.any():  # a foreign shard stays as it is, since only the index gives the splits
            pieces[name] = rows
            continue
        other = "train" if name.startswith("val") else "val"
        unused = (f"{other}-{number:06d}.tar" for number in itertools.count())
        new_name = next(one for one in unused if one not in shards)
        samples = _samples((out / name).read(), rows)
        for target, chosen in ((new_name, leaves), (name, ~leaves)):
            if chosen.any():
                kept = list(itertools.compress(samples, chosen))
                pieces[target], shards[target] = _written(kept, rows.filter(chosen), codec, out / target)
            else:
                (out / target).remove()
                del shards[target]
    names = sorted(pieces, key=lambda name: name.startswith("val-"))
    return pa.concat_tables([pieces[name] for name in names]), {name: shards[name] for name in names}


def _samples(tar: bytes, rows: pa.Table) -> list[bytes]:
    """Cut a shard into its samples, each of which is an image's member and those of its labels."""
    starts = (rows["offset"].to_numpy() - tarfile.BLOCKSIZE).tolist()
    with tarfile.open(fileobj=io.BytesIO(tar[starts[-1] :]), mode="r:") as last:
        last.getmembers()
        end = starts[-1] + last.offset
    return [tar[start:stop] for start, stop in itertools.pairwise([*starts, end])]


def _written(samples: list[bytes], rows: pa.Table, codec: LabelCodec, shard: Location) -> tuple[pa.Table, int]:
    starts = np.cumsum([0, *map(len, samples)])
    shift = starts[:-1] + tarfile.BLOCKSIZE - rows["offset"].to_numpy()
    for column in ("offset", *list(codec.index_columns)[:1]):
        rows = with_column(rows, column, rows[column].to_numpy() + shift)
    shard.write(b"".join([*samples, END_OF_TAR]))
    return with_column(rows, "shard", np.repeat(shard.name, len(rows))), int(starts[-1]) + len(END_OF_TAR)
