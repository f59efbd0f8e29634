"""Images beside masks, read as a set for segmentation."""

import os
from collections.abc import Iterator

from data_prep.errors import DataError
from data_prep.listing import Item, Listing, file_item
from data_prep.mask_files import MOST_CLASSES, UNLABELLED, MaskNote
from data_prep.names import some_of
from data_prep.sources import class_lists, split_lists, structure
from data_prep.sources.class_lists import ClassList
from data_prep.sources.segmentation import known_sets, numbering, summary
from data_prep.sources.segmentation.numbering import Numbering
from data_prep.sources.segmentation.pairs import Pairs
from data_prep.sources.segmentation.scanning import Scan, always_thin, scan_all
from data_prep.sources.split_lists import Splits
from data_prep.sources.survey import Survey

NAMES_SHOWN = 20
_ALONG_EDGES = "lie only in lines and specks, as after JPEG, anti-aliasing or smooth resizing"


def read(survey: Survey, pairs: Pairs) -> Listing:
    if not pairs.masks_of:
        raise DataError(
            f"{survey.root.path} has no masks that match its images. Put them in `images/` and `masks/` with the same "
            "stems, or name them as in `a.jpg` and `a_mask.png`."
        )
    if survey.denied:  # masks would go missing
        raise survey.denied[0]
    splits = _splits(survey, pairs)
    listed = class_lists.find(survey.root)
    mask_of = {image: found[0] for image in splits.of_image if len(found := pairs.masks_of.get(image, [])) == 1}
    scans = _scan(survey, mask_of, listed)
    problems = {image: why for image in splits.of_image if (why := _problem(survey, pairs, image, scans.get(image)))}
    usable = {image: scan for image, scan in scans.items() if image not in problems}
    if not usable:
        raise _refusal(survey, problems)

    classes = numbering.number(list(usable.values()), listed, mask_of[next(iter(usable))])
    summary.refuse_too_many(len(classes.names), survey.root.path)
    _leave_out_blank_tests(splits, usable, classes)
    pixels = summary.PixelCounts()
    items: list[Item] = []
    for image, split in splits.of_image.items():
        if image in problems:  # it is refused with the unreadable images, so that --skip-unreadable can leave it out
            note = MaskNote(problem=problems[image])
        else:
            note = _note(image, mask_of[image], usable[image], classes)
            for code, count in usable[image].counts.items():
                pixels.add(classes.value_of(code, usable[image]), count, split)
        item = file_item(image, os.path.relpath(image, survey.root.path), 0, split)
        items.append(item._replace(annotation=note.to_json()))

    listing = summary.listing_of(items, classes.names, pixels)
    listing.layout = "masks"
    listing.warnings += [*splits.warnings, *classes.warnings, *_warnings(survey, pairs, problems)]
    thin = always_thin(list(usable.values())) - {UNLABELLED, known_sets.VOC_OUTLINE}
    if thin and (not listed or classes.warnings):  # a class list that explains every value vouches for them
        listing.warnings.append(f"The masks may be blurred: {len(thin)} of their values {_ALONG_EDGES}")
    listing.explained.update(survey.root.all_images, splits.files, _companions(survey))
    return listing


def _splits(survey: Survey, pairs: Pairs) -> Splits:
    """Choose the images that must have a mask, and give each its split."""
    root = survey.root
    with_masks = {os.path.dirname(image) for image in pairs.masks_of}
    folders = {os.path.dirname(image) for image in pairs.images}
    extras = {folder for folder in folders - with_masks if _is_extra(folder, with_masks, root.path)}
    wanted = [image for image in pairs.images if os.path.dirname(image) not in extras]
    splits = split_lists.read(split_lists.find(root, "segmentation"), wanted, root)
    if others := [survey.name_of(image) for image in pairs.images if os.path.dirname(image) in extras]:
        splits.warnings.append(f"Left out {len(others)} image(s) in folders that have no masks, such as {others[0]}")

    tests = [image for image, split in splits.of_image.items() if split == "test"]
    if tests and pairs.masks_of.keys().isdisjoint(tests):
        _leave_out_tests(splits, "have no masks")
    return splits


