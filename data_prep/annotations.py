"""One of COCO's annotations in the form that shards store: a label, a box and at most one kind of mask."""

import math
from typing import Any

import numpy as np
from pycocotools import mask as rle

from data_prep.images import MAX_PIXELS


def clean_object(annotation: dict[str, Any], label: int, width: int, height: int) -> dict[str, Any] | None:
    """Convert one annotation to its stored form, or raise ValueError if it is malformed.

    Returns None for a box with no area inside the image, which would turn a loss into NaN.
    """
    if width * height > MAX_PIXELS:
        raise ValueError(f"its image has more than the limit of {MAX_PIXELS:,} pixels")
    mask = _mask(annotation.get("segmentation"), width, height)
    box = annotation.get("bbox") or (mask and rle.toBbox(mask).tolist())
    if not box:
        return None
    if not isinstance(box, list) or len(box) != 4 or None in box:
        cause = "; rotated boxes are not supported in this form" if isinstance(box, list) and len(box) in (5, 8) else ""
        raise ValueError(f"a box is [x, y, width, height], not {box!r}{cause}")
    box = [float(value) for value in box]
    if not mask and min(box[2:]) > 0 and (degrees := rotation_of(annotation)):
        box = _round_turned_box(box, degrees)
    x, y, box_width, box_height = box
    is_finite = all(map(math.isfinite, box))
    if not is_finite or min(x + box_width, width) <= max(x, 0) or min(y + box_height, height) <= max(y, 0):
        return None
    area = float(annotation.get("area") or (rle.area(mask) if mask else box_width * box_height))
    cleaned = {"label": label, "box": box, "area": area, "crowd": is_crowd(annotation)}
    if mask:
        cleaned["mask"] = mask["counts"].decode()
    return cleaned


def is_crowd(annotation: dict[str, Any]) -> bool:
    return annotation.get("iscrowd") in (1, "1")


def rotation_of(annotation: dict[str, Any]) -> float:
    """Return the degrees by which a box is turned about its centre, as CVAT and Label Studio note them."""
    attributes = annotation.get("attributes")
    degrees = (attributes if isinstance(attributes, dict) else annotation).get("rotation")
    return degrees % 180 if isinstance(degrees, int | float) and math.isfinite(degrees) else 0


def _round_turned_box(box: list[float], degrees: float) -> list[float]:
    x, y, width, height = box
    cosine = abs(math.cos(math.radians(degrees)))
    sine = abs(math.sin(math.radians(degrees)))
    new_width = width * cosine + height * sine
    new_height = width * sine + height * cosine
    upright = [x + (width - new_width) / 2, y + (height - new_height) / 2, new_width, new_height]
    return [round(value, 2) for value in upright]


def _mask(segmentation: Any, width: int, height: int) -> dict[str, Any] | None:
    """Convert polygons or run lengths to a compressed RLE, as pycocotools does when it scores."""
    if not segmentation:
        return None
    if isinstance(segmentation, list):
        outlines = segmentation if isinstance(segmentation[0], list) else [segmentation]
        # pycocotools would take two points for a box, and allocates by the length of the outline.
        limit = 4 * max(width, height)
        points = [np.array(one, float).ravel() for one in outlines]
        polygons = [one.clip(-limit, limit).tolist() for one in points if len(one) >= 6 and np.isfinite(one).all()]
        return rle.merge(rle.frPyObjects(polygons, height, width)) if polygons else None

    if list(segmentation["size"]) != [height, width]:
        raise ValueError(f"its mask is {segmentation['size']}, and its image [{height}, {width}]")
    counts = segmentation["counts"]
    runs = _runs(counts) if isinstance(counts, str) else counts
    if sum(runs) != width * height or min(runs) < 0:  # pycocotools trusts them
        raise ValueError("its mask's runs do not add up to its image")
    return rle.frPyObjects({"size": [height, width], "counts": runs}, height, width)


def _runs(text: str) -> list[int]:
    """Decode the run lengths in COCO's string form.

    A letter holds five bits. Numbers are signed, and from the fourth run on they are the change since two runs ago.
    """
    runs: list[int] = []
    value = shift = 0
    for code in (ord(letter) - 48 for letter in text):
        value |= (code & 31) << shift
        shift += 5
        if not code & 32:
            value -= (code & 16) << (shift - 4)
            runs.append(value + (runs[-2] if len(runs) > 2 else 0))
            value = shift = 0
    return runs
