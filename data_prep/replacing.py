"""Replacing a prepared set, so that its folder holds a whole set at every moment.

The new set is written into a folder inside the old one. One write of the manifest then makes it the set, and its files
move up while the manifest still points at their copies. Nothing needs a rename, which object stores lack.
"""

from dataclasses import replace

from data_prep.files import Location
from data_prep.manifest import INDEX, REPLACEMENT, Manifest


def swap_in(new: Manifest, old: Manifest, out: Location) -> Manifest:
    """Make the set that was written into `out / REPLACEMENT` the one in `out`."""
    switched = replace(new, replaces=old.own_shards)
    switched.write(out)
    return settled(switched, out)


def settled(manifest: Manifest, out: Location) -> Manifest:
    """Finish a replacement, if one has begun."""
    if manifest.replaces is None:
        return manifest
    for name in set(manifest.replaces).difference(manifest.shards):
        (out / name).remove()
    for name in [*manifest.own_shards, INDEX]:
        (out / REPLACEMENT / name).copy_to(out / name)
    manifest = replace(manifest, replaces=None)
    manifest.write(out)
    (out / REPLACEMENT).remove()
    return manifest
