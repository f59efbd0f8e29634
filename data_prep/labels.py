"""How each kind of label is stored in a shard and read back: one codec per kind.

A set's fingerprint depends on the exact bytes that a codec writes. Changing them would make every run on such a set
look as if its data had changed.
"""

import io
import json
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict

import numpy as np
import pyarrow as pa
from PIL import Image

from data_prep.errors import DataError
from data_prep.images import UnreadableImageError
from data_prep.mask_files import MaskNote, stored_png
from data_prep.names import printable

if TYPE_CHECKING:
    from data_prep.listing import Item
    from data_prep.manifest import Manifest


class NamedBox(NamedTuple):
    name: str
    box: tuple[float, ...]  # x, y, width and height, as shares of the image's size


class MaskReading(TypedDict):
    """How a source's masks were read. A model keeps it, to read other masks in the same way."""

    layout: str
    list: str | None  # a digest of the class list, if the names came from one
    keys: Sequence[Sequence[str]]  # for each class, what stands for it in the source, such as `255` and `#ffffff`


class LabelCodec:
    """One kind of label. Every sample also has a class number in the index, by which a hold-out is stratified."""

    task: str  # as the manifest names it
    member: str | None = None  # the suffix of the tar member that holds the label, unless the index holds all of it
    summary_keys: tuple[str, ...] = ()  # the manifest's fields that `prepare --json` adds for this kind

    def encode(self, item: "Item") -> dict[str, bytes]:
        """Return the members to store after the image, by suffix and in their order."""
        raise NotImplementedError

    def decode(self, numbers: np.ndarray, read_members: Callable[[], list[bytes]]) -> Any:
        """Return some samples' labels, from their class numbers or from their `member`s."""
        raise NotImplementedError

    def labelled_size(self, item: "Item") -> tuple[int, int] | None:
        """Return the width and height that the image must have, if the label refers to its pixels."""
        return None

    def size_in(self, label: Any) -> tuple[int, int] | None:
        """Return the same from a decoded label."""
        return None

    def wrong_size(self, item: "Item", size: tuple[int, int]) -> str:
        """Say that an image has `size` instead of its `labelled_size`."""
        return "it is {} x {} pixels, but annotated as {} x {}".format(*size, *self.labelled_size(item) or ())

    def describe(self, manifest: "Manifest") -> str:
        """Say what the labels hold besides classes, such as "boxes"."""
        return ""

    def caption(self, label: Any, classes: list[str]) -> str:
        """Word one decoded label, for the picture of samples."""
        return str(label)

    def boxes(self, label: Any, classes: list[str]) -> list[NamedBox]:
        """List the boxes to draw on a sample with this decoded label."""
        return []

    def mask(self, label: Any) -> np.ndarray | None:
        """Return the mask to lay over a sample with this decoded label."""
        return None

    def class_of(self, item: "Item", classes: list[str]) -> str | None:
        """Name the one class of a listed image, if this kind of label gives it one."""
        return None

    @property
    def index_columns(self) -> dict[str, pa.DataType]:
        """The index's further columns: the offset, size and checksum of `member`."""
        if self.member is None:
            return {}
        return {
            f"{self.member}_offset": pa.int64(),
            f"{self.member}_size": pa.int64(),
            f"{self.member}_crc32": pa.uint32(),
        }

    @property
    def fingerprint_columns(self) -> list[str]:
        return [] if self.member is None else [f"{self.member}_crc32"]


class ClassLabels(LabelCodec):
    """One class per image. It is read from the index; the `cls` member is for other WebDataset readers."""

    task = "classification"

    def encode(self, item: "Item") -> dict[str, bytes]:
        return {"cls": str(item.label).encode(), "json": json.dumps({"source": item.name}).encode()}

    def decode(self, numbers: np.ndarray, read_members: Callable[[], list[bytes]]) -> np.ndarray:
        return numbers.astype(np.int64)

    def caption(self, label: Any, classes: list[str]) -> str:
        return classes[label]

    def class_of(self, item: "Item", classes: list[str]) -> str:
        return classes[item.label]


