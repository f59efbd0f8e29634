"""What a source's masks mean. The steps are taken once, for the whole set: keys, noise, numbering, doubts."""

import hashlib
import json
import os
from dataclasses import dataclass

from data_prep.errors import DataError, UnclearMasksError
from data_prep.labels import MaskReading
from data_prep.mask_files import MOST_CLASSES, UNLABELLED
from data_prep.names import SPLIT_NAMES, printable, some_of
from data_prep.sources import class_lists, structure
from data_prep.sources.class_lists import ClassList, Entry
from data_prep.sources.segmentation import doubts, keys, known_sets, noise, numbering, pairs
from data_prep.sources.segmentation.keys import NO_LABEL, WHITE, written
from data_prep.sources.segmentation.numbering import Numbering
from data_prep.sources.segmentation.scanning import GREY, Scan
from data_prep.sources.survey import Survey

USUAL = "masks"
BY_FOLDER = "mask-folders"  # what a mask marks is of the class that its folder names
BY_VALUE = "mask-values"  # class lists are left out, and there are no doubts
LAYOUTS = (USUAL, BY_FOLDER, BY_VALUE)


@dataclass
class Classes:
    names: dict[int, str]  # by stored value, in rising order
    stored: dict[str, dict[int, int]]  # for each mask, the stored value of each key; other keys are unlabelled
    reading: MaskReading
    warnings: list[str]

    def value_of(self, key: int, scan: Scan) -> int:
        return self.stored[scan.path].get(key, UNLABELLED)


def decide(scans: list[Scan], survey: Survey, layout: str) -> Classes | None:
    """Give a `problem` to each mask that cannot be used. Return None if that is all of them."""
    if not scans:
        return None
    lists = class_lists.all_in(survey.root) if layout == USUAL else []
    own_lists = _own_lists(scans, lists)
    listed = None if own_lists else class_lists.chosen_from(lists)
    by_colour = keys.assign(scans, listed)
    if own_lists and not by_colour:
        listed = _merged(scans, own_lists, survey)
    elif own_lists:
        listed = class_lists.chosen_from(lists)
    warnings = noise.sort_out(_usable(scans), _listed_keys(listed, by_colour), by_colour, survey.name_of)
    if not (scans := _usable(scans)):
        return None
    _refuse_too_many_keys(scans)

    is_known = known_sets.has_cityscapes_ids(scans[0].path) or known_sets.names_for(scans[0].path) is not None
    has_doubts = layout != BY_VALUE and not is_known
    if has_doubts and _number_objects(scans, listed, survey):
        numbered = _one_class_of_objects(scans, listed, survey)
    else:
        numbered = numbering.number(scans, listed, by_colour)
    if has_doubts and not by_colour and WHITE not in numbered.stored and not numbering.white_is_listed(listed):
        doubts.refuse_doubtful_white(scans, len(listed.entries) if listed else 0, survey.name_of)

    warnings += numbered.warnings
    if layout == BY_FOLDER:
        return _by_folder(scans, numbered, by_colour, survey, warnings)
    meaning = listed.entries if listed else sorted(numbered.stored.items()) if is_known else None
    reading: MaskReading = {
        "layout": layout,
        "list": hashlib.sha256(json.dumps(meaning).encode()).hexdigest()[:16] if meaning else None,
        "keys": [[] for _ in numbered.names] if own_lists else _spellings(scans, numbered, by_colour),
    }
    return Classes(numbered.names, {scan.path: numbered.stored for scan in scans}, reading, warnings)


def _usable(scans: list[Scan]) -> list[Scan]:
    return [scan for scan in scans if not scan.problem]


def _listed_keys(listed: ClassList | None, by_colour: bool) -> set[int]:
    if listed is None:
        return set()
    if by_colour:
        return {entry.colour for entry in listed.entries if entry.colour is not None}
    is_for_black_and_white = listed.entries[0].value is None and len(listed.entries) <= 2
    return set() if is_for_black_and_white else set(listed.names_by_value()) - {NO_LABEL}


def _refuse_too_many_keys(scans: list[Scan]) -> None:
    found = {key for scan in scans for key in scan.pixels} - {NO_LABEL, WHITE, known_sets.VOC_OUTLINE}
    if len(found) > MOST_CLASSES:
        raise DataError(
            f"the masks have {len(found)} different values; segmentation takes at most {MOST_CLASSES} classes. They "
            "may number single objects, or be blurred."
        )


def _own_lists(scans: list[Scan], lists: list[ClassList]) -> dict[str, ClassList]:
    """Give each mask the list in its own folder, if the lists differ. LabelMe numbers each image's classes anew."""
    in_folder = {os.path.dirname(one.file): one for one in lists}
    folders = {os.path.dirname(scan.path) for scan in scans}
    if len(lists) > len(in_folder) or folders != in_folder.keys() or class_lists.contradiction(lists) is None:
        return {}
    return {scan.path: in_folder[os.path.dirname(scan.path)] for scan in scans}


