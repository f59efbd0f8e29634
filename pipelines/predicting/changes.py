"""Comparing the sources that a command names with those that a folder of predictions already has."""

import filecmp
import hashlib
import os
from collections import defaultdict

from data_prep.names import printable
from pipelines.predicting.listing import Source
from pipelines.runtime.errors import UsageError

MERGED = "merged"  # the stamp of rows that may have come from any of the sources in their URI, one on each line
SPANS = 8
SPAN_BYTES = 8 << 10


def compare(named: list[Source], planned: list[Source]) -> tuple[list[Source], set[Source]]:
    """Return the sources to answer for, and the planned ones whose rows they replace.

    A source replaces its own earlier state, and the one that it was moved or copied from. All other rows stay.
    """
    by_uri = {source.uri: source for source in planned}
    by_name = {source.name: source for source in planned}
    still_named = {source.uri for source in named}
    by_content = defaultdict(list)
    for source in planned:
        if source.uri not in still_named:
            by_content[source.digest or source.stamp].append(source)

    new = []
    outdated = {source for source in planned if source.stamp == MERGED and _is_named_again(source, still_named)}
    for source in named:
        earlier = by_uri.get(source.uri)
        if earlier and earlier.stamp == source.stamp:
            continue
        source = source._replace(digest=_digest(source.uri))
        namesake = by_name.get(source.name)
        if namesake and namesake is not earlier:
            if namesake.uri not in still_named and (_is_gone(namesake) or _are_alike(namesake, source)):
                outdated.add(namesake)
            else:  # the same relative path, from another folder
                source = source._replace(name=printable(source.uri))
        alike = by_content[source.digest or source.stamp]
        while alike and not earlier and namesake not in outdated:
            if (one := alike.pop()) not in outdated and _is_gone(one):
                earlier = one
        if earlier:
            outdated.add(earlier)
        new.append(source)
    return new, outdated


def _is_named_again(merged: Source, named: set[str]) -> bool:
    """Rows whose sources cannot be told apart are replaced all together, or not at all."""
    uris = merged.uri.split("\n")
    missing = [uri for uri in uris if not any(f"{one}/".startswith(f"{uri}/") for one in named)]
    if 0 < len(missing) < len(uris):
        raise UsageError(
            "an earlier release wrote these predictions, and did not note which archive each row came from. "
            f"Also name {', '.join(missing)}, or choose another --out."
        )
    return not missing


def _digest(uri: str) -> str:
    """Hash a local file's name and size, and some spans of it. Reading all of every file would be too slow."""
    if not uri.startswith("/") or not os.path.isfile(uri) or not os.access(uri, os.R_OK):
        return ""
    size = os.path.getsize(uri)
    digest = hashlib.blake2b(os.fsencode(f"{os.path.basename(uri)} {size}"), digest_size=12)
    with open(uri, "rb", buffering=0) as file:
        for offset in range(0, size, max(SPAN_BYTES, size // SPANS)):
            digest.update(os.pread(file.fileno(), SPAN_BYTES, offset))
    return digest.hexdigest()


def _is_gone(source: Source) -> bool:
    return source.uri.startswith("/") and not os.path.exists(source.uri)


def _are_alike(one: Source, other: Source) -> bool:
    are_files = os.path.isfile(one.uri) and os.path.isfile(other.uri)
    return one.stamp == other.stamp or (are_files and filecmp.cmp(one.uri, other.uri, shallow=False))
