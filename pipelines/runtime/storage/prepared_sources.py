"""`<storage>/.data`: the sources that were prepared for recipes, each with a note of where it came from."""

import contextlib
import fcntl
import os
import weakref
from collections.abc import Iterator

from data_prep.files import Location
from data_prep.manifest import Manifest, is_prepared
from data_prep.selection import WHOLE_SOURCE, Patterns
from pipelines.runtime.errors import UsageError

PREPARED_SOURCES = ".data"
PICTURE = "samples.png"
SIBLINGS_PICTURE = "siblings.png"
CHECKED = "reading-checked"  # it holds the `READING` by which the set was prepared, or with which it was compared
READING = "3"  # raise it when a release reads some source differently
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


def patterns_for(folder: Location, asked: Patterns = WHOLE_SOURCE) -> Patterns:
    """Return the patterns that apply to a path. A prepared source keeps its own, and other sets take none."""
    if source_of(folder) and not any(asked):
        note = note_of(folder).read_json()
        return Patterns(tuple(note.get("include", ())), tuple(note.get("exclude", ())), note.get("group"))
    if any(asked) and not source_of(folder) and is_prepared(folder):
        keys = "data.group_pattern" if asked.group else "data.include and data.exclude"
        raise UsageError(f"{folder} is already a prepared set, so {keys} cannot apply")
    return asked


def copy_with(fingerprint: str, storage: Location, signature: str = "") -> Location | None:
    """Find the prepared source that holds this data, and whose source had this signature."""
    home = storage / PREPARED_SOURCES
    folders = (home / name for name in home.children() if name.endswith(signature))
    return next((one for one in folders if is_prepared(one) and Manifest.read(one).fingerprint == fingerprint), None)


def copies_of(source: str, storage: Location) -> list[Location]:
    """Find the sets that were prepared from a source, as it is or as it was."""
    home = storage / PREPARED_SOURCES
    return [home / name for name in sorted(home.children()) if source_of(home / name) == source]


def note_source(folder: Location, source: str, patterns: Patterns) -> None:
    if not note_of(folder).is_file():
        chosen = patterns._asdict() if any(patterns) else {}
        with contextlib.suppress(OSError, UnicodeError):  # without a note, `clean` only leaves the set alone
            note_of(folder).write_json({"format_version": FORMAT_VERSION, "source": source} | chosen)


def is_checked(folder: Location) -> bool:
    return (folder / CHECKED).is_file() and (folder / CHECKED).read() == READING.encode()


def mark_checked(folder: Location) -> None:
    if not is_checked(folder):
        with contextlib.suppress(OSError):  # on read-only storage, the source is only listed again
            (folder / CHECKED).write(READING.encode())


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
