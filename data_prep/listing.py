"""What every source reader returns: where each image's bytes lie, with its label and split."""

import math
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from data_prep.errors import DataError
from data_prep.labels import CLASS_LABELS, LabelCodec, MaskReading
from data_prep.names import is_clutter, printable
from data_prep.tree import Tree

MAX_CLASSES = 1_000_000


class Item(NamedTuple):
    name: str  # as the user knows it
    label: int
    split: str | None
    path: str
    offset: int
    size: int
    raw_shape: tuple[int, ...] | None = None  # for bare uint8 pixels: (H, W) or (3, H, W)
    group: str | None = None
    annotation: str | None = None  # what the codec stores besides the class number, as text


class Objects(NamedTuple):
    """What a detection source says beyond its classes' names."""

    category_ids: list[int]  # its own number for each label
    masks: bool
    dropped: int  # boxes with no area


class MaskValues(NamedTuple):
    """What a segmentation source says beyond its classes' names."""

    values: list[int]  # each class's value in the stored masks; never 255
    has_255: bool  # whether 255 occurs in them, which is unlabelled unless a recipe ignores another value
    reading: MaskReading | None = None


@dataclass
class Listing:
    classes: list[str]
    items: list[Item]
    in_place: bool = False  # the items lie in WebDataset shards that are to be indexed, not copied
    warnings: list[str] = field(default_factory=list)
    codec: LabelCodec = CLASS_LABELS
    objects: Objects | None = None
    mask_values: MaskValues | None = None
    class_shares: list[float] | None = None  # as the manifest has them
    explained: set[str] = field(default_factory=set)  # the files besides the items that the reader used or warned of
    layout: str = ""  # the reader's name, which `sources.read` fills in


def entries(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not is_clutter(path.name))


def subfolders(folder: Path) -> list[Path]:
    with os.scandir(folder) as found:
        return sorted(Path(entry.path) for entry in found if _is_folder(entry) and not is_clutter(entry.name))


def _is_folder(entry: os.DirEntry[str]) -> bool:
    return os.path.isdir(entry.path) if entry.is_symlink() else entry.is_dir()  # `is_dir` raises on a link to itself


def files_under(folder: Path | str) -> list[str]:
    """List every file at any depth, in sorted order."""
    tree = Tree(str(folder))
    if tree.denied:
        raise tree.denied[0]
    return tree.files()


def file_item(path: str, name: str, label: int, split: str | None, group: str | None = None) -> Item:
    try:
        size = os.stat(path).st_size
    except (OSError, ValueError):
        size = 0  # it is reported with the other unreadable files, when it is opened
    return Item(printable(name), label, split, path, 0, size, group=group)


def spool_pixels(pixels: np.ndarray, labels: Iterable[int], name: str, split: str | None, work: Path) -> list[Item]:
    """Write an array of images to a file, so that any worker can read its own, and return their items."""
    file = work / f"{name}.pixels"
    np.ascontiguousarray(pixels, dtype=np.uint8).tofile(file)
    shape = pixels.shape[1:]
    path = str(file)
    size = math.prod(shape)
    return [
        Item(f"{name}[{number}]", int(label), split, path, number * size, size, shape)
        for number, label in enumerate(labels)
    ]


def numbered_classes(items: list[Item], names: list[str] | None) -> list[str]:
    """Return the class names of a source that numbers its classes itself. Its numbers are kept, gaps included."""
    limit = len(names) if names else MAX_CLASSES
    if wrong := next((item for item in items if not 0 <= item.label < limit), None):
        raise DataError(f"{wrong.name} has the label {wrong.label}; labels must lie between 0 and {limit - 1}")
    return names or [str(label) for label in range(max(item.label for item in items) + 1)]
