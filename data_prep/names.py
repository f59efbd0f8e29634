"""What the name of a file, a folder or a class says about it."""

import os
import re
import unicodedata
from collections.abc import Iterator

import numpy as np

from data_prep.images import SUFFIXES

SPLIT_NAMES = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "dev": "val",
    "eval": "val",
    "test": "test",
    "testing": "test",
}
_CLUTTER = {"thumbs.db", "desktop.ini", "__macosx", "@eadir"}


def is_clutter(name: str) -> bool:
    """Tell whether a name is that of a hidden file, or of one that operating systems and notebooks leave behind."""
    return name.startswith(".") or name.lower() in _CLUTTER


def suffix_of(name: str) -> str:
    return os.path.splitext(name)[1].lower()


def stem_of(path: str) -> str:
    return os.path.splitext(os.path.basename(path))[0]


def is_image_name(name: str) -> bool:
    return suffix_of(name) in SUFFIXES


def arrays_are_images(files: list[str]) -> bool:
    """Tell whether the `.npy` files among these are images. Beside photographs they are more often labels."""
    arrays = [file for file in files if file.lower().endswith(".npy")]
    if not arrays or 3 * len(arrays) < sum(map(is_image_name, files)):
        return False
    others = {os.path.splitext(file)[0] for file in files if is_image_name(file) and suffix_of(file) != ".npy"}
    example = arrays[len(arrays) // 2]
    try:
        has_the_shape = np.load(example, mmap_mode="r").ndim in (2, 3)
    except (OSError, ValueError, EOFError):
        has_the_shape = not others  # it is then reported as unreadable
    return has_the_shape and os.path.splitext(example)[0] not in others


def printable(name: str) -> str:
    """Return a file name as valid Unicode. Linux allows any bytes in a name."""
    return name if name.isascii() else os.fsencode(name).decode(errors="backslashreplace")


def split_in_name(name: str) -> str | None:
    """Find the split that a name such as `imagenet-validation-0003.tar` mentions. The last mention wins."""
    words = re.findall("[a-z]+", name.lower())
    return next((SPLIT_NAMES[word] for word in reversed(words) if word in SPLIT_NAMES), None)


def words_in(name: str) -> list[str]:
    """Cut a name such as `trainImages_2` into its words, in lower case. Digits only separate words."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return re.findall(r"[^\W\d_]+", spaced.lower())


def split_in_words(name: str) -> str | None:
    """Find the split that a name mentions, also where only a capital ends the word, as in `trainLabels`."""
    return split_in_name(" ".join(words_in(name)))


def some_of(names: list[str], most: int = 5) -> str:
    """Quote the first few names for a message."""
    quoted = ", ".join(map(repr, names[:most]))
    return quoted if len(names) <= most else f"{quoted} and {len(names) - most} more"


def look_alike_warnings(classes: list[str]) -> Iterator[str]:
    spellings: dict[str, list[str]] = {}
    for name in classes:
        simplified = " ".join(unicodedata.normalize("NFKC", name).casefold().split()).lstrip("0").rstrip(".,;")
        spellings.setdefault(simplified, []).append(name)
    for alike in spellings.values():
        if len(alike) > 1:
            yield f"The labels {' and '.join(map(repr, alike))} look alike but are separate classes"
