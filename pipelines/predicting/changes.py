"""Comparing the sources that a command names with those that a folder of predictions already has."""

import filecmp
import os
from collections import defaultdict

from data_prep.names import printable
from pipelines.predicting.listing import Source


def compare(named: list[Source], planned: list[Source]) -> tuple[list[Source], set[Source]]:
    """Return the sources to answer for, and the planned ones whose rows they replace.

    A source replaces its own earlier state, and the one that it was moved or copied from. All other rows stay.
    """
    by_uri = {source.uri: source for source in planned}
    by_name = {source.name: source for source in planned}
    still_named = {source.uri for source in named}
    by_stamp = defaultdict(list)
    for source in planned:
        if source.uri not in still_named:
            by_stamp[source.stamp].append(source)

    new = []
    outdated = set()
    for source in named:
        earlier = by_uri.get(source.uri)
        if earlier and earlier.stamp == source.stamp:
            continue
        namesake = by_name.get(source.name)
        if namesake and namesake is not earlier:
            if namesake.uri not in still_named and (_is_gone(namesake) or _are_alike(namesake, source)):
                outdated.add(namesake)
            else:  # the same relative path, from another folder
                source = source._replace(name=printable(source.uri))
        alike = by_stamp[source.stamp]
        while alike and not earlier and namesake not in outdated:
            if (one := alike.pop()) not in outdated and _is_gone(one):
                earlier = one
        if earlier:
            outdated.add(earlier)
        new.append(source)
    return new, outdated


def _is_gone(source: Source) -> bool:
    return source.uri.startswith("/") and not os.path.exists(source.uri)


def _are_alike(one: Source, other: Source) -> bool:
    are_files = os.path.isfile(one.uri) and os.path.isfile(other.uri)
    return one.stamp == other.stamp or (are_files and filecmp.cmp(one.uri, other.uri, shallow=False))
