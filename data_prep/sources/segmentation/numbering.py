"""From the codes found in a source's masks to its classes, and the value that each is stored as."""

import itertools
import os
from collections import Counter
from dataclasses import dataclass, field

from data_prep.mask_files import UNLABELLED
from data_prep.names import some_of
from data_prep.sources.class_lists import ClassList
from data_prep.sources.segmentation import known_sets
from data_prep.sources.segmentation.scanning import Scan
from data_prep.sources.tables.text import plain

WHITE_16_BITS = 65535


@dataclass
class Numbering:
    names: dict[int, str]  # by stored value
    stored: dict[int, int]  # the stored value of each code, or of each colour
    by_colour: bool = False
    warnings: list[str] = field(default_factory=list)

    def value_of(self, code: int, scan: Scan) -> int:
        return self.stored[scan.colour_of(code) if self.by_colour else code]


def number(scans: list[Scan], listed: ClassList | None, example: str) -> Numbering:
    """Decide what the codes of these masks mean. `example` is the path of one of them."""
    pixels = Counter[int]()
    for scan in scans:
        pixels.update(scan.counts)
    if known_sets.has_cityscapes_ids(example):
        train_ids = {code: value for value, code in enumerate(known_sets.CITYSCAPES)}
        names = dict(enumerate(known_sets.CITYSCAPES.values()))
        return Numbering(names, {code: train_ids.get(code, UNLABELLED) for code in pixels})

    colours = {scan.colour_of(code) for scan in scans for code in scan.counts}
    if _colours_count(scans, colours, listed):
        return _by_colour(colours, listed)
    stored = _stored_values(scans, sorted(pixels), listed)
    shares = Counter[int]()
    for code, count in pixels.items():
        shares[stored[code]] += count
    del shares[UNLABELLED]

    numbering = Numbering({}, stored)
    if listed:
        numbering.names = _names_by_palette(scans, listed) or _listed_names(listed, shares, numbering.warnings)
    elif (known := known_sets.names_for(example)) and max(shares, default=0) < len(known):
        numbering.names = dict(enumerate(known))
    kinds = {frozenset(scan.counts) - {0} for scan in scans} - {frozenset()}
    if kinds == {frozenset([1]), frozenset([255])} and stored[255] == UNLABELLED:
        numbering.warnings.append(
            "Some masks have 0 and 1, and the others 0 and 255, which counts as unlabelled. If 1 and 255 are the same "
            "class, save all masks in one way"
        )
    _fit_in_a_byte(numbering)
    _name_the_rest(numbering, {value: str(value) for value in sorted(numbering.stored.values())}, listed)
    return numbering


def _colours_count(scans: list[Scan], colours: set[int], listed: ClassList | None) -> bool:
    modes = {scan.mode for scan in scans}
    if "RGB" in modes:
        return True
    if "P" in modes:
        # A program that shrinks PNG files gives each its own palette, in which the indexes mean nothing.
        uses = {use for scan in scans for use in scan.palette.items()}
        has_one_colour_each = all(len(set(scan.palette.values())) == len(scan.palette) for scan in scans)
        return has_one_colour_each and len(uses) > max(len({code for code, _ in uses}), len({one for _, one in uses}))
    return listed is not None and colours <= {entry.colour for entry in listed.entries}


def _by_colour(colours: set[int], listed: ClassList | None) -> Numbering:
    numbering = Numbering({}, {}, by_colour=True)
    if listed and listed.entries[0].colour is None:
        numbering.warnings.append(f"Did not use {os.path.basename(listed.file)}, which gives no colours for its names")
        listed = None
    for place, entry in enumerate(listed.entries if listed else []):
        value = place if entry.value is None else entry.value
        if entry.colour is not None and entry.colour not in numbering.stored:
            is_a_class = entry.value is None or 0 <= value < UNLABELLED
            numbering.stored[entry.colour] = value if is_a_class else UNLABELLED
            if is_a_class:
                numbering.names.setdefault(value, entry.name)
    numbering.stored.setdefault(known_sets.VOC_OUTLINE, UNLABELLED)
    free = (value for value in itertools.count() if value not in numbering.names and value != UNLABELLED)
    others = dict(zip(free, sorted(colours - numbering.stored.keys()), strict=False))
    numbering.stored |= {colour: value for value, colour in others.items()}
    _name_the_rest(numbering, {value: f"#{colour:06x}" for value, colour in others.items()}, listed)
    return numbering


