"""WebDataset shards that someone else made: an image and a `.cls` per sample. They are indexed where they lie.

Only tar headers, images and labels are read. No other member is decoded, so none can be unpickled.
"""

import io
import itertools
import tarfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from data_prep.errors import DataError
from data_prep.files import Location
from data_prep.listing import Item, Listing, numbered_classes
from data_prep.manifest import is_output
from data_prep.names import is_clutter, is_image_name, printable, split_in_name
from data_prep.sources.archives import naming_damage, tar_members
from data_prep.text import decode

CLASS_NAMES = ("classes.txt", "classnames.txt")
MEMBERS_SAMPLED = 32


def matches(path: Path) -> bool:
    shards = shards_at(Location.of(path))
    try:
        with tarfile.open(shards[0].path, "r:") as tar:
            return any(member.name.lower().endswith(".cls") for member in itertools.islice(tar, MEMBERS_SAMPLED))
    except (IndexError, tarfile.TarError):
        return False


def read(path: Path | Location, work: Path) -> Listing:
    root = Location.of(path)
    items: list[Item] = []
    for shard in shards_at(root):
        name = shard.name if shard == root else shard.uri.removeprefix(f"{root}/")
        items += _samples(shard, name)
    if not items:
        raise DataError(f"{root} holds no uncompressed .tar shards with an image and a .cls member per sample")
    listing = Listing(numbered_classes(items, _class_names(root)), items, in_place=True, layout="webdataset")
    if _is_sorted_by_class(np.array([item.label for item in items if item.split in (None, "train")])):
        listing.warnings.append(
            "These shards are sorted by class. Global batches are still mixed, but each worker, and so mixup and "
            "batch norm, will see few classes at a time. Preparing from the original images shuffles them."
        )
    return listing


def shards_at(root: Location) -> list[Location]:
    """List the tars at `root`: the file itself, or those in the folder and in its folders named as splits."""
    if root.name.endswith(".tar") and root.is_file():
        return [root]
    names = [name for name in root.children() if not is_clutter(name)]
    found = [root / name for name in names if name.endswith(".tar")]
    for folder in (root / name for name in names if split_in_name(name) and not name.endswith(".tar")):
        if not is_output(folder):
            found += [folder / name for name in folder.children() if name.endswith(".tar") and not is_clutter(name)]
    return found


def _samples(shard: Location, name: str) -> Iterator[Item]:
    stream = open(shard.path, "rb") if shard.is_local else io.BytesIO(shard.read())  # noqa: SIM115
    split = split_in_name(name)
    with stream, naming_damage(shard), tarfile.open(fileobj=stream, mode="r:") as tar:
        files = (m for m in tar_members(tar, shard) if m.isfile() and not is_clutter(m.name.rsplit("/", 1)[-1]))
        for key, group in itertools.groupby(files, key=_key):
            members = list(group)
            images = [member for member in members if is_image_name(member.name)]
            if len(images) > 1:  # `0.png` and not `0.mask.png`
                images = [member for member in images if "." not in member.name[len(key) + 1 :]]
            labels = [member for member in members if member.name.lower().endswith(".cls")]
            if not images and not labels:
                continue
            if len(images) != 1 or len(labels) != 1:
                raise DataError(f"{shard}: the sample {key!r} needs one image and one .cls member, next to each other")
            stream.seek(labels[0].offset_data)
            label = stream.read(min(labels[0].size, 32)).strip()
            if not label.isdigit():
                raise DataError(f"{shard}: {labels[0].name} should hold a class number, not {label!r}")
            image = images[0]
            yield Item(printable(f"{name}:{image.name}"), int(label), split, shard.uri, image.offset_data, image.size)


def _key(member: tarfile.TarInfo) -> str:
    """Return a member's sample key, by WebDataset's rule: everything up to the first dot of the file's name."""
    folder, slash, name = member.name.rpartition("/")
    return folder + slash + name.partition(".")[0]


def _class_names(root: Location) -> list[str] | None:
    folder = root.parent if root.name.endswith(".tar") else root
    file = next((folder / name for name in CLASS_NAMES if (folder / name).is_file()), None)
    if file is None:
        return None
    return [line.strip() for line in decode(file.read()).text.strip().splitlines()]


def _is_sorted_by_class(labels: np.ndarray) -> bool:
    """Tell whether neighbours share their label far more often than they would by chance."""
    if len(labels) < 8:
        return False
    chance = ((np.bincount(labels) / len(labels)) ** 2).sum()
    return bool((labels[1:] == labels[:-1]).mean() > (1 + chance) / 2)
