"""Finding the segmentation masks among a source's images."""

import os
import re
from pathlib import Path

from data_prep.images import UnreadableImageError, open_image
from data_prep.names import stem_of, suffix_of
from data_prep.sources.structure import is_storage
from data_prep.sources.survey import Folder

WORDS = r"masks?|annot|annotations?|labels?|labelids|gt|gtfine|ground[ _-]?truths?|segs?|segmentations?|trimaps?"
IN_FOLDER_NAME = re.compile(rf"(?<![a-z])(train|val|test)?({WORDS})(class|object)?(?![a-z])", re.IGNORECASE)
_ENDS_FILE_NAME = re.compile(rf"[ _.-]({WORDS})([_-]\d+)?$", re.IGNORECASE)
_LOSSLESS = (".png", ".gif", ".bmp", ".tif", ".tiff", ".pgm", ".pbm")
MASKS_OPENED = 3
MOST_LEVELS = 64  # a grey photograph has more


def find(root: Folder) -> list[str]:
    """List the images that are named as masks, belong to another image, and look like masks.

    All three must hold, since `mask` and `no_mask` are also the classes of a well-known task.
    """
    found: list[str] = []
    for folder in root.walk():
        is_mask_folder = _names_masks(folder.path, root)
        # One search of the joined names spares most sources a search of each name.
        if is_mask_folder or may_hold_masks(folder):
            named = [image for image in folder.images if is_mask_folder or _ENDS_FILE_NAME.search(stem_of(image))]
            paired = [image for image in named if _partners(image, root)]
            if 2 * len(paired) > len(named) and all(_looks_like_a_mask(one, root) for one in paired[:MASKS_OPENED]):
                found += paired
    return found


def _names_masks(folder: str, root: Folder) -> bool:
    return IN_FOLDER_NAME.search(folder[len(root.path) :]) is not None


def may_hold_masks(folder: Folder) -> bool:
    names = "".join(folder.images).replace(folder.path, "").lower()
    return any(word in names for word in ("mask", "annot", "label", "gt", "truth", "seg", "trimap"))


def _partners(mask: str, root: Folder) -> list[str]:
    """List the images that a mask may belong to."""
    namesakes = root.images_named(_ENDS_FILE_NAME.sub("", stem_of(mask)))
    if _ENDS_FILE_NAME.search(stem_of(mask)):
        return namesakes
    return [image for image in namesakes if not _names_masks(os.path.dirname(image), root)]


def _looks_like_a_mask(path: str, root: Folder) -> bool:
    if suffix_of(path) not in _LOSSLESS:  # JPEG blurs a mask's few values into many, so only the names can tell
        beside_images = any(is_storage(Path(image).parent.name) for image in _partners(path, root))
        return beside_images or _ENDS_FILE_NAME.search(stem_of(path)) is not None
    return is_lossless_with_few_colours(path)


def is_lossless_with_few_colours(path: str) -> bool:
    if suffix_of(path) not in _LOSSLESS:
        return False
    try:
        image = open_image(Path(path).read_bytes())
    except (OSError, UnreadableImageError):
        return False
    return image.convert("RGB").getcolors(MOST_LEVELS) is not None
