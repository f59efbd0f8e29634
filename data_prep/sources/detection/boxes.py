"""Boxes in COCO's terms, from whatever format, checked and listed as COCO's own are."""

import json
import os
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from PIL import ExifTags, Image

from data_prep.annotations import clean_object
from data_prep.box_checks import BoxChecks
from data_prep.errors import DataError
from data_prep.images import FORMATS, UnreadableImageError, decode
from data_prep.labels import OBJECT_LABELS
from data_prep.listing import Listing, Objects, file_item
from data_prep.names import look_alike_warnings, some_of
from data_prep.sources import coco, pairing
from data_prep.sources.survey import Survey

_QUARTER_TURNS = (5, 6, 7, 8)  # EXIF's orientations that swap width and height


class Annotated(NamedTuple):
    image: str
    split: str | None
    size: tuple[int, int]
    file: str | None
    annotations: list[dict[str, Any]]  # as COCO has them, with the class's `label` in place of a category id


def file_of_each(survey: Survey, files: list[str], kind: str) -> dict[str, str]:
    """Map each image that has a file of boxes to that file."""
    if survey.denied:  # boxes would go missing
        raise survey.denied[0]
    paired = pairing.pair(files, survey.root.all_images, survey.root)
    if not paired:
        raise DataError(f"{survey.root.path} has no {kind} file with the stem of one of its images")
    for image, found in paired.items():
        if len(found) > 1:
            names = some_of([survey.name_of(file) for file in found])
            raise DataError(f"{image} has several {kind} files, {names}; move all but one set out of the source")
    return {image: found[0] for image, found in paired.items()}


def upright_size(path: str) -> tuple[int, int]:
    """Read an image's size from its header where Pillow can, since decoding a whole set would take minutes."""
    if not os.path.isfile(path):
        return 1, 1  # it is reported with the other unreadable files
    try:
        with Image.open(path, formats=FORMATS) as image:
            # Pillow gives a TIFF's size upright, and decodes a whole PNG to look for metadata at its end.
            has_exif = image.format != "TIFF" and "exif" in image.info
            is_turned = has_exif and image.getexif().get(ExifTags.Base.Orientation) in _QUARTER_TURNS
            return (image.height, image.width) if is_turned else image.size
    except Exception:  # Pillow raises many types, and the project's decoder reads more than it does
        return _decoded_size(path)


def _decoded_size(path: str) -> tuple[int, int]:
    try:
        return decode(Path(path).read_bytes()).size
    except (OSError, UnreadableImageError):
        return 1, 1


def listing_of(survey: Survey, images: list[Annotated], names: dict[int, str], convention: str) -> Listing:
    """`names` gives each class by its category id, in the order of the labels. `convention` is for the messages."""
    checks = BoxChecks(survey.root.path, convention)
    counts = Counter[str]()
    items = []
    for number, (image, split, size, file, annotations) in enumerate(images, 1):
        objects = []
        for annotation in annotations:
            try:
                cleaned = clean_object(annotation, annotation["label"], *size)
            except ValueError as error:
                raise DataError(f"{file}: {error}") from None
            if size != (1, 1):  # an unreadable image says nothing about its boxes
                checks.add(annotation, cleaned, survey.name_of(image), size)
            if cleaned is None:
                counts["degenerate"] += 1
                continue
            objects.append(cleaned)
            counts["objects"] += 1
            if "mask" in cleaned:
                counts["masks"] += 1
        about = {"image_id": number, "width": size[0], "height": size[1], "objects": objects}
        item = file_item(image, os.path.relpath(image, survey.root.path), 0, split)
        items.append(item._replace(annotation=json.dumps(about, separators=(",", ":"))))
    if not counts["objects"]:
        raise DataError(f"{survey.root.path} has no image with a usable box; {convention}")

    has_masks = 2 * counts["masks"] >= counts["objects"]
    uses = Counter(names.values())
    classes = [name if uses[name] == 1 else f"{name} ({number})" for number, name in names.items()]
    warnings = [*checks.warnings(), *coco.warnings_about_boxes(counts), *coco.warnings_about_masks(counts, has_masks)]
    return Listing(
        classes,
        items,
        warnings=[*look_alike_warnings(classes), *warnings],
        codec=OBJECT_LABELS,
        objects=Objects(list(names), has_masks, counts["degenerate"]),
    )
