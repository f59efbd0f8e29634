"""Samples' bytes from their shards, checked against the index."""

import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from data_prep.cache import DEFAULT_LIMIT, BlockCache
from data_prep.dataset import Samples, Shard
from data_prep.errors import DataError
from data_prep.images import Picture

FETCH_THREADS = 16
REMEDY = "If the command names a source, repeat it. Otherwise repeat `couplformer prepare` with --overwrite."


class ShardReader:
    """Reads by offset, so a tar's structure is never interpreted, and nothing in it can run."""

    def __init__(self, samples: Samples, cache_bytes: int = DEFAULT_LIMIT) -> None:
        self.samples = samples
        self.is_remote = any(not shard.location.is_local for shard in samples.shards)
        self.cache = BlockCache(cache_bytes)
        self._checked: set[int] = set()

    def read(self, rows: Sequence[int]) -> list[bytes]:
        """Return the encoded image of each row."""
        samples = self.samples
        return self._read_all(rows, samples.offset[rows], samples.size[rows], samples.crc32[rows])

    def pictures(self, rows: Sequence[int]) -> Iterator[Picture]:
        """Decode the rows' images one at a time, so that each large one can be shrunk before the next."""
        return map(self.samples.decode, self.read(rows))

    def labels(self, rows: Sequence[int]) -> Any:
        """Read the samples' labels, in the form that the set's codec gives them."""

        def read_members() -> list[bytes]:
            assert self.samples.label_places is not None
            return self._read_all(rows, *self.samples.label_places[rows].T)

        return self.samples.codec.decode(self.samples.label[rows], read_members)

    def _read_all(self, rows: Sequence[int], *places: np.ndarray) -> list[bytes]:
        columns = [rows, *(column.tolist() for column in places)]
        if not self.is_remote:
            return list(map(self._read_one, *columns))
        with ThreadPoolExecutor(FETCH_THREADS) as pool:
            return list(pool.map(self._read_one, *columns))

    def _read_one(self, row: int, offset: int, size: int, crc32: int) -> bytes:
        samples = self.samples
        number = int(samples.shard[row])
        shard = samples.shards[number]
        if number not in self._checked:
            _check_length(shard)
            self._checked.add(number)
        try:
            if shard.location.is_local:
                data = shard.location.read_range(offset, size)
            else:
                data = self.cache.read(shard, samples.fingerprint, offset, size)
                if zlib.crc32(data) != crc32:  # the cached copy may be the damaged one
                    data = self.cache.read(shard, samples.fingerprint, offset, size, refresh=True)
        except FileNotFoundError:
            raise DataError(f"shard {shard.location} is missing. {REMEDY}") from None
        if zlib.crc32(data) != crc32:
            raise DataError(f"shard {shard.location} has been altered: {samples.source[row]} fails its checksum")
        return data


def _check_length(shard: Shard) -> None:
    found = shard.location.size()
    if found is None:
        raise DataError(f"shard {shard.location} is missing. {REMEDY}")
    if found != shard.size:
        state = "is truncated" if found < shard.size else "has been altered"
        raise DataError(f"shard {shard.location} {state}: {found:,} bytes where the manifest has {shard.size:,}")
