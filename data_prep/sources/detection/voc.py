"""Pascal VOC's XML files, as LabelImg, Roboflow and CVAT write them, and as VOC's own download has them."""

import math
import re
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from data_prep.errors import DataError
from data_prep.listing import Listing
from data_prep.names import stem_of, suffix_of
from data_prep.sources import split_lists
from data_prep.sources.detection import boxes
from data_prep.sources.survey import Survey

CONVENTION = "VOC's boxes are corners in pixels, counted from 1"


class _TreeWithoutEntities(ElementTree.TreeBuilder):
    """Entities can make a small file expand without limit. They need a DOCTYPE, which no labelling tool writes."""

    def doctype(self, name: str, pubid: str | None, system: str | None) -> None:
        raise DataError("it has a DOCTYPE, which is not allowed")


def read(survey: Survey) -> Listing:
    root = survey.root
    files = [file for file in root.all_others if suffix_of(file) == ".xml" and root.images_named(stem_of(file))]
    file_of = boxes.file_of_each(survey, files, "Pascal VOC XML")
    splits = split_lists.read(split_lists.find(root, "main"), root.all_images, root)
    # An image without objects has a file too. One without a file has not been labelled, and is left to a warning.
    images = [_annotated(image, split, file_of[image]) for image, split in splits.of_image.items() if image in file_of]

    names = sorted({annotation["name"] for image in images for annotation in image.annotations})
    label_of = {name: label for label, name in enumerate(names)}
    for image in images:
        for annotation in image.annotations:
            annotation["label"] = label_of[annotation["name"]]
    listing = boxes.listing_of(survey, images, dict(enumerate(names, 1)), CONVENTION)
    listing.layout = "voc"
    listing.warnings += splits.warnings
    listing.explained.update(file_of.values(), splits.files, splits.unlisted)
    return listing


def _annotated(image: str, split: str | None, file: str) -> boxes.Annotated:
    try:
        tree = _parse(file)
        annotations = [_annotation(element) for element in tree.findall("object")]
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise DataError(f"{file} cannot be read as Pascal VOC XML: {error}") from None
    sides = [(tree.findtext(f"size/{side}") or "").strip() for side in ("width", "height")]
    if all(re.fullmatch(r"[1-9]\d*(\.0+)?", side) for side in sides):
        size = (int(float(sides[0])), int(float(sides[1])))
    else:  # LabelImg writes 0 for an image whose suffix is wrong
        size = boxes.upright_size(image)
    return boxes.Annotated(image, split, size, file, annotations)


def _parse(file: str) -> ElementTree.Element:
    if not Path(file).is_file():
        raise ValueError("it is not a file")
    content = Path(file).read_bytes()
    # The parser knows few encodings, and tools on Windows use their code page without saying so.
    if b"\0" not in content[:4]:
        declared = re.match(rb"""\s*<\?xml[^>]*encoding=["']([\w-]+)""", content)
        try:
            text = content.decode(declared[1].decode() if declared else "utf-8-sig")
        except UnicodeDecodeError:
            text = content.decode("cp1252", "replace")
        return ElementTree.fromstring(text.lstrip(), ElementTree.XMLParser(target=_TreeWithoutEntities()))
    return ElementTree.fromstring(content, ElementTree.XMLParser(target=_TreeWithoutEntities()))


def _annotation(element: ElementTree.Element) -> dict[str, Any]:
    """Convert one object. Its parts, such as a person's hands, have boxes of their own, which are not read."""
    name = (element.findtext("name") or "").strip()
    if not name:
        raise ValueError("an object has no name")
    left, top, right, bottom = (_number(element, f"bndbox/{corner}") for corner in ("xmin", "ymin", "xmax", "ymax"))
    # Both corners lie inside the box. Some tools write 0 at the image's edge all the same.
    x = max(left - 1, 0)
    y = max(top - 1, 0)
    is_difficult = (element.findtext("difficult") or "").strip().lower() in ("1", "true")
    annotation = {
        "name": name,
        "bbox": [round(value, 2) for value in (x, y, right - x, bottom - y)],
        "iscrowd": int(is_difficult),
    }
    for attribute in element.findall("attributes/attribute[name='rotation']"):  # CVAT's
        annotation["rotation"] = _number(attribute, "value")
    return annotation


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