def _stored_values(scans: list[Scan], codes: list[int], listed: ClassList | None) -> dict[int, int]:
    """Keep the masks' own values, unless they are shades that were chosen to be seen, such as black and white."""
    entries = listed.entries if listed else []
    deep_codes = {code for scan in scans if scan.mode != "1" for code in scan.counts}
    is_two_tone = deep_codes <= {0, 255} or deep_codes <= {0, WHITE_16_BITS}
    if is_two_tone and len(entries) <= 2:
        return {code: min(code, 1) for code in codes}
    are_shades = len(codes) == len(entries) and sum(code > len(entries) for code in codes) > 1
    if are_shades and entries[0].value is None:
        return {code: value for value, code in enumerate(codes)}
    return {code: UNLABELLED if code < 0 or code == WHITE_16_BITS else code for code in codes}


def _names_by_palette(scans: list[Scan], listed: ClassList) -> dict[int, str]:
    """Name the indexes by their colours, if the colour map has them all, but in another order."""
    name_of = {entry.colour: entry.name for entry in listed.entries}
    palette = {code: colour for scan in scans for code, colour in scan.palette.items() if code != UNLABELLED}
    if not set(palette.values()) <= name_of.keys():
        return {}
    names = {code: name_of[colour] for code, colour in palette.items()}
    return {} if names.items() <= listed.names_by_value().items() else names


def _listed_names(listed: ClassList, pixels: Counter[int], warnings: list[str]) -> dict[int, str]:
    names = listed.names_by_value()
    if listed.entries[0].value is not None:
        if names.keys() == {0, 255} and set(pixels) <= {0, 1}:
            return {0: names[0], 1: names[255]}
        if names.keys() == {255} and set(pixels) <= {0, 1}:
            return {0: "background", 1: names[255]}
        if 0 in pixels and 0 not in names:
            names[0] = "unlabelled" if "objectinfo150" in listed.file.lower() else "background"
        return {value: name for value, name in names.items() if value >= 0 and value != UNLABELLED}

    # With one name too few, the list leaves out either a background at 0, or an unlabelled value at the end.
    if max(pixels, default=0) != len(names) or plain(names[0]) in ("background", "bg", "unlabeled", "unlabelled"):
        return names
    from_one = {value + 1: name for value, name in names.items()}
    if 0 not in pixels:
        return from_one
    has_background = len(names) == 1 or 2 * pixels[0] > pixels.total()
    if len(names) > 1:
        taken = "0 was taken as the background" if has_background else "the names were counted from 0"
        warnings.append(
            f"{os.path.basename(listed.file)} has {len(names)} names for the values 0 to {len(names)}, so {taken}. "
            "If that is wrong, add the missing name"
        )
    return {0: "background"} | from_one if has_background else names


def _fit_in_a_byte(numbering: Numbering) -> None:
    values = sorted({*numbering.stored.values(), *numbering.names} - {UNLABELLED})
    if not values or values[-1] < UNLABELLED:
        return
    place = {value: place for place, value in enumerate(values)}
    numbering.names = {place[value]: numbering.names.get(value, str(value)) for value in values}
    numbering.stored = {code: place.get(value, UNLABELLED) for code, value in numbering.stored.items()}
    numbering.warnings.append(f"The masks have values up to {values[-1]}, so they are stored as 0 to {len(values) - 1}")


def _name_the_rest(numbering: Numbering, names: dict[int, str], listed: ClassList | None) -> None:
    rest = {value: name for value, name in names.items() if value not in numbering.names and value != UNLABELLED}
    if rest and listed:
        numbering.warnings.append(
            f"The masks have {some_of(list(rest.values()))}, which {os.path.basename(listed.file)} does not name; "
            "each is a class of its own"
        )
    numbering.names = dict(sorted((numbering.names | rest).items()))
