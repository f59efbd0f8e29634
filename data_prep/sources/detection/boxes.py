"""Boxes in COCO's terms, from whatever format, checked and listed."""

import contextlib
import json
import os
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from PIL import ExifTags, Image

from data_prep.annotations import clean_object
from data_prep.box_checks import BoxChecks
from data_prep.errors import DataError
from data_prep.images import FORMATS, UnreadableImageError, decode
from data_prep.labels import OBJECT_LABELS
from data_prep.listing import Item, Listing, Objects, file_item
from data_prep.names import printable, some_of, suffix_of
from data_prep.sources import label_files, pairing
from data_prep.sources.survey import Survey

_QUARTER_TURNS = (5, 6, 7, 8)  # EXIF's orientations that swap width and height
_DROPPED = "Dropped # box(es) with no area inside their image"
_SWAPPED = "Put in order the swapped corners of # box(es)"
_UNUSED = "Did not use, of # object(s), the {}"


class Annotated(NamedTuple):
    image: str
    image_id: object
    split: str | None
    size: tuple[int, int]
    file: str | None
    # As COCO has them, with the class's `label` in place of a category id, and the names of their `unused` parts.
    annotations: list[dict[str, Any]]


class Collector:
    """Gathers the items of a detection set, and counts what became of its annotations."""

    def __init__(self, root: str) -> None:
        self.root = root
        self.items: list[Item] = []
        self.warnings: list[str] = []
        self.objects = self.masks = self.degenerate = 0
        self.noted: dict[str, list[str]] = {}  # what was done with some annotations, and the place of each

    def add(self, images: Iterable[Annotated], checks: BoxChecks) -> None:
        for image, image_id, split, size, file, annotations in images:
            name = os.path.relpath(image, self.root)
            objects = []
            for number, annotation in enumerate(annotations, 1):
                place = f"{file}, annotation {annotation.get('id', number)} of {name}"
                try:
                    notes = [_UNUSED.format(key) for key in annotation.get("unused", ())] + _unswap(annotation)
                    cleaned = clean_object(annotation, annotation["label"], *size)
                    if size != (1, 1):  # an unreadable image says nothing about its boxes
                        checks.add(annotation, cleaned, printable(name), size)
                except ValueError as error:
                    raise DataError(f"{place}: {error}") from None
                if cleaned:
                    objects.append(cleaned)
                for note in notes if cleaned else [_DROPPED]:
                    self.noted.setdefault(note, []).append(place)
            self.objects += len(objects)
            self.masks += sum("mask" in one for one in objects)
            self.degenerate += len(annotations) - len(objects)
            about = {"image_id": image_id, "width": size[0], "height": size[1], "objects": objects}
            item = file_item(image, name, 0, split)
            self.items.append(item._replace(annotation=json.dumps(about, separators=(",", ":"))))
        self.warnings += checks.warnings()

    def listing(self, classes: list[str], category_ids: list[int], for_masks: bool = False) -> Listing:
        """`for_masks` leaves out the warnings about what a detector does without masks."""
        if not self.objects:
            raise DataError(". ".join([f"{self.root} has no image with a usable box", *self.warnings]))
        self.warnings += [f"{note.replace('#', str(len(at)), 1)}, such as {at[0]}" for note, at in self.noted.items()]
        has_masks = 2 * self.masks >= self.objects
        if not for_masks and has_masks and self.masks < self.objects:
            self.warnings.append(f"{self.objects - self.masks} object(s) have no mask, so their boxes stand in for one")
        if not for_masks and not has_masks and self.masks:
            self.warnings.append(f"Only {self.masks} of {self.objects} objects have a mask, so masks are not used")
        objects = Objects(category_ids, has_masks, self.degenerate)
        return Listing(classes, self.items, warnings=self.warnings, codec=OBJECT_LABELS, objects=objects)


def _unswap(annotation: dict[str, Any]) -> list[str]:
    """Give a box that was drawn upwards or leftwards a positive size, and return a note if it was."""
    box = annotation.get("bbox")
    is_a_box = isinstance(box, list) and len(box) == 4 and all(isinstance(value, int | float) for value in box)
    if not is_a_box or min(annotation["bbox"][2:]) >= -1:  # tools write -1 for an empty or an unknown box
        return []
    x, y, width, height = annotation["bbox"]
    annotation["bbox"] = [round(min(x, x + width), 2), round(min(y, y + height), 2), abs(width), abs(height)]
    annotation["area"] = abs(float(annotation.get("area") or 0))
    return [_SWAPPED]


def orphans(survey: Survey, used: list[str]) -> list[str]:
    """Return a warning about the files of boxes whose image is missing. They lie beside those that are used."""
    places = {(os.path.dirname(file), suffix_of(file)) for file in used}
    known = set(used)
    left_out = set(map(pairing.plain_stem, survey.selection.left_out))
    beside = [file for file in survey.root.all_others if (os.path.dirname(file), suffix_of(file)) in places]
    found = [file for file in beside if file not in known and pairing.plain_stem(file) not in left_out]
    found = [file for file in found if label_files.box_format(file)]
    return [f"Did not use {survey.counted(found, 'file(s) of boxes that have no image')}"] if found else []


def file_of_each(survey: Survey, suffix: str, kind: str) -> dict[str, str]:
    """Map each image that has a file of boxes to that file."""
    if survey.denied:  # boxes would go missing
        raise survey.denied[0]
    paired = pairing.pair(survey.root.per_image_files(suffix), survey.root.all_images, survey.root)
    if not paired:
        raise DataError(f"{survey.root.path} has no {kind} file with the stem of one of its images")
    for image, found in paired.items():
        if len(found) > 1:
            names = some_of([survey.name_of(file) for file in found])
            raise DataError(f"{image} has several {kind} files, {names}; leave all but one set out with --exclude")
    return {image: found[0] for image, found in paired.items()}


def size_of(path: str, width: object = None, height: object = None) -> tuple[int, int]:
    """Take the size that an annotation states, or else the upright image's. Tools write 0 where they do not know."""
    if all(re.fullmatch(r"[1-9]\d*(\.0+)?", str(side).strip()) for side in (width, height)):
        return int(float(str(width))), int(float(str(height)))
    if not os.path.isfile(path):
        return 1, 1  # it is reported with the other unreadable files
    # Decoding a whole set would take minutes. Pillow raises many types, and the decoder below reads more than it does.
    with contextlib.suppress(Exception), Image.open(path, formats=FORMATS) as image:
        # Pillow gives a TIFF's size upright, and decodes a whole PNG to look for metadata at its end.
        has_exif = image.format != "TIFF" and "exif" in image.info
        is_turned = has_exif and image.getexif().get(ExifTags.Base.Orientation) in _QUARTER_TURNS
        return (image.height, image.width) if is_turned else image.size
    try:
        return decode(Path(path).read_bytes()).size
    except (OSError, UnreadableImageError):
        return 1, 1


def listing_of(survey: Survey, images: list[Annotated], names: dict[int, str], convention: str) -> Listing:
    """`names` gives each class by its category id, in the order of the labels. `convention` is for the messages."""
    collector = Collector(survey.root.path)
    collector.add(images, BoxChecks(survey.root.path, convention))
    uses = Counter(names.values())
    classes = [name if uses[name] == 1 else f"{name} ({number})" for number, name in names.items()]
    return collector.listing(classes, list(names))
