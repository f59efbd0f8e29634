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
LARGEST_GAP = 2 << 20  # bytes that a store sends in about the time that another request takes

Member = tuple[int, int, int, int]  # an image or a label: its row, offset, size and checksum


class ShardReader:
    """Reads by offset, so a tar's structure is never interpreted, and nothing in it can run."""

    def __init__(self, samples: Samples, cache_bytes: int = DEFAULT_LIMIT, largest_gap: int = LARGEST_GAP) -> None:
        self.samples = samples
        self.largest_gap = largest_gap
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
            return list(map(self._read_local, *columns))
        asked = list(zip(*columns, strict=True))
        found = {one: data for one in asked if (data := self._read_cached(*one)) is not None}
        # Threads pay only for what has to come over the network.
        with ThreadPoolExecutor(FETCH_THREADS) as pool:
            for fetched in pool.map(self._read_remote, self._neighbours(set(asked) - found.keys())):
                found |= fetched
        return [found[one] for one in asked]

    def _neighbours(self, members: set[Member]) -> list[list[Member]]:
        """Group the members that lie near enough to each other to share a request."""
        groups: list[list[Member]] = []
        shard = start = end = -1
        for member in sorted(members, key=lambda member: (self.samples.shard[member[0]], member[1])):
            row, offset, size, _ = member
            is_near = offset - end <= self.largest_gap and offset - start < self.remote.usual_block
            if self.samples.shard[row] != shard or not is_near:
                groups.append([])
                shard, start = self.samples.shard[row], offset
            groups[-1].append(member)
            end = offset + size
        return groups

    def _read_remote(self, members: list[Member]) -> dict[Member, bytes]:
        row, start, _, _ = members[0]
        number = int(self.samples.shard[row])
        if self.samples.shards[number].location.is_local:
            return {member: self._read_local(*member) for member in members}
        data = self.remote.read(number, start, max(offset + size for _, offset, size, _ in members) - start)
        found = {}
        for row, offset, size, crc32 in members:
            found[row, offset, size, crc32] = self._checked_bytes(
                row, data[offset - start : offset - start + size], crc32
            )
        return found

    def _read_cached(self, row: int, offset: int, size: int, crc32: int) -> bytes | None:
        number = int(self.samples.shard[row])
        data = self.remote.read_cached(number, offset, size)
        if data is not None and zlib.crc32(data) != crc32:  # the cached copy may be the damaged one
            self.remote.refresh(number, offset, size)
            data = self.remote.read_cached(number, offset, size)
            return data if data is not None and zlib.crc32(data) == crc32 else None
        return data

    def _read_local(self, row: int, offset: int, size: int, crc32: int) -> bytes:
        number = int(self.samples.shard[row])
        shard = self.samples.shards[number]
        if number not in self._checked:
            check_length(shard, shard.location.size())
            self._checked.add(number)
        try:
            return self._checked_bytes(row, shard.location.read_range(offset, size), crc32)
        except FileNotFoundError:
            raise missing(shard) from None

    def _checked_bytes(self, row: int, data: bytes, crc32: int) -> bytes:
        if zlib.crc32(data) != crc32:
            samples = self.samples
            location = samples.shards[samples.shard[row]].location
            raise DataError(f"shard {location} has been altered: {samples.source[row]} fails its checksum")
        return data
