"""`<storage>/.data`: the sources that were prepared for recipes, each with a note of where it came from."""

import contextlib
import fcntl
import os
import weakref
from collections.abc import Iterator

from data_prep.files import Location
from data_prep.manifest import Manifest, is_prepared
from pipelines.runtime.errors import UsageError

PREPARED_SOURCES = ".data"
CHECKED = "reading-checked"  # version 0.1.0 guessed at layouts, and its sets lack this file
FORMAT_VERSION = 1


def note_of(folder: Location) -> Location:
    """Locate a set's note. It outlives the set, so that a recipe that names the set can still find its source."""
    return folder.parent / f"{folder.name}.json"


def source_of(folder: Location) -> str | None:
    if folder.parent.name != PREPARED_SOURCES or not note_of(folder).is_file():
        return None
    note = note_of(folder).read_json()
    if (version := note.get("format_version")) != FORMAT_VERSION:
        raise UsageError(f"{note_of(folder)} has format {version}; this version reads {FORMAT_VERSION}")
    return note["source"]


def copy_with(fingerprint: str, storage: Location) -> Location | None:
    """Find the prepared source that holds this data."""
    folders = (storage / PREPARED_SOURCES / name for name in (storage / PREPARED_SOURCES).children())
    return next((one for one in folders if is_prepared(one) and Manifest.read(one).fingerprint == fingerprint), None)


def note_source(folder: Location, source: str) -> None:
    if not note_of(folder).is_file():
        with contextlib.suppress(OSError, UnicodeError):  # without a note, `clean` only leaves the set alone
            note_of(folder).write_json({"format_version": FORMAT_VERSION, "source": source})


def is_checked(folder: Location) -> bool:
    return (folder / CHECKED).is_file()


def mark_checked(folder: Location) -> None:
    if not is_checked(folder):
        with contextlib.suppress(OSError):  # on read-only storage, the source is only listed again
            (folder / CHECKED).write(b"")


def mark_in_use(folder: Location, user: object) -> None:
    """Keep `clean` from removing the set for as long as `user` exists.

    A lease would not do: commands that only read have none, and a run takes its own only after this.
    """
    with contextlib.suppress(OSError):
        if folder.is_local and folder.parent.name == PREPARED_SOURCES:
            descriptor = os.open(note_of(folder).path, os.O_RDONLY)
            weakref.finalize(user, os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_SH)


@contextlib.contextmanager
def if_unused(folder: Location) -> Iterator[bool]:
    """Yield whether no process has marked the set. If so, none can until the block ends."""
    if not folder.is_local:
        yield True
        return
    with open(note_of(folder).path, "r+b") as note:
        try:
            fcntl.flock(note, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            yield False
        else:
            yield True
