"""WebDataset shards that someone else made: an image and a label per sample. They are indexed where they lie.

Only tar headers, images and labels are read. No other member is decoded, so none can be unpickled.
"""

import io
import itertools
import math
import os
import re
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np
from braceexpand import braceexpand

from data_prep.errors import DataError
from data_prep.files import Location
from data_prep.listing import Item, Listing
from data_prep.manifest import is_output
from data_prep.names import is_clutter, is_image_name, printable, some_of, split_in_name
from data_prep.order import sortedness
from data_prep.selection import EVERYTHING, Selection
from data_prep.sources import shard_labels
from data_prep.sources.archives import naming_damage, tar_members
from data_prep.sources.shard_labels import Label
from data_prep.text import decode

CLASS_NAMES = ("classes.txt", "classnames.txt")
MEMBERS_SAMPLED = 32
MOST_SHARDS = 1_000_000
LARGEST_LABEL_BYTES = 1 << 20


def matches(path: Path, selection: Selection = EVERYTHING) -> bool:
    """Tell shards from archives, in which a text or JSON file beside an image may hold its boxes or its caption."""
    shards = [shard for shard in shards_at(Location.of(path)) if selection.keeps(shard.uri)]
    try:
        with tarfile.open(shards[0].path, "r:") as tar:
            members = [member for member in itertools.islice(tar, MEMBERS_SAMPLED) if _is_content(member)]
            if any(member.name.lower().endswith(".cls") for member in members):
                return True
            samples = [list(group) for _, group in itertools.groupby(members, key=_key)]
            labelled = list(filter(_may_be_a_sample, samples))
            if not labelled or len(shards) > 1:
                return bool(labelled)
            found = [_label_of(one, tar.fileobj, shards[0]) for one in labelled]  # type: ignore[arg-type]
    except (IndexError, tarfile.TarError, DataError):
        return False
    label, member = found[0]
    is_in_a_folder = "/" in member.name.removeprefix("./")
    # In folders, which may be the classes, words are labels only if they vary and repeat as classes do.
    are_like_classes = 1 < len({label for label, _ in found}) <= len(found) / 2
    return _suffix(member) == "json" or label.number is not None or not is_in_a_folder or are_like_classes


def read(path: Path | Location, work: Path, selection: Selection = EVERYTHING) -> Listing:
    source = Location.of(path)
    folder = folder_of(source)
    unused: set[str] = set()
    samples: list[tuple[Item, Label]] = []
    for shard in shards_at(source):
        if selection.keeps(shard.uri):
            samples += _samples(shard, shard.uri.removeprefix(f"{folder}/"), unused)
    if not samples:
        raise DataError(f"{source} holds no uncompressed .tar shards with an image and a label per sample")
    class_list = class_list_of(source)
    names = [line.strip() for line in decode(class_list.read()).text.strip().splitlines()] if class_list else None
    classes, items = shard_labels.numbered(samples, names, str(source))
    listing = Listing(classes, items, in_place=True, layout="webdataset")
    listing.explained = {class_list.uri} if class_list else set()
    if unused:
        listing.warnings.append(f"Did not use the samples' {some_of(sorted(unused))} members")
    trained = np.array([item.label for item in items if item.split in (None, "train")])
    if len(trained) >= 8 and sortedness(trained) > 0.5:
        listing.warnings.append(
            "These shards are sorted by class. Global batches are still mixed, but each worker, and so mixup and "
            "batch norm, will see few classes at a time. Preparing from the original images shuffles them."
        )
    return listing


def is_pattern(source: Location) -> bool:
    """Tell whether a source is one such as `train-{000..099}.tar`. A file that has braces in its name is not."""
    return source.uri.endswith(".tar") and bool(re.search(r"\{.*(,|\.\.).*\}", source.uri)) and not source.is_file()


def shards_at(root: Location) -> list[Location]:
    """List the tars at `root`: the file, those of a pattern, or those in the folder and in its splits' folders."""
    if is_pattern(root):
        return _expanded(root)
    if root.name.endswith(".tar") and root.is_file():
        return [root]
    names = [name for name in root.children() if not is_clutter(name)]
    found = [root / name for name in names if name.endswith(".tar")]
    for folder in (root / name for name in names if split_in_name(name) and not name.endswith(".tar")):
        if not is_output(folder):
            found += [folder / name for name in folder.children() if name.endswith(".tar") and not is_clutter(name)]
    return found


