"""Folder names that say how a data set is stored, and not what its images show."""

import re

from data_prep.names import SPLIT_NAMES, words_in


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_NEVER_A_CLASS = _words("images imgs img jpegimages annotations dataset")
_STORAGE = _NEVER_A_CLASS | _words("image data datasets labels masks files jpg jpeg png")
_NUMBERED = _words("part batch chunk shard fold folder split vol volume disk archive download upload export")
_NOT_LABELLED = _words("unlabeled unlabelled unsorted nolabel")
# These are classes in some sets (`photos` and `paintings`), so one of them alone proves nothing.
_VAGUE = _words("photos pictures pics frames raw original originals resized processed cropped all set extra copy")
_EXTRAS = _words("docs doc figures assets preview previews thumbnails thumbs samples examples backup")
_FILLERS = _NUMBERED | _VAGUE | frozenset(SPLIT_NAMES)


def is_storage(name: str) -> bool:
    """Tell whether a name is one such as `images`, `train_images`, `HAM10000_images_part_1` or `batch2`."""
    words = words_in(name)
    if not words:
        return False
    is_numbered = words[-1] in _NUMBERED and re.search(r"\d$", name) is not None
    is_lettered = len(words) == 2 and words[0] in _NUMBERED and len(words[1]) == 1
    only_storage = set(words) <= _STORAGE | _FILLERS and not _STORAGE.isdisjoint(words)
    is_numbered_store = words[-1] in _NEVER_A_CLASS and re.search(r"[\W_]\d+$", name) is not None
    return is_numbered or is_lettered or only_storage or is_numbered_store or "".join(words) in _NEVER_A_CLASS


def is_unlabelled(name: str) -> bool:
    """Tell whether a folder in a `val` or `test` split is the usual place for images whose class is not known."""
    joined = "".join(words_in(name))
    return joined in _NOT_LABELLED or joined == "unknown" or joined in SPLIT_NAMES or is_storage(name)


def is_extra(name: str) -> bool:
    return name.lower() in _EXTRAS or name.lower() in _NOT_LABELLED


def structure_among(classes: list[str]) -> list[str]:
    """Return the names that show these folders not to be classes, if there are any."""
    if certain := [name for name in classes if name.lower() in _NEVER_A_CLASS]:
        return certain
    splits = [name for name in classes if name.lower() in SPLIT_NAMES]
    if len(splits) > 1:  # one alone may be a class: `train` among vehicles, or `test` beside `control`
        return splits
    storage = [name for name in classes if is_storage(name)]
    if 2 * len(storage) > len(classes):  # `labels` beside `bottles` is a class
        return storage
    return classes if all(map(_is_vague, classes)) else []


def _is_vague(name: str) -> bool:
    words = set(words_in(name))
    return bool(words) and words <= _STORAGE | _FILLERS | _EXTRAS | _NOT_LABELLED
