"""Matching each annotation file to its image: by stem, and among namesakes by the folders that they lie in."""

import os
import re
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import NamedTuple

from data_prep.names import SPLIT_NAMES, is_image_name, split_in_words, stem_of
from data_prep.sources.survey import Folder, folded

# These tell an image's folder from its annotation's, and so do not say which image it is.
_ROLES = re.compile(
    r"jpegimages|leftimg8bit|images?|imgs?|masks?|annotations?|annot|labels?|ground[ _-]?truths?|gtfine|"
    r"segmentations?(class)?|trimaps?|xmls?|(?<![a-z])(gt|segs?|ann|dir)(?![a-z])",
    re.IGNORECASE,
)
FEW_PLACES = 64
MOST_PLACES = 1024


class Place(NamedTuple):
    """What `train/images/city` and `labels/training/city` have in common."""

    split: str | None
    words: frozenset[str]


def plain_stem(path: str) -> str:
    """Return the stem in the form that is compared. `a.jpg.xml` has the same one as `a.jpg`."""
    stem = stem_of(path)
    return folded(stem_of(stem) if is_image_name(stem) else stem)


def pair(
    files: Iterable[str], images: Iterable[str], root: Folder, key: Callable[[str], str] = plain_stem
) -> dict[str, list[str]]:
    """Map each image that has annotation files to those files."""
    namesakes: dict[str, dict[Place, list[str]]] = {}
    for image in images:
        namesakes.setdefault(key(image), {}).setdefault(_place_of(image, root), []).append(image)

    paired: dict[str, list[str]] = {}
    elsewhere = []
    for file in files:
        by_place = namesakes.get(key(file), {})
        if alongside := by_place.get(_place_of(file, root)):
            for image in alongside:
                paired.setdefault(image, []).append(file)
        elif by_place:
            elsewhere.append(file)

    taken = set(paired)
    free: dict[str, _Places] = {}
    for file in elsewhere:
        if (stem := key(file)) not in free:
            free[stem] = _Places({place: found for place, found in namesakes[stem].items() if found[0] not in taken})
        place = _place_of(file, root)
        for image in _nearest(place, free[stem].near(place)):
            paired.setdefault(image, []).append(file)
    return paired


class _Places:
    """The images of one name, by place. With a folder for each case, there are as many places as images."""

    def __init__(self, images: dict[Place, list[str]]) -> None:
        self.images = images
        self.with_word: dict[str, list[Place]] = {}
        if len(images) > FEW_PLACES:
            for place in images:
                for word in place.words:
                    self.with_word.setdefault(word, []).append(place)

    def near(self, place: Place) -> dict[Place, list[str]]:
        """Among many places, only those that share a rare word with this one are worth a comparison."""
        if len(self.images) <= FEW_PLACES:
            return self.images
        sharing = [self.with_word[word] for word in place.words if word in self.with_word]
        most = min(MOST_PLACES, max(FEW_PLACES, min(map(len, sharing), default=0)))
        return {other: self.images[other] for places in sharing if len(places) <= most for other in places}


def _nearest(place: Place, namesakes: dict[Place, list[str]]) -> list[str]:
    """Choose the images whose folders are most like an annotation's, unless two are equally so."""
    likeness = {
        other: (other.split == place.split, len(other.words & place.words))
        for other in namesakes
        if other.split == place.split or None in (other.split, place.split)
    }
    best = max(likeness.values(), default=None)
    nearest = [other for other in likeness if likeness[other] == best]
    return namesakes[nearest[0]] if len(nearest) == 1 else []


def _place_of(path: str, root: Folder) -> Place:
    return _place(os.path.dirname(path)[len(root.path) :])


@lru_cache(maxsize=4096)
def _place(folder: str) -> Place:
    words = re.findall(r"[^\W_]+", folded(_ROLES.sub(" ", folder)))
    splits = [SPLIT_NAMES[word] for word in words if word in SPLIT_NAMES]
    return Place(splits[-1] if splits else None, frozenset(words).difference(SPLIT_NAMES))


def splits_by_folder(images: list[str], root: Folder) -> dict[str, str | None]:
    """Give each image the split that its folders name."""
    folders = {os.path.dirname(image) for image in images}
    shared = os.path.commonpath(list(folders)) if folders else root.path
    # A folder round everything, such as `eval_kit`, is a split only if it has just a split's name.
    around = shared[len(root.path) :].lower().split("/")
    outer = next((SPLIT_NAMES[name] for name in around if name in SPLIT_NAMES), None)
    split_of = {
        folder: next(filter(None, map(split_in_words, folder[len(shared) :].split("/"))), outer) for folder in folders
    }
    return {image: split_of[os.path.dirname(image)] for image in images}
