"""Giving each item of a listing its split, before any shard is written."""

import itertools
import re
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from data_prep.errors import DataError
from data_prep.holdout import STRATIFIED, Draw, choose_holdout, held_by_content, one_sided_classes
from data_prep.index import content_ids
from data_prep.labels import CLASS_LABELS
from data_prep.listing import Item, Listing
from data_prep.writer import checksums

READING_THREADS = 8
FILES_AT_ONCE = 256


def with_splits(listing: Listing) -> list[Item]:
    """Take the items out of the listing. Those that name no split are for training."""
    unnamed = [item.name for item in listing.items if item.split is None]
    if 0 < len(unnamed) < len(listing.items):
        listing.warnings.append(f"{len(unnamed)} image(s) name no split, such as {unnamed[0]}; they count as train")
    items = [item if item.split else item._replace(split="train") for item in listing.items]
    listing.items.clear()  # one copy of a long list is enough
    return items


def group_by_pattern(listing: Listing, pattern: str) -> None:
    """Name each item's group by what a regular expression finds in its path: its parentheses, or else its match."""
    try:
        matches = [re.search(pattern, item.name) for item in listing.items]
    except re.error as error:
        raise DataError(f"the group pattern {pattern!r} is no regular expression: {error}") from error
    names = [match and "/".join(filter(None, match.groups() or [match[0]])) for match in matches]
    missed = [item.name for item, name in zip(listing.items, names, strict=True) if not name]
    if len(missed) == len(names) or (not missed and len(set(names)) == 1):
        found = "the same text in every path" if not missed else "nothing in any path"
        raise DataError(
            f"the group pattern {pattern!r} finds {found}, such as {listing.items[0].name}. "
            r"It is a regular expression, such as 'patient(\d+)'."
        )
    if missed:
        listing.warnings.append(f"The group pattern finds nothing in {len(missed)} path(s), such as {missed[0]}")
    listing.items = [item._replace(group=name or item.group) for item, name in zip(listing.items, names, strict=True)]


def hold_out(
    listing: Listing, items: list[Item], fraction: float, seed: int, draw: Draw, reads_files: bool = True
) -> list[str]:
    """Move some of the items to `val`, and return any warnings. Without `reads_files` the counts are an estimate."""
    labels = np.array([item.label for item in items])
    groups = [item.group for item in items]
    if draw != STRATIFIED:
        held = held_by_content(_ids(listing, items, reads_files), labels, groups, fraction, seed)
    else:
        held = choose_holdout(labels, groups, fraction, seed)
    for number in np.flatnonzero(held):
        items[number] = items[number]._replace(split="val")
    if not held.any():
        return ["The source has no val or test split; holding any out would leave a class with no images of its own"]
    if not reads_files and draw != STRATIFIED:
        return ["The hold-out depends on the files' bytes, which were not read; its size is an estimate"]
    return []


def lopsided_classes(listing: Listing, items: list[Item]) -> list[str]:
    """Warn, before a set exists, as its `holdout_warning` will."""
    labels = np.array([item.label for item in items])
    held = np.array([item.split == "val" for item in items])
    warning = listing.codec is CLASS_LABELS and one_sided_classes(labels, held, listing.classes)
    return [warning] if warning else []


def _ids(listing: Listing, items: list[Item], reads_files: bool) -> np.ndarray:
    sizes = np.array([item.size for item in items])
    if not reads_files:
        return content_ids(sizes, np.array([zlib.crc32(item.name.encode()) for item in items]))
    if listing.in_place:
        parts = [list(part) for _, part in itertools.groupby(items, key=lambda item: item.path)]
    else:
        parts = [items[start : start + FILES_AT_ONCE] for start in range(0, len(items), FILES_AT_ONCE)]
    with ThreadPoolExecutor(READING_THREADS) as pool:
        found = pool.map(checksums, parts, itertools.repeat(listing.in_place))
        return content_ids(sizes, np.concatenate(list(found)))
