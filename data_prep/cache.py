"""A bounded cache of remote shards on local disk, shared by all processes of a node.

An epoch visits each sample once, in random order, so plain LRU would evict blocks just before they are needed again.
Here a block that has been used in this epoch is never evicted. When such blocks fill the cache, other samples are
fetched by their exact range. Either way a node fetches its share of the bytes about once per epoch.
"""

import contextlib
import fcntl
import functools
import hashlib
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path

from data_prep.dataset import Shard
from data_prep.files import Location, cache_home

BLOCK = 1 << 20
DEFAULT_LIMIT = 20 << 30
BLOCK_FILE = re.compile(r"[0-9a-f]{24}-\d+\.block")


def blocks_folder() -> Path:
    return cache_home() / "blocks"


class BlockCache:
    def __init__(self, limit: int) -> None:
        self.folder = blocks_folder()
        self.limit = limit
        self.start_epoch()

    def start_epoch(self) -> None:
        """Allow the blocks that were last used before this moment to be evicted."""
        self._epoch_start = time.time_ns()
        self._is_full = False

    def read(self, shard: Shard, version: str, offset: int, size: int, refresh: bool = False) -> bytes:
        """Read a range of a shard through the cache. With `refresh`, fetch its blocks again."""
        # Without ranges the server sends whole shards, so those are the blocks.
        block = BLOCK if _serves_ranges(shard.location) else shard.size
        prefix = hashlib.sha256(f"{version} {shard.location} {block}".encode()).hexdigest()[:24]
        pieces = []
        for start in range(offset - offset % block, offset + size, block):
            first = max(offset, start)
            stop = min(offset + size, start + block)
            file = self.folder / f"{prefix}-{start // block}.block"
            piece = None if refresh else _read_cached(file, first - start, stop - first)
            if piece is None and self._fill(file, shard, start, min(block, shard.size - start), refresh):
                piece = _read_cached(file, first - start, stop - first)
            if piece is None:
                piece = shard.location.read_range(first, stop - first)
                if len(piece) > stop - first:  # the server ignored the range and sent the whole shard
                    piece = piece[first:stop]
            pieces.append(piece)
        return b"".join(pieces)

    def _fill(self, file: Path, shard: Shard, start: int, size: int, refresh: bool) -> bool:
        """Fetch one block into the cache. Returns False if there is no room for it."""
        if self._is_full or size > self.limit:
            return False
        incoming = file.with_suffix(".incoming")
        with self._lock(f"fetch-{hashlib.sha256(file.name.encode()).hexdigest()[:2]}"):
            if file.exists() and not refresh:
                return True  # another process fetched it while this one waited
            try:
                file.unlink(missing_ok=True)
                if not self._reserve(incoming, size):
                    return False
                with open(incoming, "r+b") as opened:
                    opened.write(shard.location.read_range(start, size))
                with self._lock("ledger"):
                    incoming.replace(file)
            except OSError:  # a full disk only costs speed
                self._is_full = True
                incoming.unlink(missing_ok=True)
                return False
        return True

    def _reserve(self, incoming: Path, size: int) -> bool:
        """Create `incoming` at its full size, so that a recount includes fetches that are under way."""
        ledger = self.folder / "locks" / "bytes-in-use"
        with self._lock("ledger"):
            used = int(ledger.read_text() or self.limit) if ledger.exists() else self.limit
            if used + size > self.limit:
                used = self._evict(int(self.limit * 0.9) - size)
            if used + size > self.limit:
                self._is_full = True
                return False
            ledger.write_text(str(used + size))
            incoming.touch()
            os.truncate(incoming, size)
            return True

    def _evict(self, target: int) -> int:
        """Drop the oldest blocks of earlier epochs until `target` bytes are left; returns what is left."""
        blocks = []
        for file in self.folder.glob("*-*.*"):
            with contextlib.suppress(FileNotFoundError):
                status = file.stat()
                blocks.append((status.st_mtime_ns, status.st_size, file))
        used = sum(size for _, size, _ in blocks)
        for last_use, size, file in sorted(blocks):
            if used <= target or last_use >= self._epoch_start:
                break
            file.unlink(missing_ok=True)
            used -= size
        return used

    @contextlib.contextmanager
    def _lock(self, name: str) -> Iterator[None]:
        (self.folder / "locks").mkdir(parents=True, exist_ok=True)
        with open(self.folder / "locks" / name, "w") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield


@functools.cache
def _serves_ranges(location: Location) -> bool:
    return location.serves_ranges()


def _read_cached(file: Path, offset: int, size: int) -> bytes | None:
    try:
        with open(file, "rb") as opened:
            now = time.time_ns()
            os.utime(opened.fileno(), ns=(now, now))
            return os.pread(opened.fileno(), size, offset)
    except FileNotFoundError:
        return None
