"""Remote shards, cut into blocks: fetching a block into the node's cache, and reading a sample from there or not."""

import functools
import hashlib
import threading
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from data_prep.cache import BlockCache
from data_prep.dataset import Samples, Shard
from data_prep.errors import DataError
from data_prep.files import RemoteFile

BLOCK = 16 << 20  # about 150 of ImageNet's files
BLOCK_SAMPLES = 100  # of large images, a block holds this many, but is at most four times as long
REMEDY = "If the command names a source, repeat it. Otherwise repeat `couplformer prepare` with --overwrite."

Pieces = dict[tuple[int, int], bytes]  # images and labels, by shard and offset


class RemoteShards:
    """A shard goes by its number in `samples.shards`, and a block by its number in the shard."""

    def __init__(self, samples: Samples, cache_bytes: int) -> None:
        self.samples = samples
        self.cache = BlockCache(cache_bytes)
        self.abandoned = threading.Event()
        self._files: dict[int, RemoteFile] = {}
        self._opening: dict[int, threading.Lock] = defaultdict(threading.Lock)
        self._prefixes: dict[int, str] = {}
        self.handed_over: Pieces = {}  # of the batch that is being made

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteShards, (self.samples, self.cache.asked_limit)  # a loader process opens its own connections

    @functools.cached_property
    def serves_ranges(self) -> bool:
        shard = next((shard for shard in self.samples.shards if shard.location.is_http), None)
        try:
            return shard is None or shard.location.serves_ranges()
        except FileNotFoundError:
            assert shard
            raise missing(shard) from None

    @functools.cached_property
    def usual_block(self) -> int:
        return min(max(BLOCK, BLOCK_SAMPLES * int(self.samples.size.mean())), 4 * BLOCK)

    def block_size(self, shard: int) -> int:
        """Cut a shard evenly, so that no request goes to a short tail. Without ranges, a block is the whole shard."""
        size = self.samples.shards[shard].size
        return -(-size // max(1, round(size / self.usual_block))) if self.serves_ranges else size

    def name(self, shard: int, block: int) -> str:
        if shard not in self._prefixes:
            identity = f"{self.samples.fingerprint} {self.samples.shards[shard].location} {self.block_size(shard)}"
            self._prefixes[shard] = hashlib.sha256(identity.encode()).hexdigest()[:24]
        return f"{self._prefixes[shard]}-{block}.block"

    def fetch(self, shard: int, block: int) -> bool:
        """Bring a block into the cache. Returns False if there is no room for it."""
        size = self._extent(shard, block)[1]
        return self.cache.fill(self.name(shard, block), size, lambda: self.read_block(shard, block))

    def read_block(self, shard: int, block: int) -> bytes:
        return self._read_range(shard, *self._extent(shard, block))

    def read_cached(self, shard: int, offset: int, size: int) -> bytes | None:
        return self.handed_over.get((shard, offset)) or self.read_from_blocks(shard, offset, size, {})

    def read_from_blocks(self, shard: int, offset: int, size: int, in_memory: dict[str, bytes]) -> bytes | None:
        pieces = []
        for block, start, length in self._pieces(shard, offset, size):
            name = self.name(shard, block)
            piece = in_memory[name][start : start + length] if name in in_memory else None
            if piece is None and (piece := self.cache.read(name, start, length)) is None:
                return None
            pieces.append(piece)
        return b"".join(pieces)

    def refresh(self, shard: int, offset: int, size: int) -> None:
        for block, _, _ in self._pieces(shard, offset, size):
            self.cache.drop(self.name(shard, block))
            self.fetch(shard, block)

    def read(self, shard: int, offset: int, size: int) -> bytes:
        """Read what was not fetched ahead, by its exact range."""
        if not self.serves_ranges and self.fetch(shard, 0) and (data := self.read_cached(shard, offset, size)):
            return data
        return self._read_range(shard, offset, size)

    def _extent(self, shard: int, block: int) -> tuple[int, int]:
        start = block * self.block_size(shard)
        return start, min(self.block_size(shard), self.samples.shards[shard].size - start)

    def _pieces(self, shard: int, offset: int, size: int) -> Iterator[tuple[int, int, int]]:
        """Yield each block that a range touches, with the offset and the length of the range's part in it."""
        length = self.block_size(shard)
        for start in range(offset - offset % length, offset + size, length):
            first = max(offset, start)
            yield start // length, first - start, min(offset + size, start + length) - first

    def _read_range(self, number: int, offset: int, size: int) -> bytes:
        shard = self.samples.shards[number]
        try:
            with self._opening[number]:
                if number not in self._files:
                    file = RemoteFile(shard.location, self.abandoned)
                    check_length(shard, file.size)
                    self._files[number] = file
            return self._files[number].read_range(offset, size)
        except FileNotFoundError:
            raise missing(shard) from None


def missing(shard: Shard) -> DataError:
    return DataError(f"shard {shard.location} is missing. {REMEDY}")


def check_length(shard: Shard, found: int | None) -> None:
    if found is None:
        raise missing(shard)
    if found != shard.size:
        state = "is truncated" if found < shard.size else "has been altered"
        raise DataError(f"shard {shard.location} {state}: {found:,} bytes where the manifest has {shard.size:,}")
