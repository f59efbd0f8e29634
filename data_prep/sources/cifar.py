"""CIFAR-10 and CIFAR-100 (Krizhevsky, Nair and Hinton), as the official Python or binary batches."""

import pickle
from pathlib import Path
from typing import Any

import numpy as np

from data_prep.errors import DataError
from data_prep.listing import Listing, spool_pixels
from data_prep.text import decode, read_text

SHAPE = (3, 32, 32)
PIXELS = 3 * 32 * 32
_BATCHES_10 = {f"data_batch_{number}": "train" for number in range(1, 6)} | {"test_batch": "test"}
_BATCHES_100 = {"train": "train", "test": "test"}
# The file with the class names -> the batches that go with it
_VARIANTS = {
    "batches.meta": _BATCHES_10,
    "meta": _BATCHES_100,
    "batches.meta.txt": {f"{name}.bin": split for name, split in _BATCHES_10.items()},
    "fine_label_names.txt": {f"{name}.bin": split for name, split in _BATCHES_100.items()},
}


def matches(root: Path) -> bool:
    return _variant(root) is not None


def read(root: Path, work: Path) -> Listing:
    if (meta := _variant(root)) is None:
        raise DataError(f"{root} holds no CIFAR batches")
    if missing := [name for name in (meta, *_VARIANTS[meta]) if not (root / name).is_file()]:
        raise DataError(f"{root} is an incomplete CIFAR folder: it lacks {', '.join(missing)}")
    file = root / meta
    items = []
    try:
        classes = read_text(file).split() if meta.endswith(".txt") else _class_names(_parse(file))
        for name, split in _VARIANTS[meta].items():
            file = root / name
            if file.suffix == ".bin":
                pixels, labels = _binary(file, label_bytes=1 if "batch" in name else 2)
            else:
                pixels, labels = _python(_parse(file))
            if len(labels) != len(pixels) or not all(0 <= label < len(classes) for label in labels):
                raise ValueError("its labels do not fit its images and classes")
            items += spool_pixels(pixels.reshape(-1, *SHAPE), labels, name, split, work)
    except (pickle.UnpicklingError, EOFError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise DataError(f"{file} is not a valid CIFAR file: {error}") from error
    return Listing(classes, items)


def _variant(root: Path) -> str | None:
    """Tell which of the four layouts a folder has, by the name of its file of class names."""

    def present(meta: str) -> int:
        return sum((root / name).is_file() for name in (meta, *_VARIANTS[meta]))

    best = max(_VARIANTS, key=present)
    return best if present(best) >= 2 else None


def _binary(file: Path, label_bytes: int) -> tuple[np.ndarray, list[int]]:
    """Read a binary batch, in which each record is a label (CIFAR-100: coarse, then fine) and its pixels."""
    records = np.fromfile(file, dtype=np.uint8).reshape(-1, label_bytes + PIXELS)
    return records[:, label_bytes:], records[:, label_bytes - 1].tolist()


def _python(batch: dict[str, Any]) -> tuple[np.ndarray, list[int]]:
    pixels = np.frombuffer(batch["data"].largest_bytes(), dtype=np.uint8).reshape(-1, PIXELS)
    return pixels, batch["fine_labels"] if "fine_labels" in batch else batch["labels"]


def _class_names(meta: dict[str, Any]) -> list[str]:
    return [_text(name) for name in meta.get("fine_label_names") or meta["label_names"]]


def _parse(file: Path) -> dict[str, Any]:
    with open(file, "rb") as opened:
        return {_text(key): value for key, value in _DataOnly(opened, encoding="bytes").load().items()}


def _text(value: bytes | str) -> str:
    return decode(value).text if isinstance(value, bytes) else value


class _Inert:
    """Stands in for NumPy's constructors. It only remembers what it was given."""

    def __init__(self, *arguments: Any) -> None:
        self.given = arguments

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.given = tuple(state)

    def largest_bytes(self) -> bytes | bytearray:
        return max((part for part in self.given if isinstance(part, bytes | bytearray)), key=len)


class _DataOnly(pickle.Unpickler):
    """Never imports or calls anything that the file names."""

    def find_class(self, module: str, name: str) -> Any:
        if module.split(".")[0] == "numpy" and name in ("_reconstruct", "_frombuffer", "ndarray", "dtype"):
            return _Inert
        if (module, name) == ("_codecs", "encode"):  # how Python 3 writes bytes in the old protocol
            return lambda text, _: str.encode(text, "latin-1")
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}")
