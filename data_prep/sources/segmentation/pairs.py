"""Which of a source's images are masks, by their names, and which image each belongs to."""

import os
import re
from typing import NamedTuple

from data_prep.names import stem_of, words_in
from data_prep.sources import masks, pairing
from data_prep.sources.survey import Folder

_ROLES = rf"{masks.WORDS}|labeltrainids|instanceids|gtcoarse"
_MASK_ENDING = re.compile(rf"((?<!^)[ _.-]({_ROLES})([_-]colou?r)?)+$", re.IGNORECASE)
# These are dropped when stems are compared, but do not show that a file is a mask.
_OTHER_ENDING = re.compile(r"(?<!^)[ _.-](leftimg8bit|image|img|sat|rgb|l|m|p|lab|manual1|training|test)$")
_BEGINNING = re.compile(rf"^({_ROLES}|image|img)[ _.-]?(?=\d)")
_MASK_FOLDERS = {"ann", "anns", "gts", "gtcoarse"}  # besides those that `masks` knows
# Some sets have several renderings of each mask. Those named so are passed over if there is another, in this order.
_LESS_USEFUL = (
    {"object", "objects", "instance", "instances", "inst", "panoptic"},
    {"visualization", "visualisation", "vis", "viz", "overlay", "overlays", "preview"},
    {"color", "colour", "colored", "coloured", "rgb"},
    {"coarse"},
)


class Pairs(NamedTuple):
    images: list[str]  # everything that is not named as a mask
    masks_of: dict[str, list[str]]  # for the images that have any
    strays: list[str]  # masks that have no image
    unused: list[str]  # other renderings of the masks


def find(root: Folder, is_asked_for: bool = False) -> Pairs:
    named = _named_as_masks(root)
    if not named and is_asked_for:
        named = _beside_jpegs(root)
    if not named:
        return Pairs([], {}, [], [])
    is_mask = set(named)
    images = [image for image in root.all_images if image not in is_mask]
    useful = _most_useful(named, root)

    masks_of = pairing.pair(useful, images, root)
    for key in (_without_mask_ending, _bare_stem):  # the looser comparisons take only what is left
        used = {mask for found in masks_of.values() for mask in found}
        rest = [mask for mask in useful if mask not in used]
        if rest:
            masks_of |= pairing.pair(rest, [image for image in images if image not in masks_of], root, key)
    used = {mask for found in masks_of.values() for mask in found}
    return Pairs(images, masks_of, [mask for mask in useful if mask not in used], sorted(is_mask.difference(useful)))


def _named_as_masks(root: Folder) -> list[str]:
    # A folder round all of the images, such as `road_segmentation`, says nothing about any one of them.
    while not root.images and len(root.image_folders) == 1:
        root = root.image_folders[0]
    named = []
    for folder in root.walk():
        inside = folder.path[len(root.path) :]
        is_mask_folder = masks.names_masks(folder.path, root) or not _MASK_FOLDERS.isdisjoint(words_in(inside))
        holds_photographs = folder.name.lower() in ("images", "img", "imgs", "jpegimages")
        if is_mask_folder and not (holds_photographs and _has_a_mask_folder_beside(folder)):
            named += folder.images
        elif masks.may_hold_masks(folder):
            named += [image for image in folder.images if _MASK_ENDING.search(stem_of(image))]
    return named


def _has_a_mask_folder_beside(folder: Folder) -> bool:
    """Tell `seg_train/images`, which lies beside `seg_train/masks`, from `masks/images`."""
    beside = os.listdir(os.path.dirname(folder.path))
    return any(re.fullmatch(f"{masks.WORDS}|segmentationclass", name.lower()) for name in beside)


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
