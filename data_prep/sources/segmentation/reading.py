"""Images beside masks, read as a set for segmentation."""

import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from data_prep.errors import DataError
from data_prep.listing import Item, Listing, file_item
from data_prep.mask_files import UNLABELLED, MaskNote, values_in_file
from data_prep.names import some_of
from data_prep.sources import class_lists, split_lists, structure
from data_prep.sources.segmentation import classes, known_sets, scanning, summary
from data_prep.sources.segmentation.classes import Classes
from data_prep.sources.segmentation.pairs import Pairs
from data_prep.sources.segmentation.scanning import Scan
from data_prep.sources.split_lists import Splits
from data_prep.sources.survey import Survey

NAMES_SHOWN = 20
_BY_FOLDER = f"pass --layout {classes.BY_FOLDER}"


def read(survey: Survey, pairs: Pairs, layout: str = classes.USUAL) -> Listing:
    if not pairs.masks_of:
        raise DataError(
            f"{survey.root.path} has no masks that match its images. Put them in `images/` and `masks/` with the same "
            "stems, or name them as in `a.jpg` and `a_mask.png`."
        )
    if survey.denied:  # masks would go missing
        raise survey.denied[0]
    splits = _splits(survey, pairs)
    masks_of = {image: pairs.masks_of.get(image, []) for image in splits.of_image}
    wanted = [mask for masks in masks_of.values() if len(masks) == 1 or layout == classes.BY_FOLDER for mask in masks]
    scans = {scan.path: scan for scan in scanning.in_threads(scanning.scan, list(dict.fromkeys(wanted)))}
    found = classes.decide([scan for scan in scans.values() if not scan.problem], survey, layout)
    problems = {image: why for image, masks in masks_of.items() if (why := _problem(survey, masks, scans))}
    if found is None or len(problems) == len(masks_of):
        raise _refusal(survey, problems)
    summary.refuse_too_many(len(found.names), survey.root.path)

    notes = {}
    counts = {}
    for image, masks in masks_of.items():
        if image in problems:  # it is refused with the unreadable images, so that --skip-unreadable can leave it out
            notes[image] = MaskNote(problem=problems[image])
        else:
            notes[image], counts[image] = _joined(image, [scans[mask] for mask in masks], found)
    _leave_out_blank_tests(splits, counts)
    pixels = summary.PixelCounts()
    items: list[Item] = []
    for image, split in splits.of_image.items():
        for value, count in counts.get(image, {}).items():
            pixels.add(value, count, split)
        item = file_item(image, os.path.relpath(image, survey.root.path), 0, split)
        items.append(item._replace(annotation=notes[image].to_json()))

    listing = summary.listing_of(items, found.names, pixels, found.reading)
    listing.layout = layout
    if layout == classes.USUAL and len(found.names) == 2:
        listing.warnings[:0] = _folders_as_classes(survey, list(scans))
    listing.warnings += [*splits.warnings, *found.warnings, *_warnings(survey, pairs, problems)]
    listing.explained.update(survey.root.all_images, splits.files, _companions(survey))
    return listing


def _splits(survey: Survey, pairs: Pairs) -> Splits:
    """Choose the images that must have a mask, and give each its split."""
    root = survey.root
    with_masks = {os.path.dirname(image) for image in pairs.masks_of}
    folders = {os.path.dirname(image) for image in pairs.images}
    above = {str(parent) for folder in with_masks for parent in Path(folder).parents}
    extras = {folder for folder in folders - with_masks if folder in above or _is_extra(folder, root.path)}
    wanted = [image for image in pairs.images if os.path.dirname(image) not in extras]
    splits = split_lists.read(split_lists.find(root, "segmentation"), wanted, root)
    if others := [survey.name_of(image) for image in pairs.images if os.path.dirname(image) in extras]:
        splits.warnings.append(f"Left out {len(others)} image(s) in folders that have no masks, such as {others[0]}")

    tests = [image for image, split in splits.of_image.items() if split == "test"]
    if tests and pairs.masks_of.keys().isdisjoint(tests):
        _leave_out_tests(splits, "have no masks")
    return splits


def _is_extra(folder: str, root: str) -> bool:
    """Tell whether a folder holds only such images as a manual's figures."""
    return any(map(structure.is_extra, folder[len(root) :].split("/")))