def folder_of(source: Location) -> Location:
    """Return the folder from which the shards' names start."""
    if is_pattern(source):
        return Location(os.path.commonprefix([shard.uri for shard in _expanded(source)])).parent
    return source.parent if source.name.endswith(".tar") and source.is_file() else source


def class_list_of(source: Location) -> Location | None:
    folder = folder_of(source)
    return next((folder / name for name in CLASS_NAMES if (folder / name).is_file()), None)


def _expanded(pattern: Location) -> list[Location]:
    ranges = re.findall(r"\{(-?\d+)\.\.(-?\d+)", pattern.uri)
    uris: list[str] = []
    # The library holds each range in memory, so their sizes are checked first.
    if math.prod(abs(int(last) - int(first)) + 1 for first, last in ranges) <= MOST_SHARDS:
        try:
            uris = list(itertools.islice(braceexpand(pattern.uri, escape=False), MOST_SHARDS + 1))
        except ValueError:
            raise DataError(f"{pattern} does not exist, and its braces do not match") from None
    if not 0 < len(uris) <= MOST_SHARDS:
        raise DataError(f"{pattern} stands for more than {MOST_SHARDS:,} shards")
    return list(map(Location, dict.fromkeys(uris)))


def _samples(shard: Location, name: str, unused: set[str]) -> Iterator[tuple[Item, Label]]:
    """Yield each sample's image and label, and add the suffixes of its other members to `unused`."""
    stream = open(shard.path, "rb") if shard.is_local else io.BytesIO(shard.read())  # noqa: SIM115
    split = split_in_name(name)
    with stream, naming_damage(shard), tarfile.open(fileobj=stream, mode="r:") as tar:
        for key, group in itertools.groupby(filter(_is_content, tar_members(tar, shard)), key=_key):
            members = list(group)
            images = [member for member in members if is_image_name(member.name)]
            if len(images) > 1:  # `0.png` and not `0.mask.png`
                images = [member for member in images if "." not in _suffix(member)] or images
            if not images and not any(member.name.lower().endswith(".cls") for member in members):
                continue
            if len(images) != 1:
                raise DataError(f"{shard}: the sample {key!r} needs one image and its label, next to each other")
            image = images[0]
            label, used = _label_of(members, stream, shard)
            unused.update(f".{printable(_suffix(member))}" for member in members if member not in (image, used))
            yield Item(printable(f"{name}:{image.name}"), 0, split, shard.uri, image.offset_data, image.size), label


def _label_of(members: list[tarfile.TarInfo], stream: IO[bytes], shard: Location) -> tuple[Label, tarfile.TarInfo]:
    """Read a sample's label from the first of its members that holds one."""
    problems = []
    for suffix in shard_labels.SUFFIXES:
        for member in (member for member in members if _suffix(member).rpartition(".")[2] == suffix):
            stream.seek(member.offset_data)
            try:
                return shard_labels.label_in(stream.read(min(member.size, LARGEST_LABEL_BYTES)), suffix), member
            except ValueError as error:
                problems.append(f"{printable(member.name)} {error}")
        if problems and suffix == "cls":
            break
    seen = "; ".join(problems) or "it needs a .cls, .json or .txt member next to its image"
    raise DataError(f"{shard}: the sample {_key(members[0])!r} has no label: {seen}")


def _may_be_a_sample(members: list[tarfile.TarInfo]) -> bool:
    names = [member.name.lower() for member in members]
    return any(map(is_image_name, names)) and any(name.endswith((".json", ".txt")) for name in names)


def _is_content(member: tarfile.TarInfo) -> bool:
    return member.isfile() and not is_clutter(member.name.rsplit("/", 1)[-1])


def _key(member: tarfile.TarInfo) -> str:
    """Return a member's sample key, by WebDataset's rule: everything up to the first dot of the file's name."""
    folder, slash, name = member.name.rpartition("/")
    return folder + slash + name.partition(".")[0]


def _suffix(member: tarfile.TarInfo) -> str:
    return member.name.rpartition("/")[2].partition(".")[2].lower()