class ObjectLabels(LabelCodec):
    """An image's id, its size and its objects, as JSON."""

    task = "detection"
    member = "json"
    summary_keys = ("masks", "dropped_boxes")

    def encode(self, item: "Item") -> dict[str, bytes]:
        return {"json": json.dumps({"source": item.name} | json.loads(str(item.annotation))).encode()}

    def decode(self, numbers: np.ndarray, read_members: Callable[[], list[bytes]]) -> list[dict[str, Any]]:
        return [json.loads(member) for member in read_members()]

    def labelled_size(self, item: "Item") -> tuple[int, int]:
        annotation = json.loads(str(item.annotation))
        return self.size_in(annotation)

    def size_in(self, label: Any) -> tuple[int, int]:
        return label["width"], label["height"]

    def describe(self, manifest: "Manifest") -> str:
        return "boxes and masks" if manifest.masks else "boxes"

    def caption(self, label: Any, classes: list[str]) -> str:
        return f"{len(label['objects'])} object(s)"

    def boxes(self, label: Any, classes: list[str]) -> list[NamedBox]:
        size = np.tile([label["width"], label["height"]], 2)  # as it was before any --resize
        return [NamedBox(classes[one["label"]], tuple(one["box"] / size)) for one in label["objects"]]


class MultiLabels(LabelCodec):
    """Any number of classes per image. An item's `annotation` is the JSON list of their numbers, in rising order."""

    task = "multilabel"
    member = "json"

    def encode(self, item: "Item") -> dict[str, bytes]:
        return {"json": json.dumps({"source": item.name, "labels": json.loads(str(item.annotation))}).encode()}

    def decode(self, numbers: np.ndarray, read_members: Callable[[], list[bytes]]) -> list[list[int]]:
        return [json.loads(member)["labels"] for member in read_members()]

    def describe(self, manifest: "Manifest") -> str:
        return "any number of labels on an image"

    def caption(self, label: Any, classes: list[str]) -> str:
        return ", ".join(classes[number] for number in label) or "no label"

    def class_of(self, item: "Item", classes: list[str]) -> str:
        return self.caption(json.loads(str(item.annotation)), classes)


class MaskLabels(LabelCodec):
    """A class for each pixel, as an 8-bit grey PNG. The manifest's `category_ids` gives each class's value in it."""

    task = "segmentation"
    member = "mask.png"

    def encode(self, item: "Item") -> dict[str, bytes]:
        return {"mask.png": stored_png(MaskNote.from_json(item.annotation), item.path)}

    def labelled_size(self, item: "Item") -> tuple[int, int]:
        """Return the mask's size. An image without a usable mask counts as unreadable."""
        note = MaskNote.from_json(item.annotation)
        if note.problem:
            raise UnreadableImageError(note.problem)
        width, height = note.size
        return width, height

    def wrong_size(self, item: "Item", size: tuple[int, int]) -> str:
        note = MaskNote.from_json(item.annotation)
        if note.file is None:
            return super().wrong_size(item, size)
        name = printable(os.path.normpath(os.path.join(os.path.dirname(item.name), note.file)))
        return "it is {} x {} pixels, but its mask {} is {} x {}".format(*size, name, *note.size)

    def decode(self, numbers: np.ndarray, read_members: Callable[[], list[bytes]]) -> list[np.ndarray]:
        return [np.asarray(Image.open(io.BytesIO(member), formats=["PNG"])) for member in read_members()]

    def describe(self, manifest: "Manifest") -> str:
        return "a mask for each image"

    def caption(self, label: Any, classes: list[str]) -> str:
        return f"{len(np.unique(label))} value(s)"

    def size_in(self, label: Any) -> tuple[int, int]:
        return label.shape[1], label.shape[0]

    def mask(self, label: Any) -> np.ndarray:
        return label


CLASS_LABELS = ClassLabels()
OBJECT_LABELS = ObjectLabels()
MULTI_LABELS = MultiLabels()
MASK_LABELS = MaskLabels()
CODECS: dict[str, LabelCodec] = {
    codec.task: codec for codec in (CLASS_LABELS, OBJECT_LABELS, MULTI_LABELS, MASK_LABELS)
}


def codec_for(task: str) -> LabelCodec:
    if task not in CODECS:
        raise DataError(f"this version cannot read data for {task}; it reads data for {', '.join(CODECS)}. Upgrade it.")
    return CODECS[task]
