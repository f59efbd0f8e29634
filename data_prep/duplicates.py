"""Finding images that a source puts in more than one class."""

import os
from collections.abc import Hashable, Iterable

import numpy as np
import pyarrow as pa

from data_prep.errors import DataError
from data_prep.files import Location
from data_prep.index import exact_ids, stored_ids
from data_prep.labels import CLASS_LABELS
from data_prep.listing import Item, Listing
from data_prep.writer import Part, ShardJob

MOST_COMPARED = 2000  # sets of copies whose bytes are read again
FEW = 3  # so few copies are a slip, even in a tiny set

Copies = list[Item]


def among_written(listing: Listing, jobs: list[ShardJob], parts: list[Part]) -> list[Copies]:
    """Find the copies by the checksums that writing the shards has given."""
    if listing.codec is not CLASS_LABELS or listing.in_place:
        return []
    rows = pa.concat_tables([part.rows for part in parts])
    contents = exact_ids(stored_ids(rows), rows["adler32"].to_numpy())
    order = np.argsort(contents)
    labels = rows["label"].to_numpy()
    clashes = (np.diff(contents[order]) == 0) & (np.diff(labels[order]) != 0)
    clashing = np.flatnonzero(np.isin(contents, contents[order[1:][clashes]]))
    items = [item for job in jobs for item in job.items]  # a sample's key is its place in this list
    keys = rows["key"].take(clashing).to_pylist()
    suspects = _in_several_classes(zip(contents[clashing].tolist(), (items[int(key)] for key in keys), strict=True))
    # In a large set a few checksums agree by chance. Thousands do not.
    return suspects if len(suspects) > MOST_COMPARED else _with_equal_bytes(suspects)


def among_namesakes(listing: Listing, items: list[Item]) -> list[Copies]:
    """Find the copies that have kept their file name. A dry run has no time to read every file."""
    if listing.codec is not CLASS_LABELS or listing.in_place:
        return []
    suspects = _in_several_classes(((item.name.rpartition("/")[2], item.size), item) for item in items)
    compared: list[Copies] = []
    files_left = 2 * MOST_COMPARED
    for copies in suspects:
        files_left -= len(copies)
        if files_left < 0:
            break
        compared.append(copies)
    return _with_equal_bytes(compared)


def warning(listing: Listing, found: list[Copies], total: int, may_refuse: bool) -> str | None:
    """Describe the copies, or refuse class folders in which most images are such copies."""
    if not found:
        return None
    example = min((sorted(copies, key=lambda item: item.name) for copies in found), key=lambda copies: copies[0].name)
    other = next(item for item in example if item.label != example[0].label)
    names = f"{example[0].name} and {other.name}"
    message = f"{len(found)} image(s) are in more than one class, such as {names}, which are the same file"
    are_most = len(found) > FEW and 2 * sum(map(len, found)) > total
    if are_most and may_refuse and listing.layout == "folders":
        raise DataError(
            f"{message}. That is most of the source. One folder may be a copy of another, or the images may have "
            "several labels. In that case keep each image once, and list its labels in a table: `a.jpg,cat;dog` under "
            "the header `path,labels`. To go on anyway, pass --layout folders."
        )
    return f"{message}. The likely cause is a file that was copied instead of moved, or an image with two labels"


def _with_equal_bytes(suspects: list[Copies]) -> list[Copies]:
    found = []
    for copies in suspects:
        readable = [item for item in copies if item.size and os.access(item.path, os.R_OK)]
        contents = (Location(item.path).read_range(item.offset, item.size) for item in readable)
        found += _in_several_classes(zip(map(hash, contents), readable, strict=True))
    return found


def _in_several_classes(keyed: Iterable[tuple[Hashable, Item]]) -> list[Copies]:
    groups: dict[Hashable, Copies] = {}
    for key, item in keyed:
        groups.setdefault(key, []).append(item)
    return [group for group in groups.values() if any(item.label != group[0].label for item in group)]
