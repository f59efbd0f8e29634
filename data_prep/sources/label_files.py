"""Recognising the kinds of annotation file in a source, to choose a reader or to name them in a message."""

import os
import re
from typing import NamedTuple, TypeVar

from data_prep.names import stem_of, suffix_of
from data_prep.sources.survey import Folder
from data_prep.text import decode

T = TypeVar("T")
START_BYTES = 1 << 16
FILES_OPENED = 20  # of each suffix
_PER_IMAGE_SUFFIXES = (".xml", ".txt", ".json", ".csv", ".mat", ".npy", ".cls", "")
_LIST_SUFFIXES = (".json", ".jsonl", ".ndjson", ".xml", ".yaml", ".yml", ".csv", ".tsv")
_SPREADSHEET_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")
_CONVERT_BOXES = "convert them to COCO's format to train a detector"
_SAVE_AS_TABLE = "save the labels as a CSV table of images and labels"


class BoxFormat(NamedTuple):
    name: str
    mark: re.Pattern[str]
    label: re.Pattern[str]
    layout: str | None = None  # the reader that takes it


_BOX_FORMATS = (
    BoxFormat("Pascal VOC XML", re.compile("<bndbox>"), re.compile(r"<object>.*?<name>(.*?)</name>", re.DOTALL), "voc"),
    BoxFormat(
        "YOLO",
        re.compile(r"\A\s*\d+(\.0+)?([ \t,;]+[-\d.eE]+){4,}"),
        re.compile(r"^\s*(\d+)[\s.,;]", re.MULTILINE),
        "yolo",
    ),
    BoxFormat("LabelMe", re.compile(r'"shapes"\s*:'), re.compile(r'"label"\s*:\s*"(.*?)"')),
)


class LabelFiles(NamedTuple):
    """Annotation files of one kind."""

    kind: str
    files: list[str]
    remedy: str
    boxes: BoxFormat | None = None


def find(root: Folder, explained: set[str]) -> list[LabelFiles]:
    """Sort the files that are not images, and not yet explained, into kinds of annotation."""
    per_image: dict[str, list[str]] = {}
    lists = []
    spreadsheets = []
    for file in root.all_others:
        if file in explained:
            continue
        suffix = suffix_of(file)
        if suffix in _PER_IMAGE_SUFFIXES and root.images_named(stem_of(file)):
            per_image.setdefault(suffix, []).append(file)
        elif suffix in _LIST_SUFFIXES:
            lists.append(file)
        elif suffix in _SPREADSHEET_SUFFIXES:
            spreadsheets.append(file)

    found = [_per_image_kind(files) for files in per_image.values()]
    if naming := [file for file in lists[:FILES_OPENED] if _names_images(file, root)]:
        remedy = f"if one is in COCO's format, give it as the source; otherwise {_SAVE_AS_TABLE}"
        found.append(LabelFiles("annotation file(s) that name its images", naming, remedy))
    if spreadsheets:
        found.append(LabelFiles("spreadsheet(s)", spreadsheets, _SAVE_AS_TABLE))
    return found


def box_format(file: str) -> BoxFormat | None:
    start = _start_of(file)
    possible = [boxes for boxes in _BOX_FORMATS if boxes.layout != "yolo" or suffix_of(file) == ".txt"]
    return next((boxes for boxes in possible if boxes.mark.search(start)), None)


def box_labels(file: str, found: LabelFiles) -> set[str]:
    return set(found.boxes.label.findall(_start_of(file))) if found.boxes else set()


def images_of(file: str, root: Folder) -> list[str]:
    """Find the image that a file describes. Of several with its name, prefer one in a folder named like the file's."""
    images = root.images_named(stem_of(file))
    folder = os.path.basename(os.path.dirname(file))
    return [image for image in images if os.path.basename(os.path.dirname(image)) == folder] or images


def spread(files: list[T], count: int = FILES_OPENED) -> list[T]:
    """Choose about `count` files from all parts of a list."""
    return files[:: max(1, len(files) // count)]


def _per_image_kind(files: list[str]) -> LabelFiles:
    # The files of background images are empty, and may be most of them.
    filled = [file for file in files if os.path.isfile(file) and os.path.getsize(file)]
    formats = set(map(box_format, spread(filled)))
    for boxes in _BOX_FORMATS:
        if boxes in formats:
            remedy = f"to train a detector, pass --layout {boxes.layout}" if boxes.layout else _CONVERT_BOXES
            return LabelFiles(f"{boxes.name} file(s) of boxes", files, remedy, boxes)
    return LabelFiles("file(s) that describe one image each", files, _SAVE_AS_TABLE)


def _names_images(file: str, root: Folder) -> bool:
    names = re.findall(r"""[^\s"'<>/\\,:\[\]{}]+""", _start_of(file))
    names = [re.sub(r"^[0-9a-f]{8}-(?=.+\.)", "", name) for name in names] + names  # Label Studio's uploads
    return any(root.images_named(name) for name in names if len(name) > 4)  # a short number matches by chance


def _start_of(file: str) -> str:
    if not os.path.isfile(file) or not os.access(file, os.R_OK):
        return ""
    with open(file, "rb") as opened:
        return decode(opened.read(START_BYTES)).text