def _is_extra(folder: str, with_masks: set[str], root: str) -> bool:
    """Tell whether a folder holds only such images as a cover or a manual's figures."""
    is_above = any(other.startswith(f"{folder}/") for other in with_masks)
    return is_above or any(map(structure.is_extra, folder[len(root) :].split("/")))


def _leave_out_blank_tests(splits: Splits, scans: dict[str, Scan], classes: Numbering) -> None:
    """Cityscapes publishes masks for its test split, in which every pixel is unlabelled."""
    tests = [scan for image, scan in scans.items() if splits.of_image[image] == "test"]
    values = {classes.value_of(code, scan) for scan in tests for code in scan.counts}
    if values == {UNLABELLED} and len(tests) < len(scans):
        _leave_out_tests(splits, "have masks with no labelled pixel")


def _leave_out_tests(splits: Splits, why: str) -> None:
    kept = {image: split for image, split in splits.of_image.items() if split != "test"}
    splits.warnings.append(f"Left out the test split, whose {len(splits.of_image) - len(kept)} image(s) {why}")
    splits.of_image = kept


def _scan(survey: Survey, mask_of: dict[str, str], listed: ClassList | None) -> dict[str, Scan]:
    """Scan each image's mask, and stop as soon as there are too many classes."""
    values = set(listed.names_by_value()) if listed else set()
    colours = {entry.colour for entry in listed.entries if entry.colour is not None} if listed else set()
    summary.refuse_too_many(len(values - {UNLABELLED, -1}), listed.file if listed else "")
    scans = {}
    suspects = []
    seen: dict[bool, set[int]] = {True: set(), False: set()}  # the colours and the values
    for (image, mask), scan in zip(mask_of.items(), scan_all(list(mask_of.values())), strict=True):
        scans[image] = scan
        is_colour = scan.mode == "RGB"
        if scan.is_blurred(colours if is_colour else values):
            suspects.append(scan)
        elif not scan.problem:
            seen[is_colour].update(scan.counts.keys() - {UNLABELLED, known_sets.VOC_OUTLINE})
        if len(seen[is_colour]) > MOST_CLASSES:
            raise DataError(
                f"the masks up to {survey.name_of(mask)} have {len(seen[is_colour])} different values; segmentation "
                f"takes at most {MOST_CLASSES} classes. They may number single objects, or be blurred."
            )
    for scan in suspects:
        # A sharp mask of small objects looks blurred too, but the other masks have its values.
        if not set(scan.thin) - {UNLABELLED, known_sets.VOC_OUTLINE} <= seen[scan.mode == "RGB"]:
            scan.problem = f"it is blurred: {len(scan.thin)} of its {len(scan.counts)} values {_ALONG_EDGES}"
    return scans


def _problem(survey: Survey, pairs: Pairs, image: str, scan: Scan | None) -> str | None:
    masks = pairs.masks_of.get(image, [])
    if not masks:
        return "its mask is missing"
    if scan is None:
        return f"it has several masks, {some_of([survey.name_of(mask) for mask in masks])}; merge them, or keep one"
    return scan.problem and f"its mask {survey.name_of(masks[0])} cannot be used: {scan.problem}"


def _refusal(survey: Survey, problems: dict[str, str]) -> DataError:
    lines = "".join(f"\n  {survey.name_of(image)}: {why}" for image, why in list(problems.items())[:NAMES_SHOWN])
    return DataError(f"none of the {len(problems)} image(s) in {survey.root.path} has a usable mask:{lines}")


def _note(image: str, mask: str, scan: Scan, classes: Numbering) -> MaskNote:
    changes = [(code, value) for code in scan.counts if (value := classes.value_of(code, scan)) != code]
    return MaskNote(scan.size, os.path.relpath(mask, os.path.dirname(image)), scan.crc32, changes)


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
