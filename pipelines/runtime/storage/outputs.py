"""The files that a user asks a command for. A command replaces only what it wrote itself, unless told to.

Before a file is written, a digest of its name and content is noted as a receipt. So a file that was edited since has
none, and a kill loses none. The receipts are kept in the cache, because users' programs list the output folders.
"""

import contextlib
import hashlib
import os
import sqlite3
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from data_prep.files import Location, cache_home
from pipelines.runtime.errors import UsageError
from pipelines.runtime.locations import output_location

RECEIPTS = "outputs.sqlite"


@dataclass(frozen=True)
class OutputLocation(Location):
    """A file or folder among the user's own. It guards every write and removal, whichever code makes them."""

    overwrite: bool = False

    def __truediv__(self, name: str) -> "OutputLocation":
        return OutputLocation(super().__truediv__(name).uri, self.overwrite)

    def write(self, data: bytes | memoryview, durable: bool = True) -> None:
        self.check()
        note_as_own(self, data)
        super().write(data, durable)

    def copy_from(self, folder: Path) -> list[str]:
        for name in os.listdir(folder):  # all first, so that a refusal leaves no mixture of old and new
            (self / name).check()
        return super().copy_from(folder)

    def remove(self) -> None:
        self.check()
        super().remove()

    def check(self) -> None:
        """Refuse to go on if this file may not be replaced. An empty one has nothing to lose."""
        if _is_folder(self):
            raise UsageError(f"{self} is a folder, so a file cannot be written there")
        if not self.overwrite and self.size() and not is_own_output(self):
            raise UsageError(
                f"{self} exists, and is not a file that Couplformer wrote on this machine, or was changed since. "
                "Choose another place, or pass --overwrite to replace it."
            )


def output_file(text: str, overwrite: bool, suffix: str, flag: str = "--out") -> OutputLocation:
    """Resolve the file that a flag names, and refuse now what would otherwise fail after the work."""
    file = OutputLocation(output_location(text).uri, overwrite)
    if not file.name.lower().endswith(suffix) or _is_folder(file):
        raise UsageError(f"{flag} must name {'an' if suffix[1] in 'aeiou' else 'a'} {suffix} file, not {text}")
    _check_is_writable(file.parent)
    file.check()
    return file


def output_folder(text: str, overwrite: bool, names: Iterable[str] = ()) -> OutputLocation:
    """Resolve the folder that a flag names. `names` are the files that may go into it, as far as they are known."""
    folder = OutputLocation(output_location(text).uri, overwrite)
    _check_is_writable(folder)
    for name in names:
        (folder / name).check()
    return folder


def is_own_output(file: Location) -> bool:
    """Tell whether a command wrote this file, as it is now."""
    receipt = _receipt(file, file.read())
    with contextlib.suppress(OSError, sqlite3.Error), _receipts() as receipts:
        return receipts.execute("SELECT 1 FROM receipts WHERE digest = ?", [receipt]).fetchone() is not None
    return False


def note_as_own(file: Location, content: bytes | memoryview) -> None:
    # Without a cache that can be written, the only loss is that a repeat needs --overwrite.
    with contextlib.suppress(OSError, sqlite3.Error), _receipts() as receipts:
        receipts.execute("INSERT OR IGNORE INTO receipts VALUES (?)", [_receipt(file, content)])


def _receipt(file: Location, content: bytes | memoryview) -> bytes:
    digest = hashlib.blake2b(os.fsencode(file.name) + b"\0", digest_size=16)
    digest.update(content)
    return digest.digest()


@contextlib.contextmanager
def _receipts() -> Iterator[sqlite3.Connection]:
    cache_home().mkdir(parents=True, exist_ok=True)
    with contextlib.closing(sqlite3.connect(cache_home() / RECEIPTS, isolation_level=None)) as connection:
        connection.execute("PRAGMA synchronous = OFF")  # there is one for each drawing
        connection.execute("CREATE TABLE IF NOT EXISTS receipts (digest BLOB PRIMARY KEY) WITHOUT ROWID")
        yield connection


def _is_folder(location: Location) -> bool:
    return location.path.is_dir() if location.is_local else not location.is_file() and bool(location.children())


def _check_is_writable(folder: Location) -> None:
    """Refuse a folder that cannot be made or written to. It is not made yet, so that a refused command leaves none."""
    if not folder.is_local:
        return
    nearest = next(path for path in (folder.path, *folder.path.parents) if path.exists())
    if not nearest.is_dir():
        raise UsageError(f"{nearest} is a file, so nothing can be written under it")
    if not os.access(nearest, os.W_OK):
        raise UsageError(f"{nearest} cannot be written to")
