"""Tiny-ImageNet's original layout, where validation labels are in a text file and not in folder names."""

import os
from pathlib import Path

from data_prep.errors import DataError
from data_prep.listing import Listing, file_item, files_under, subfolders
from data_prep.names import is_image_name
from data_prep.text import filled_lines

ANNOTATIONS = "val/val_annotations.txt"


def matches(root: Path) -> bool:
    return (root / ANNOTATIONS).is_file() and (root / "train").is_dir()


def read(root: Path, work: Path) -> Listing:
    if not matches(root):
        raise DataError(f"{root} lacks Tiny-ImageNet's train folder or its {ANNOTATIONS}")
    lines = (line.split() for line in filled_lines(root / ANNOTATIONS))
    validation = {words[0]: words[1] for words in lines if len(words) > 1}
    folders = subfolders(root / "train")
    labels = {wnid: label for label, wnid in enumerate(sorted({f.name for f in folders} | set(validation.values())))}

    found = [(file, folder.name, "train") for folder in folders for file in filter(is_image_name, files_under(folder))]
    # By name, since many users have since moved these into class folders.
    paths = {os.path.basename(file): file for file in filter(is_image_name, files_under(root / "val"))}
    found += [(paths.pop(name, str(root / "val/images" / name)), wnid, "val") for name, wnid in validation.items()]
    items = [file_item(file, os.path.relpath(file, root), labels[wnid], split) for file, wnid, split in found]

    unlabelled = len(paths)
    if (root / "test").is_dir():
        unlabelled += sum(map(is_image_name, files_under(root / "test")))
    warnings = [f"Left out {unlabelled} image(s) without labels (the test images have none)"] if unlabelled else []
    return Listing(list(labels), items, warnings=warnings)
