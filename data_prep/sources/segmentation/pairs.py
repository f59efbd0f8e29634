"""Which of a source's images are masks, by their names or their content, and which image each belongs to."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import starmap
from pathlib import Path
from typing import NamedTuple

from data_prep.names import stem_of, suffix_of, words_in
from data_prep.sources import label_files, pairing, structure
from data_prep.sources.segmentation import looks
from data_prep.sources.survey import Folder

_WORDS = r"masks?|annot|annotations?|labels?|labelids|gt|gtfine|ground[ _-]?truths?|segs?|segmentations?|trimaps?"
_ROLES = rf"{_WORDS}|labeltrainids|instanceids|gtcoarse"
_MASK_FOLDER = re.compile(
    rf"(?<![a-z])(train|val|test)?({_WORDS}|anns?|gts|gtcoarse)(class|object)?(png)?(?![a-z])", re.IGNORECASE
)
_MASK_ENDING = re.compile(rf"((?<!^)[ _.-]({_ROLES})([_-]colou?r)?)+((?<=mask)_\d)?$", re.IGNORECASE)
_MASK_BEGINNING = re.compile(rf"({_ROLES})([ _.-]?\d|$)", re.IGNORECASE)
# These are dropped when stems are compared, but do not show that a file is a mask.
_OTHER_ENDING = re.compile(r"(?<!^)[ _.-](leftimg8bit|image|img|sat|rgb|l|m|p|lab|manual1|training|test)$")
_BEGINNING = re.compile(rf"^({_ROLES}|image|img)[ _.-]?(?=\d)")
_OVERLAYS = {"visualization", "visualizations", "visualisation", "viz", "overlay", "overlays"}
_OVERLAY = re.compile(rf"({_WORDS})(class|object)?[ _-]?({'|'.join(_OVERLAYS)})(/|$)", re.IGNORECASE)
_OBJECTS = {"object", "objects", "instance", "instances", "inst", "panoptic"}
# Some sets have several renderings of each mask. Those named so are passed over if there is another, in this order.
_LESS_USEFUL = (
    _OBJECTS,
    _OVERLAYS,
    {"color", "colour", "colored", "coloured", "rgb"},
    {"coarse"},
)
_JPEG = (".jpg", ".jpeg")
MASKS_OPENED = 3
FOLDERS_TRIED = 50
KINDS_TRIED = 4
SHARES_OF_MASKS = (1 / 4, 2 / 3)  # of all images, in a folder whose name does not say that it holds masks


class Pairs(NamedTuple):
    images: list[str]  # everything that is not named as a mask
    masks_of: dict[str, list[str]]  # for the images that have any
    strays: list[str]  # masks that have no image
    unused: list[str]  # other renderings of the masks
    are_named: bool = True  # or else only their content shows that they are masks


NO_PAIRS = Pairs([], {}, [], [])


def find(root: Folder, is_asked_for: bool = False) -> Pairs:
    """Try each way in which masks are set apart from their images, and keep the one that pairs the most."""
    ways = [_in_mask_folders(root, innermost=False), _in_mask_folders(root, innermost=True), _named_as_masks(root)]
    found = [_pairs(list(named), root) for named in dict.fromkeys(map(tuple, ways)) if named]
    if not any(2 * len(pairs.masks_of) > len(pairs.images) for pairs in found):
        found += _by_content(root, is_asked_for)
    return max(found, key=lambda pairs: len(pairs.masks_of), default=NO_PAIRS)


def _by_content(root: Folder, is_asked_for: bool) -> Iterator[Pairs]:
    """Try files whose names do not say what they are. They must look like masks, and their namesakes must not."""
    for files, ending in [*_beside_namesakes(root), *_in_any_folder(root)]:
        may_be_usual = is_asked_for and suffix_of(files[0]) == ".png"
        are_alike = _most(map(looks.like_a_mask, label_files.spread(files, MASKS_OPENED)))
        if are_alike or may_be_usual:
            pairs = _pairs(files, root, ending)._replace(are_named=False)
            opened = label_files.spread([(masks[0], image) for image, masks in pairs.masks_of.items()], MASKS_OPENED)
            is_usual = may_be_usual and _most(suffix_of(image) in _JPEG for _, image in opened)
            most_pair = len(pairs.strays) < len(pairs.masks_of)
            if is_usual or (are_alike and most_pair and _most(starmap(looks.belong, opened))):
                yield pairs


def _beside_namesakes(root: Folder) -> Iterator[tuple[list[str], str]]:
    """Yield the files of each kind that lies beside a namesake, such as `a.png` or `a_2.png`, and their ending."""
    folders = [folder for folder in root.walk() if len(folder.images) > 1]
    tried = label_files.spread(folders, FOLDERS_TRIED)
    kinds = Counter(kind for folder in tried for kind in _kinds_in(folder).values())
    if not kinds:
        return
    kind_of = {image: kind for folder in folders for image, kind in _kinds_in(folder).items()}
    for (ending, suffix), _ in kinds.most_common(KINDS_TRIED):
        yield [image for image, kind in kind_of.items() if kind == (ending, suffix)], ending


def _kinds_in(folder: Folder) -> dict[str, tuple[str, str]]:
    """Give each image that has a namesake in its folder what sets it apart: an ending, or only its suffix."""
    names = {image: os.path.splitext(image.rpartition("/")[2].lower()) for image in folder.images}
    stems = Counter(stem for stem, _ in names.values())
    kinds = {}
    for image, (stem, suffix) in names.items():
        start = stem[: max(0, *map(stem.rfind, " _.-"))]
        if stems[stem] > 1 or start in stems:
            kinds[image] = ("" if stems[stem] > 1 else stem[len(start) :], suffix)
    return kinds


def _in_any_folder(root: Folder) -> Iterator[tuple[list[str], str]]:
    """Yield the files under each folder name that about half of all images have."""
    by_name: dict[str, list[Folder]] = {}
    for folder in root.walk():
        by_name.setdefault(folder.name, []).append(folder)
    fewest, most = (share * root.image_count for share in SHARES_OF_MASKS)
    for folders in by_name.values():
        if 0 < fewest <= sum(folder.image_count for folder in folders) <= most:
            yield list(dict.fromkeys(image for folder in folders for image in folder.all_images)), ""


def _most(answers: Iterable[bool]) -> bool:
    answers = list(answers)
    return 2 * sum(answers) > len(answers)


def certain_masks(pairs: Pairs, root: Folder) -> list[str]:
    """List the masks, if they look like masks. Names are not enough: `mask` and `no_mask` are also classes."""
    image_of = {mask: image for image, masks in pairs.masks_of.items() for mask in masks}
    for stray in pairs.strays:  # which may be one because several images have its name
        if namesakes := [image for image in root.images_named(_without_mask_ending(stray)) if image != stray]:
            image_of[stray] = namesakes[0]
    opened = label_files.spread(list(image_of), MASKS_OPENED)
    return [*image_of, *pairs.unused] if _most(_looks_like_a_mask(mask, image_of[mask]) for mask in opened) else []


def _looks_like_a_mask(mask: str, image: str) -> bool:
    # JPEG blurs a mask's few colours into many, so for most of them only the names can tell.
    is_named_so = structure.is_storage(Path(image).parent.name) or _MASK_ENDING.search(stem_of(mask)) is not None
    return (is_named_so and suffix_of(mask) in _JPEG) or looks.like_a_mask(mask)


def only_says_mask(folder_name: str) -> bool:
    return _MASK_FOLDER.fullmatch(folder_name) is not None


def is_named_for_objects(mask: str, root: Folder) -> bool:
    return not _OBJECTS.isdisjoint(words_in(_kind_of(mask, root)))


def _pairs(named: list[str], root: Folder, ending: str = "") -> Pairs:
    is_mask = set(named)
    images = [image for image in root.all_images if image not in is_mask]
    useful = _most_useful(named, root)
    # In `train/images`, `train/masks` and `train/overlays`, the last are no images to be labelled.
    unused = is_mask.difference(useful) | {image for image in images if _is_overlay(image)}
    images = [image for image in images if image not in unused]

    def stem(path: str) -> str:
        return pairing.plain_stem(path).removesuffix(ending if path in is_mask else "")

    masks_of = pairing.pair(useful, images, root, stem)
    for key in (_without_mask_ending, _bare_stem):  # the looser comparisons take only what is left
        used = {mask for found in masks_of.values() for mask in found}
        rest = [mask for mask in useful if mask not in used]
        if rest:
            masks_of |= pairing.pair(rest, [image for image in images if image not in masks_of], root, key)
    masks_of |= _alone_in_a_folder(useful, images)
    used = {mask for found in masks_of.values() for mask in found}
    return Pairs(images, masks_of, [mask for mask in useful if mask not in used], sorted(unused))


def _alone_in_a_folder(masks: list[str], images: list[str]) -> dict[str, list[str]]:
    """Give a file that is called just `mask` or `label` to the image beside it, if there is only one."""
    nameless = [mask for mask in masks if re.fullmatch(_ROLES, stem_of(mask), re.IGNORECASE)]
    beside: dict[str, list[str]] = {os.path.dirname(mask): [] for mask in nameless}
    for image in images if nameless else []:
        beside.get(os.path.dirname(image), []).append(image)
    masks_of: dict[str, list[str]] = {}
    for mask in nameless:
        if len(found := beside[os.path.dirname(mask)]) == 1:
            masks_of.setdefault(found[0], []).append(mask)
    return masks_of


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
    """Know `overlays/a.jpg`, and LabelMe's `SegmentationClassVisualization/a.jpg` and `label_viz.png`."""
    folder = os.path.basename(os.path.dirname(image))
    return folder.lower() in _OVERLAYS or _OVERLAY.search(f"{folder}/{stem_of(image)}") is not None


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
