"""COCO's polygons and run lengths, painted into one mask for each image. This layout has to be asked for."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from data_prep.errors import DataError
from data_prep.listing import Listing
from data_prep.mask_files import UNLABELLED, MaskNote, painted
from data_prep.selection import Selection
from data_prep.sources import coco
from data_prep.sources.segmentation import summary

matches = coco.matches


def read(path: Path, work: Path, selection: Selection) -> Listing:
    objects = coco.read(path, work, selection, for_masks=True)
    names = list(objects.classes)
    has_background = names[0].strip("_").lower() == "background"
    if not has_background:
        names.insert(0, "background")
    summary.refuse_too_many(len(names), f"{path}, with the background,")

    items = []
    pixels = summary.PixelCounts()
    outlined = 0
    boxed = 0
    for item in objects.items:
        about = json.loads(str(item.annotation))
        size = (about["width"], about["height"])
        shapes = _shapes(about["objects"], first_value=0 if has_background else 1)
        outlined += len(shapes)
        boxed += len(about["objects"]) - len(shapes)
        counts = np.bincount(painted(shapes, size).ravel("K"))
        for value in np.flatnonzero(counts).tolist():
            pixels.add(value, int(counts[value]), item.split)
        items.append(item._replace(annotation=MaskNote(size, shapes=shapes).to_json()))
    if not outlined:
        raise DataError(f"{path} has only boxes, and no polygons or run lengths to make masks of")

    listing = summary.listing_of(items, dict(enumerate(names)), pixels)
    listing.warnings += objects.warnings
    if boxed:
        listing.warnings.append(f"{boxed} object(s) have only a box, so their pixels count as background")
    listing.explained = objects.explained
    return listing


def _shapes(objects: list[dict[str, Any]], first_value: int) -> list[tuple[int, str]]:
    """Order the objects for painting. Crowds lie at the back, and a small object lies in front of a large one."""
    in_order = sorted((one for one in objects if "mask" in one), key=lambda one: (not one["crowd"], -one["area"]))
    return [(UNLABELLED if one["crowd"] else one["label"] + first_value, one["mask"]) for one in in_order]