def _merged(scans: list[Scan], own_lists: dict[str, ClassList], survey: Survey) -> ClassList:
    """Make one list of the masks' own, and turn their keys into its values."""
    lists = list(own_lists.values())
    firsts = {one.entries[0].name for one in lists}
    names = sorted({entry.name for one in lists for entry in one.entries}, key=lambda name: (name not in firsts, name))
    value_of = {name: value for value, name in enumerate(names)}
    for scan in scans:
        own = own_lists[scan.path]
        named = own.names_by_value()
        if unnamed := set(scan.keys.values()) - named.keys() - {NO_LABEL}:
            scan.problem = f"{survey.name_of(own.file)} has no name for its value {min(unnamed)}"
        else:
            scan.keys = {code: value_of[named[key]] if key in named else key for code, key in scan.keys.items()}
    return ClassList(lists[0].file, [Entry(name, value) for name, value in value_of.items()])


def _number_objects(scans: list[Scan], listed: ClassList | None, survey: Survey) -> bool:
    """A list that has a name for each value says that the values are classes."""
    values = {key for scan in scans for key in scan.pixels} - {0, WHITE, NO_LABEL}
    if listed and len(listed.entries) >= len(values) + (len(_foreground(listed)) == 1):
        return False
    return doubts.number_objects(scans, pairs.is_named_for_objects(scans[0].path, survey.root))


def _foreground(listed: ClassList) -> list[str]:
    return [entry.name for entry in listed.entries if not numbering.is_background(entry.name)]


def _one_class_of_objects(scans: list[Scan], listed: ClassList | None, survey: Survey) -> Numbering:
    if listed is None or len(names := _foreground(listed)) != 1:
        raise doubts.refusal_of_objects(scans, survey.name_of)
    stored = {key: min(key, 1) for scan in scans for key in scan.pixels if key not in (WHITE, NO_LABEL)}
    warning = f"The masks number single objects, which were all taken as {names[0]!r}"
    return Numbering({0: "background", 1: names[0]}, stored, [warning])


def _spellings(scans: list[Scan], numbered: Numbering, by_colour: bool) -> list[list[str]]:
    """List each class's values in the source, and then its colours there."""
    palette = {scan.keys[code]: colour for scan in scans for code, colour in scan.palette.items()}
    found: dict[int, list[str]] = {value: [] for value in numbered.names}
    for key, value in numbered.stored.items():
        if value in found:
            found[value].append(written(key, by_colour))
            if not by_colour and (key in palette or (key <= WHITE and not palette)):
                found[value].append(written(palette.get(key, GREY * key), by_colour=True))
    return list(found.values())


def _by_folder(scans: list[Scan], numbered: Numbering, by_colour: bool, survey: Survey, warnings: list[str]) -> Classes:
    folder_of = folder_names([scan.path for scan in scans], survey)
    marks: dict[str, set[int]] = {}
    for scan in scans:
        if found := scan.pixels.keys() & numbered.stored.keys() - {0}:
            marks.setdefault(folder_of[scan.path], set()).update(found)
    for name, found in marks.items():
        if len(found) > 1:
            values = some_of([written(key, by_colour) for key in sorted(found)])
            raise UnclearMasksError(
                f"the masks in {name!r} have {values} on the background, so their folder cannot be their class; "
                f"pass --layout {USUAL}"
            )
    names = ["background", *sorted(marks)]
    of_folder = {name: {0: 0, **dict.fromkeys(marks[name], value)} for value, name in enumerate(names[1:], 1)}
    stored = {scan.path: of_folder.get(folder_of[scan.path], {0: 0}) for scan in scans}
    spellings = [[written(key, by_colour) for key in found] for found in ({0}, *(marks[name] for name in names[1:]))]
    if unused := class_lists.all_in(survey.root):
        warnings.append(f"The classes were taken from the folders, and not from {survey.name_of(unused[0].file)}")
    return Classes(dict(enumerate(names)), stored, {"layout": BY_FOLDER, "list": None, "keys": spellings}, warnings)


def folder_names(masks: list[str], survey: Survey) -> dict[str, str]:
    """Name for each mask the outermost folder that sets it apart, and that is neither a split nor mere storage."""
    above = os.path.dirname(survey.root.path)
    parts = {}
    for folder in {os.path.dirname(mask) for mask in masks}:
        top, *inner = printable(os.path.relpath(folder, above)).split("/")
        parts[folder] = [top, *(name for name in inner if not _is_structure(name))]
    shared = len(os.path.commonprefix(list(parts.values())))
    return {mask: parts[os.path.dirname(mask)][: shared + 1][-1] for mask in masks}


def _is_structure(name: str) -> bool:
    return name.lower() in SPLIT_NAMES or structure.is_storage(name) or pairs.only_says_mask(name)
