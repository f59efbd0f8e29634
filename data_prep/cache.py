"""A bounded folder of blocks of remote shards, shared by all processes of a node.

Each process says which blocks it still needs, and those are never evicted. Of the others, the oldest go first.
"""

import contextlib
import fcntl
import functools
import hashlib
import os
import re
import shutil
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO

from data_prep.files import Location, cache_home

DEFAULT_LIMIT = -1  # stands for `SHARE_OF_DISK`
SHARE_OF_DISK = 0.5  # of the free space, with the cache's own blocks counted as free
BLOCK_FILE = re.compile(r"[0-9a-f]{24}-\d+\.block")
# Where machine images for GPUs mount their local NVMe disks for scratch files.
SCRATCH_MOUNTS = (
    "/opt/dlami/nvme",
    "/mnt/local_storage",
    "/local_disk0",
    "/mnt/localssd",
    "/mnt/resource_nvme",
    "/raid",
)


def blocks_folder() -> Path:
    """Return `$COUPLFORMER_CACHE/blocks`, else a folder on the largest scratch disk, else one in the usual cache."""
    mounts = [] if os.environ.get("COUPLFORMER_CACHE") else filter(os.path.ismount, SCRATCH_MOUNTS)
    for mount in sorted(mounts, key=lambda mount: shutil.disk_usage(mount).total, reverse=True):
        folder = Path(mount, f"couplformer-{os.getuid()}")
        with contextlib.suppress(OSError):
            folder.mkdir(mode=0o700, exist_ok=True)
            if folder.lstat().st_uid == os.getuid():  # others can write to such a disk too
                return folder / "blocks"
    return cache_home() / "blocks"


class BlockCache:
    def __init__(self, limit: int) -> None:
        self.asked_limit = limit
        self._holds: IO[str] | None = None
        self._full_until = 0.0

    @functools.cached_property
    def folder(self) -> Path:
        return blocks_folder()

    @functools.cached_property
    def limit(self) -> int:
        if self.asked_limit != DEFAULT_LIMIT:
            return self.asked_limit
        disk = shutil.disk_usage(next(folder for folder in (self.folder, *self.folder.parents) if folder.exists()))
        return int(SHARE_OF_DISK * (disk.free + sum(size for _, size, _ in self._blocks())))

    def read(self, name: str, offset: int, size: int) -> bytes | None:
        try:
            return Location(f"{self.folder}/{name}").read_range(offset, size)
        except OSError:
            return None

    def fill(self, name: str, size: int, fetch: Callable[[], bytes]) -> bool:
        """Put a block into the cache unless it is there. Returns False if there is no room for it."""
        file = self.folder / name
        incoming = file.with_suffix(".incoming")
        with contextlib.suppress(OSError):
            os.utime(file)
            return True
        if size > self.limit or time.monotonic() < self._full_until:
            return False
        try:
            with self._lock(f"fetch-{hashlib.sha256(name.encode()).hexdigest()[:3]}"):
                if file.exists():
                    return True  # another process fetched it while this one waited
                if not self._reserve(incoming, size):
                    return False
                try:
                    with open(incoming, "r+b") as opened:
                        opened.write(fetch())
                    with self._lock("ledger"):
                        incoming.replace(file)
                finally:
                    incoming.unlink(missing_ok=True)
        except OSError:  # a full or read-only disk only costs speed
            self._full_until = time.monotonic() + 60
            return False
        return True

    def drop(self, name: str) -> None:
        with contextlib.suppress(OSError):
            (self.folder / name).unlink()

    def hold(self, names: Iterable[str]) -> None:
        """Keep these blocks from eviction, in place of those held before, for as long as this process lives."""
        with contextlib.suppress(OSError), self._lock("ledger"):
            if self._holds is None:
                self._holds = open(self.folder / "locks" / f"holds-{uuid.uuid4().hex}", "w")  # noqa: SIM115
                fcntl.flock(self._holds, fcntl.LOCK_EX)
            self._holds.seek(0)
            self._holds.write(" ".join(names))
            self._holds.truncate()
            self._holds.flush()

    def release(self) -> None:
        holds, self._holds = self._holds, None
        if holds:
            with contextlib.suppress(OSError), holds:
                os.unlink(holds.name)

    def _reserve(self, incoming: Path, size: int) -> bool:
        """Create `incoming` at its full size, so that a recount includes fetches that are under way."""
        ledger = self.folder / "locks" / "bytes-in-use"
        with self._lock("ledger"):
            started = time.monotonic()
            used = int(ledger.read_text() or self.limit) if ledger.exists() else self.limit
            if used + size > self.limit:
                used = self._evict(int(self.limit * 0.9) - size)
            if used + size > self.limit:
                ledger.write_text(str(used))
                if self.limit > 64 * size:  # counting that many blocks is slow, so it must not happen for each refusal
                    self._full_until = started + 20 * (time.monotonic() - started)
                return False
            ledger.write_text(str(used + size))
            incoming.touch()
            os.truncate(incoming, size)
            return True

    def _evict(self, target: int) -> int:
        """Drop the oldest blocks that nobody holds until `target` bytes are left; returns what is left."""
        blocks = sorted(self._blocks())
        held = self._held()
        used = sum(size for _, size, _ in blocks)
        for _, size, file in blocks:
            if used > target and f"{file.stem}.block" not in held:
                file.unlink(missing_ok=True)
                used -= size
        return used

    def _blocks(self) -> Iterator[tuple[int, int, Path]]:
        for file in self.folder.glob("*-*.*"):
            with contextlib.suppress(FileNotFoundError):
                status = file.stat()
                yield status.st_mtime_ns, status.st_size, file

    def _held(self) -> set[str]:
        held = set()
        for file in (self.folder / "locks").glob("holds-*"):
            with contextlib.suppress(FileNotFoundError), open(file) as holds:
                try:
                    fcntl.flock(holds, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:
                    held |= set(holds.read().split())
                else:
                    file.unlink()  # its process was killed
        return held

    @contextlib.contextmanager
    def _lock(self, name: str) -> Iterator[None]:
        (self.folder / "locks").mkdir(parents=True, exist_ok=True)
        with open(self.folder / "locks" / name, "w") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield
