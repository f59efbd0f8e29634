"""The state of a source's files, by which a change is noticed without reading them."""

import hashlib
import os
from collections.abc import Iterable, Iterator

from data_prep.files import Location, Stamp
from data_prep.listing import files_under
from data_prep.names import is_image_name
from data_prep.sources import coco, downloads, foreign_shards
from data_prep.sources.tables import discovery, text


def signature(source: str, out: Location) -> str:
    """Hash the names, sizes and times of the source's files. `out` is left out, in case it lies inside the source."""
    digest = hashlib.sha256(os.fsencode(source))
    for path, (size, modified, tag) in _stamps(source, out):
        digest.update(os.fsencode(f"{path}\0{size}\0{modified}{tag}\n"))
    return digest.hexdigest()[:12]


def last_change(source: str, out: Location) -> int:
    """Return the time, in nanoseconds, at which a file of the source was last modified."""
    return max((stamp.modified for _, stamp in _stamps(source, out)), default=0)


def _stamps(source: str, out: Location) -> Iterator[tuple[str, Stamp]]:
    if source == "digits" or source in downloads.NAMES:
        return
    source_is_in_out = source.startswith(f"{out}/")
    for path in _files_of(Location.of(source)):
        is_own_output = path.startswith(f"{out}/") and not source_is_in_out
        if not is_own_output and (stamp := Location(path).stamp()):
            yield path, stamp


def _files_of(source: Location) -> Iterable[str]:
    if source.is_local and source.path.is_dir():
        return files_under(source.uri)
    if not source.is_local or source.uri.endswith(".tar"):
        files = [*foreign_shards.shards_at(source), foreign_shards.class_list_of(source)]
        return [file.uri for file in files if file]
    if text.is_table_file(source.path):
        return [source.uri, *discovery.files_named_in(source.path)]
    if coco.matches(source.path):
        return [source.uri, *filter(is_image_name, files_under(coco.root_of(source.path)))]
    return [source.uri]
