"""Samples' bytes from their shards, checked against the index."""

import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from data_prep.cache import DEFAULT_LIMIT, BlockCache
from data_prep.dataset import Samples, Shard
from data_prep.errors import DataError

FETCH_THREADS = 16


class ShardReader:
    """Reads by offset, so a tar's structure is never interpreted, and nothing in it can run."""

    def __init__(self, samples: Samples, cache_bytes: int = DEFAULT_LIMIT) -> None:
        self.samples = samples
        self.is_remote = any(not shard.location.is_local for shard in samples.shards)
        self.cache = BlockCache(cache_bytes)
        self._checked: set[int] = set()

    def read(self, rows: Sequence[int]) -> list[bytes]:
        if not self.is_remote:
            return [self._read_one(row) for row in rows]
        with ThreadPoolExecutor(FETCH_THREADS) as pool:
            return list(pool.map(self._read_one, rows))

    def _read_one(self, row: int) -> bytes:
        samples = self.samples
        number, offset, size = int(samples.shard[row]), int(samples.offset[row]), int(samples.size[row])
        shard = samples.shards[number]
        if number not in self._checked:
            _check_length(shard)
            self._checked.add(number)
        if shard.location.is_local:
            data = shard.location.read_range(offset, size)
        else:
            data = self.cache.read(shard, samples.fingerprint, offset, size)
            if zlib.crc32(data) != samples.crc32[row]:  # the cached copy may be the damaged one
                data = self.cache.read(shard, samples.fingerprint, offset, size, refresh=True)
        if zlib.crc32(data) != samples.crc32[row]:
            raise DataError(f"shard {shard.location} has been altered: {samples.source[row]} fails its checksum")
        return data


def _check_length(shard: Shard) -> None:
    found = shard.location.size()
    if found is None:
        raise DataError(f"shard {shard.location} is missing")
    if found != shard.size:
        state = "is truncated" if found < shard.size else "has been altered"
        raise DataError(f"shard {shard.location} {state}: {found:,} bytes where the manifest has {shard.size:,}")
