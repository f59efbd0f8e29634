"""Samples' bytes from their shards, checked against the index."""

import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from data_prep.cache import DEFAULT_LIMIT
from data_prep.dataset import Samples
from data_prep.errors import DataError
from data_prep.images import Picture
from data_prep.remote_shards import RemoteShards, check_length, missing

FETCH_THREADS = 16


class ShardReader:
    """Reads by offset, so a tar's structure is never interpreted, and nothing in it can run."""

    def __init__(self, samples: Samples, cache_bytes: int = DEFAULT_LIMIT) -> None:
        self.samples = samples
        self.is_remote = any(not shard.location.is_local for shard in samples.shards)
        self.remote = RemoteShards(samples, cache_bytes)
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

    def original_sizes(self) -> dict[int, tuple[int, int]]:
        """Map the rows that `prepare --resize` may have shrunk to their width and height before that."""
        samples = self.samples
        short_sides = np.minimum(samples.width, samples.height)
        sizes = {}
        for row in np.flatnonzero(short_sides == short_sides.max()).tolist():
            if samples.original_width[row]:
                sizes[row] = int(samples.original_width[row]), int(samples.original_height[row])
            elif size := samples.codec.size_in(self.labels([row])[0]):  # an earlier version noted it only there
                sizes[row] = size
        return sizes

    def _read_all(self, rows: Sequence[int], *places: np.ndarray) -> list[bytes]:
        columns = [rows, *(column.tolist() for column in places)]
        if not self.is_remote:
            return list(map(self._read_one, *columns))
        # Threads pay only for what has to come over the network.
        asked = list(zip(*columns, strict=True))
        cached = [self._read_cached(*one) for one in asked]
        with ThreadPoolExecutor(FETCH_THREADS) as pool:
            fetched = {at: pool.submit(self._read_one, *asked[at]) for at, data in enumerate(cached) if data is None}
        return [fetched[at].result() if data is None else data for at, data in enumerate(cached)]

    def _read_cached(self, row: int, offset: int, size: int, crc32: int) -> bytes | None:
        number = int(self.samples.shard[row])
        data = self.remote.read_cached(number, offset, size)
        if data is not None and zlib.crc32(data) != crc32:  # the cached copy may be the damaged one
            self.remote.refresh(number, offset, size)
            data = self.remote.read_cached(number, offset, size)
            return data if data is not None and zlib.crc32(data) == crc32 else None
        return data

    def _read_one(self, row: int, offset: int, size: int, crc32: int) -> bytes:
        samples = self.samples
        number = int(samples.shard[row])
        shard = samples.shards[number]
        if not shard.location.is_local:
            data = self.remote.read(number, offset, size)
        else:
            if number not in self._checked:
                check_length(shard, shard.location.size())
                self._checked.add(number)
            try:
                data = shard.location.read_range(offset, size)
            except FileNotFoundError:
                raise missing(shard) from None
        if zlib.crc32(data) != crc32:
            raise DataError(f"shard {shard.location} has been altered: {samples.source[row]} fails its checksum")
        return data
