"""Readers for the layouts that users' data comes in, and the choice between them."""

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

from data_prep.errors import DataError
from data_prep.files import Location
from data_prep.listing import Listing, files_under
from data_prep.sources import digits, folders

NAMED = {"digits": digits.read}


def resolve(source: str | Path) -> str:
    """A data set's name, or an absolute path that exists. A local file wins over a name."""
    if str(source) in NAMED and not os.path.exists(source):
        return str(source)
    location = Location.of(source)
    if not location.path.exists():
        raise DataError(f"{location} does not exist (data sets known by name: {', '.join(NAMED)})")
    return location.uri


def read(source: str, work: Path, layout: str | None = None) -> Listing:
    return NAMED[source](work) if source in NAMED else folders.read(Path(source), work)


def signature(source: str, out: Location) -> str:
    """Changes whenever a file of the source does. `out` is left out, in case it lies inside the source."""
    digest = hashlib.sha256(os.fsencode(source))
    for path, size, modified in _file_states(source, out):
        digest.update(os.fsencode(f"{path}\0{size}\0{modified}\n"))
    return digest.hexdigest()[:12]


def last_change(source: str, out: Location) -> int:
    return max((modified for _, _, modified in _file_states(source, out)), default=0)


def _file_states(source: str, out: Location) -> Iterator[tuple[str, int, int]]:
    for path in [] if source in NAMED else files_under(source):
        if not path.startswith(f"{out}/") and os.path.exists(path):
            status = os.stat(path)
            yield path, status.st_size, status.st_mtime_ns