def _leave_out_blank_tests(splits: Splits, counts: dict[str, Counter[int]]) -> None:
    """Cityscapes publishes masks for its test split, in which every pixel is unlabelled."""
    tests = [values for image, values in counts.items() if splits.of_image[image] == "test"]
    if set().union(*tests) == {UNLABELLED} and len(tests) < len(counts):
        _leave_out_tests(splits, "have masks with no labelled pixel")


def _leave_out_tests(splits: Splits, why: str) -> None:
    kept = {image: split for image, split in splits.of_image.items() if split != "test"}
    splits.warnings.append(f"Left out the test split, whose {len(splits.of_image) - len(kept)} image(s) {why}")
    splits.of_image = kept


def _problem(survey: Survey, masks: list[str], scans: dict[str, Scan]) -> str | None:
    if not masks:
        return "its mask is missing"
    several = some_of([survey.name_of(mask) for mask in masks]) if len(masks) > 1 else ""
    if not all(mask in scans for mask in masks):
        are_apart = len({os.path.dirname(mask) for mask in masks}) > 1
        remedy = f"if their folders are their classes, {_BY_FOLDER}" if are_apart else "merge them, or keep one"
        return f"it has several masks, {several}; {remedy}"
    for mask in masks:
        if scans[mask].problem:
            return f"its mask {survey.name_of(mask)} cannot be used: {scans[mask].problem}"
    return f"its masks {several} differ in size" if len({scans[mask].size for mask in masks}) > 1 else None


def _refusal(survey: Survey, problems: dict[str, str]) -> DataError:
    lines = "".join(f"\n  {survey.name_of(image)}: {why}" for image, why in list(problems.items())[:NAMES_SHOWN])
    return DataError(f"none of the {len(problems)} image(s) in {survey.root.path} has a usable mask:{lines}")


def _joined(image: str, scans: list[Scan], found: Classes) -> tuple[MaskNote, Counter[int]]:
    """Return the note of an image's masks, and the pixels of each value. A small mask lies in front of a large one."""
    scans = sorted(scans, key=lambda scan: scan.pixels[0])
    note, *overlays = (_note(image, scan, found) for scan in scans)
    counts = Counter[int]()
    if overlays:
        note = replace(note, overlays=[overlay.to_json() for overlay in overlays])
        counts.update(dict(enumerate(np.bincount(values_in_file(note, image).ravel()).tolist())))
    else:
        for key, count in scans[0].pixels.items():
            counts[found.value_of(key, scans[0])] += count
    return note, +counts


def _note(image: str, scan: Scan, found: Classes) -> MaskNote:
    note = MaskNote(scan.size, os.path.relpath(scan.path, os.path.dirname(image)), scan.crc32)
    if scan.tones:
        return replace(note, tones=[(colour, found.value_of(key, scan)) for colour, key in scan.tones])
    values = {code: found.value_of(scan.keys[code], scan) for code in scan.counts}
    return replace(note, changes=[(code, value) for code, value in values.items() if value != code])


def _folders_as_classes(survey: Survey, masks: list[str]) -> Iterator[str]:
    """Say how to use the folders of masks that mark only one thing. They may as well be patients or places."""
    names = sorted(set(classes.folder_names(masks, survey).values()))
    if 1 < len(names) <= len(masks) // 2:
        yield (
            f"The masks give one class and the background. To take each mask's class from its folder "
            f"({some_of(names)}), {_BY_FOLDER} to `couplformer prepare`."
        )


def _warnings(survey: Survey, pairs: Pairs, problems: dict[str, str]) -> Iterator[str]:
    if problems:
        image, why = next(iter(problems.items()))
        yield f"{len(problems)} image(s) have no usable mask, such as {survey.name_of(image)}: {why}"
    if pairs.strays:
        yield f"Did not use {len(pairs.strays)} mask(s) that have no image, such as {survey.name_of(pairs.strays[0])}"
    if pairs.unused and not any(map(known_sets.has_cityscapes_ids, next(iter(pairs.masks_of.values())))):
        yield f"Did not use {len(pairs.unused)} mask(s) of another kind, such as {survey.name_of(pairs.unused[0])}"


def _companions(survey: Survey) -> list[str]:
    """List the files that come with masks, and need no warning."""
    others = survey.root.all_others
    return [file for file in others if class_lists.is_class_list(file) or file.endswith("_polygons.json")]
