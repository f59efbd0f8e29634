"""COCO's own layout, and labelling tools' exports in its format: one JSON file beside each split's images."""

import json
import mmap
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from data_prep.annotations import is_crowd
from data_prep.box_checks import BoxChecks
from data_prep.errors import DataError
from data_prep.listing import Listing, entries, subfolders
from data_prep.names import some_of, split_in_name
from data_prep.selection import EVERYTHING, Selection
from data_prep.sources.coco_categories import Categories
from data_prep.sources.detection.boxes import Annotated, Collector, size_of
from data_prep.sources.survey import MOST_FILES
from data_prep.text import read_text

OTHER_TASKS = ("captions_", "person_keypoints_", "image_info_", "stuff_", "panoptic_")


def matches(path: Path, selection: Selection = EVERYTHING) -> bool:
    return bool(_annotation_files(path, selection))


def root_of(path: Path) -> Path:
    folder = path if path.is_dir() else path.parent
    return folder.parent if folder.name.lower() == "annotations" else folder


def read(path: Path, work: Path, selection: Selection = EVERYTHING, *, for_masks: bool = False) -> Listing:
    """Read a set for detection. `for_masks` leaves out the warnings about what a detector does without masks."""
    if not (files := _annotation_files(path, selection)):
        raise DataError(f"{path} has no JSON file with COCO's images, annotations and categories")
    root = root_of(path)
    by_split: dict[str | None, Path] = {}
    for file in files:
        split = split_in_name(str(file.relative_to(root))) if len(files) > 1 or path.is_dir() else None
        if split in by_split:
            raise DataError(f"{by_split[split]} and {file} would both be the {split or 'only'} split; give one of them")
        by_split[split] = file

    contents = {file: _load(file) for file in by_split.values()}
    # The training file comes first, since its category ids are the ones that are kept.
    in_order = sorted(by_split, key=lambda split: split not in ("train", None))
    categories = Categories({by_split[split]: contents[by_split[split]] for split in in_order})
    collector = Collector(str(root))
    collector.warnings += categories.warnings
    for split, file in by_split.items():
        try:
            images = _images(contents.pop(file), file, root, split, categories.labels_in(file), collector.warnings)
            collector.add((one for one in images if selection.keeps(one.image)), BoxChecks(str(file)))
        except (KeyError, TypeError, AttributeError) as error:
            problem = f"an entry lacks {error}" if isinstance(error, KeyError) else error
            raise DataError(f"{file} is not in COCO's format: {problem}") from None
    listing = collector.listing(categories.classes, categories.ids, for_masks)
    others = [other for file in files for task in OTHER_TASKS for other in file.parent.glob(f"{task}*.json")]
    if others := [other for other in sorted(set(others)) if selection.keeps(other, holds_images=False)]:
        listing.warnings.append(f"Did not use {some_of([other.name for other in others])}, which serve other tasks")
    listing.explained = set(map(str, files + others))
    return listing


def _annotation_files(path: Path, selection: Selection) -> list[Path]:
    if not path.is_dir():
        return [path] if path.suffix.lower() == ".json" and _is_coco(path) else []
    splits = [folder for folder in subfolders(path) if split_in_name(folder.name)]
    found = []
    for parent in (path, *splits):
        for folder in (parent, *(inner for inner in subfolders(parent) if inner.name.lower() == "annotations")):
            candidates = [file for file in entries(folder) if file.suffix.lower() == ".json"]
            if len(candidates) <= MOST_FILES:
                found += [file for file in candidates if not file.name.startswith(OTHER_TASKS) and _is_coco(file)]
    return [file for file in dict.fromkeys(found) if selection.keeps(file, holds_images=False)]


def _is_coco(file: Path) -> bool:
    """Look for COCO's keys in a file without parsing it, which for COCO's training split takes gigabytes."""
    if not file.is_file() or not file.stat().st_size:
        return False
    with open(file, "rb") as opened, mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return any(_has_keys(content, codec) for codec in ("utf-8", "utf-16-le"))


def _has_keys(content: mmap.mmap, codec: str) -> bool:
    def has(key: str) -> bool:
        return content.find(f'"{key}"'.encode(codec)) >= 0

    return all(map(has, ("images", "annotations", "file_name"))) and (has("bbox") or has("segmentation"))


def _load(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text(file))
    except ValueError as error:
        raise DataError(f"{file} is not valid JSON: {error}") from None
    for key in ("images", "annotations", "categories"):
        if not isinstance(content, dict) or not isinstance(content.get(key), list):
            raise DataError(f"{file} has no list of {key}")
    return content


def _images(
    content: dict[str, Any], file: Path, root: Path, split: str | None, labels: dict[str, int], warnings: list[str]
) -> Iterator[Annotated]:
    """Yield each image of one file with its annotations, and add to `warnings` what is left out."""
    of_image: dict[str, list[Any]] = {str(image["id"]): [] for image in content["images"]}
    if len(of_image) < len(content["images"]):
        raise DataError(f"{file} gives the same id to several images")
    for annotation in content["annotations"]:
        of_image.get(str(annotation["image_id"]), []).append(annotation)
    if orphans := len(content["annotations"]) - sum(map(len, of_image.values())):
        warnings.append(f"Left out {orphans} annotation(s) of images that are not listed in {file.name}")

    folders = _image_folders(file, root, split)
    images = sorted(content["images"], key=lambda image: image["file_name"])
    paths = [_locate(image["file_name"].replace("\\", "/"), folders) for image in images]
    if not any(map(os.path.isfile, paths)):
        warnings.append(f"Left out {file}: none of its {len(paths)} images is in {folders[0]}")
        return
    commonest, uses = Counter(paths).most_common(1)[0]
    if uses > 1:
        raise DataError(f"{file} has several images that lead to {commonest}")
    # CVAT marks every painted mask as a crowd, and crowds are not trained on. In COCO itself 1% are.
    if 2 * sum(is_crowd(annotation) for annotation in content["annotations"]) > len(content["annotations"]):
        warnings.append(f"Most annotations in {file} are marked as crowds; they are all taken as single objects")
        for annotation in content["annotations"]:
            annotation["iscrowd"] = 0

    for image, path in zip(images, paths, strict=True):
        annotations = of_image[str(image["id"])]
        for annotation in annotations:
            category = annotation["category_id"]
            if str(category) not in labels:
                place = f"{file}, annotation {annotation.get('id')} of {image['file_name']}"
                raise DataError(f"{place}: its category {category!r} is not listed")
            annotation["label"] = labels[str(category)]
            annotation["unused"] = [key for key in ("keypoints", "caption", "score") if annotation.get(key)]
        size = size_of(path, image.get("width"), image.get("height"))
        yield Annotated(path, image["id"], split, size, str(file), annotations)


def _image_folders(file: Path, root: Path, split: str | None) -> list[Path]:
    """List where COCO, CVAT, Label Studio, Roboflow and FiftyOne put the images, the most specific place first."""
    part = file.stem.removeprefix("instances_")
    parents = dict.fromkeys([root_of(file), root])
    inner = (part, f"images/{part}", "", "images", "data")
    usual = [folder for parent in parents for name in inner if (folder := parent / name).is_dir()]
    split = split or split_in_name(file.name)
    return usual + [one for folder in usual for one in subfolders(folder) if split and split_in_name(one.name) == split]


def _locate(name: str, folders: list[Path]) -> str:
    """Find an image by its path, or else by its file name: tools also write the path on their own machine."""
    places = (os.path.join(folder, form) for form in (name, os.path.basename(name)) for folder in folders)
    return os.path.normpath(next(filter(os.path.isfile, places), os.path.join(folders[0], name)))
