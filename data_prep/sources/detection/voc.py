"""Pascal VOC's XML files, as LabelImg, Roboflow and CVAT write them, and as VOC's own download has them."""

import math
from typing import Any
from xml.etree import ElementTree

from data_prep.errors import DataError
from data_prep.listing import Listing
from data_prep.sources import split_lists
from data_prep.sources.detection import boxes
from data_prep.sources.survey import Survey
from data_prep.text import read_text

CONVENTION = "VOC's boxes are corners in pixels, counted from 1"
_USUAL_TAGS = ("bndbox", "attributes")  # of an object's elements that hold further elements


class _TreeWithoutEntities(ElementTree.TreeBuilder):
    """Entities can make a small file expand without limit. They need a DOCTYPE, which no labelling tool writes."""

    def doctype(self, name: str, pubid: str | None, system: str | None) -> None:
        raise DataError("it has a DOCTYPE, which is not allowed")


def read(survey: Survey) -> Listing:
    root = survey.root
    file_of = boxes.file_of_each(survey, ".xml", "Pascal VOC XML")
    splits = split_lists.read(split_lists.find(root, "main"), root.all_images, root)
    # An image without objects has a file too. One without a file has not been labelled, and is left to a warning.
    labelled = [image for image in splits.of_image if image in file_of]
    images = [_annotated(one, number, splits.of_image[one], file_of[one]) for number, one in enumerate(labelled, 1)]

    names = sorted({annotation["name"] for image in images for annotation in image.annotations})
    label_of = {name: label for label, name in enumerate(names)}
    for image in images:
        for annotation in image.annotations:
            annotation["label"] = label_of[annotation["name"]]
    listing = boxes.listing_of(survey, images, dict(enumerate(names, 1)), CONVENTION)
    listing.layout = "voc"
    listing.warnings += splits.warnings + boxes.orphans(survey, list(file_of.values()))
    listing.explained.update(file_of.values(), splits.files, splits.unlisted)
    return listing


def _annotated(image: str, number: int, split: str | None, file: str) -> boxes.Annotated:
    try:
        tree = _parse(file)
        annotations = [_annotation(element) for element in tree.findall("object")]
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise DataError(f"{file} cannot be read as Pascal VOC XML: {error}") from None
    size = boxes.size_of(image, tree.findtext("size/width"), tree.findtext("size/height"))
    return boxes.Annotated(image, number, split, size, file, annotations)


def _parse(file: str) -> ElementTree.Element:
    text = read_text(file).lstrip()  # the parser itself knows few encodings
    return ElementTree.fromstring(text, ElementTree.XMLParser(target=_TreeWithoutEntities()))


def _annotation(element: ElementTree.Element) -> dict[str, Any]:
    """Convert one object. Its parts, such as a person's hands, have boxes of their own, which are not read."""
    name = (element.findtext("name") or "").strip()
    if not name:
        raise ValueError("an object has no name")
    left, top, right, bottom = (_number(element, f"bndbox/{corner}") for corner in ("xmin", "ymin", "xmax", "ymax"))
    (x, width), (y, height) = _extent(left, right), _extent(top, bottom)
    is_difficult = (element.findtext("difficult") or "").strip().lower() in ("1", "true")
    annotation = {
        "name": name,
        "bbox": [round(value, 2) for value in (x, y, width, height)],
        "iscrowd": int(is_difficult),
        "unused": sorted({f"<{child.tag}>" for child in element if child.tag not in _USUAL_TAGS and len(child)}),
    }
    for attribute in element.findall("attributes/attribute[name='rotation']"):  # CVAT's
        annotation["rotation"] = _number(attribute, "value")
    return annotation


def _extent(first: float, second: float) -> tuple[float, float]:
    """Return the start and the length of a box's side. The length is negative if the corners are swapped."""
    # Both corners lie inside the box. Some tools write 0 at the image's edge all the same.
    start, end = max(min(first, second) - 1, 0), max(first, second)
    return (start, end - start) if first <= second else (end, start - end)


def _number(element: ElementTree.Element, path: str) -> float:
    written = element.findtext(path)
    if written is None:
        raise ValueError(f"an object has no {path}")
    try:
        value = float(written.replace(",", "."))
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise ValueError(f"an object's {path} is {written!r}, which is not a number")
    return value
