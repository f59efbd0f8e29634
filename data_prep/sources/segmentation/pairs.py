"""Which of a source's images are masks, by their names, and which image each belongs to."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from data_prep.images import UnreadableImageError, open_image
from data_prep.names import stem_of, suffix_of, words_in
from data_prep.sources import label_files, pairing, structure
from data_prep.sources.survey import Folder

_WORDS = r"masks?|annot|annotations?|labels?|labelids|gt|gtfine|ground[ _-]?truths?|segs?|segmentations?|trimaps?"
_ROLES = rf"{_WORDS}|labeltrainids|instanceids|gtcoarse"
_MASK_FOLDER = re.compile(
    rf"(?<![a-z])(train|val|test)?({_WORDS}|anns?|gts|gtcoarse)(class|object)?(?![a-z])", re.IGNORECASE
)
_MASK_ENDING = re.compile(rf"((?<!^)[ _.-]({_ROLES})([_-]colou?r)?)+((?<=mask)_\d)?$", re.IGNORECASE)
_MASK_BEGINNING = re.compile(rf"({_ROLES})[ _.-]?\d", re.IGNORECASE)
# These are dropped when stems are compared, but do not show that a file is a mask.
_OTHER_ENDING = re.compile(r"(?<!^)[ _.-](leftimg8bit|image|img|sat|rgb|l|m|p|lab|manual1|training|test)$")
_BEGINNING = re.compile(rf"^({_ROLES}|image|img)[ _.-]?(?=\d)")
_OVERLAYS = {"visualization", "visualizations", "visualisation", "viz", "overlay", "overlays"}
# Some sets have several renderings of each mask. Those named so are passed over if there is another, in this order.
_LESS_USEFUL = (
    {"object", "objects", "instance", "instances", "inst", "panoptic"},
    _OVERLAYS,
    {"color", "colour", "colored", "coloured", "rgb"},
    {"coarse"},
)
MASKS_OPENED = 3
MOST_LEVELS = 64  # a grey photograph has more


class Pairs(NamedTuple):
    images: list[str]  # everything that is not named as a mask
    masks_of: dict[str, list[str]]  # for the images that have any
    strays: list[str]  # masks that have no image
    unused: list[str]  # other renderings of the masks


NO_PAIRS = Pairs([], {}, [], [])


def find(root: Folder, is_asked_for: bool = False) -> Pairs:
    """Try each way in which masks are named, and keep the one that pairs the most images."""
    ways = [_in_mask_folders(root, innermost=False), _in_mask_folders(root, innermost=True), _named_as_masks(root)]
    if is_asked_for:
        ways.append(_beside_jpegs(root))
    found = [_pairs(list(named), root) for named in dict.fromkeys(map(tuple, ways)) if named]
    return max(found, key=lambda pairs: len(pairs.masks_of), default=NO_PAIRS)


def certain_masks(pairs: Pairs, root: Folder) -> list[str]:
    """List the masks, if they look like masks. Names are not enough: `mask` and `no_mask` are also classes."""
    image_of = {mask: image for image, masks in pairs.masks_of.items() for mask in masks}
    for stray in pairs.strays:  # which may be one because several images have its name
        if namesakes := [image for image in root.images_named(_without_mask_ending(stray)) if image != stray]:
            image_of[stray] = namesakes[0]
    opened = label_files.spread(list(image_of), MASKS_OPENED)
    alike = sum(_looks_like_a_mask(mask, image_of[mask]) for mask in opened)
    return [*image_of, *pairs.unused] if 2 * alike > len(opened) else []


def _looks_like_a_mask(mask: str, image: str) -> bool:
    if suffix_of(mask) in (".jpg", ".jpeg"):  # JPEG blurs a mask's few values into many, so only the names can tell
        return structure.is_storage(Path(image).parent.name) or _MASK_ENDING.search(stem_of(mask)) is not None
    try:
        return open_image(Path(mask).read_bytes()).convert("RGB").getcolors(MOST_LEVELS) is not None
    except (OSError, UnreadableImageError):
        return False


def _pairs(named: list[str], root: Folder) -> Pairs:
    is_mask = set(named)
    images = [image for image in root.all_images if image not in is_mask]
    useful = _most_useful(named, root)
    # In `train/images`, `train/masks` and `train/overlays`, the last are no images to be labelled.
    unused = is_mask.difference(useful) | {image for image in images if _is_overlay(image)}
    images = [image for image in images if image not in unused]

    masks_of = pairing.pair(useful, images, root)
    for key in (_without_mask_ending, _bare_stem):  # the looser comparisons take only what is left
        used = {mask for found in masks_of.values() for mask in found}
        rest = [mask for mask in useful if mask not in used]
        if rest:
            masks_of |= pairing.pair(rest, [image for image in images if image not in masks_of], root, key)
    used = {mask for found in masks_of.values() for mask in found}
    return Pairs(images, masks_of, [mask for mask in useful if mask not in used], sorted(unused))


def _in_mask_folders(root: Folder, innermost: bool) -> list[str]:
    """`masks/images/` holds masks, and `seg_train/images/` does not: there, the `innermost` name counts."""
    # A folder round all of the images, such as `road_segmentation`, says nothing about any one of them.
    while len(root.image_folders) == 1 and root.image_folders[0].image_folders and not root.images:
        root = root.image_folders[0]
    named = []
    for folder in root.walk():
        names = folder.path[len(root.path) :].split("/")
        if innermost:
            names = [name for name in names if _is_mask_folder(name) or _is_image_folder(name)][-1:]
        if any(map(_is_mask_folder, names)):
            named += folder.images
    return named


def _is_mask_folder(name: str) -> bool:
    return any(_MASK_FOLDER.search(one) for one in (name, *words_in(name)))


def _is_image_folder(name: str) -> bool:
    return re.search("image|img", name, re.IGNORECASE) is not None


def _named_as_masks(root: Folder) -> list[str]:
    stems = {image: stem_of(image) for folder in root.walk() if _may_hold_masks(folder) for image in folder.images}
    return [image for image, stem in stems.items() if _MASK_ENDING.search(stem) or _MASK_BEGINNING.match(stem)]


def _may_hold_masks(folder: Folder) -> bool:
    """One search of the joined names spares most sources a search of each name."""
    names = "".join(folder.images).replace(folder.path, "").lower()
    return any(word in names for word in ("mask", "annot", "label", "gt", "truth", "seg", "trimap"))


def _is_overlay(image: str) -> bool:
    return os.path.basename(os.path.dirname(image)).lower() in _OVERLAYS


def _beside_jpegs(root: Folder) -> list[str]:
    """List each PNG file that has the stem of a JPEG file."""
    jpegs = {pairing.plain_stem(image) for image in root.all_images if image.lower().endswith((".jpg", ".jpeg"))}
    return [one for one in root.all_images if one.lower().endswith(".png") and pairing.plain_stem(one) in jpegs]


def _most_useful(named: list[str], root: Folder) -> list[str]:
    words = {mask: set(words_in(_kind_of(mask, root))) for mask in named}
    for unwanted in _LESS_USEFUL:
        named = [mask for mask in named if unwanted.isdisjoint(words[mask])] or named
    if any(mask.lower().endswith("_labelids.png") for mask in named):  # Cityscapes' scripts add the train ids
        return [mask for mask in named if not mask.lower().endswith("_labeltrainids.png")]
    return named


def _kind_of(mask: str, root: Folder) -> str:
    """Return the parts of a mask's path that say what kind of mask it is."""
    folders = os.path.dirname(mask)[len(root.path) :].split("/")
    ending = _MASK_ENDING.search(stem_of(mask))
    kinds = [name for name in folders if re.search(_ROLES, name, re.IGNORECASE)]
    return " ".join([*kinds, ending[0] if ending else ""])


def _without_mask_ending(path: str) -> str:
    return _MASK_ENDING.sub("", pairing.plain_stem(path))


def _bare_stem(path: str) -> str:
    return _BEGINNING.sub("", _OTHER_ENDING.sub("", _without_mask_ending(path)))
