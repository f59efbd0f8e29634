"""From the keys of a source's masks to its classes, and the value that each is stored as.

It is decided once for the whole set: by the class list where that speaks, and else by the bulk of the pixels. A list
that does not fit the masks is refused, and so is a white that could be a class or unlabelled.
"""

import itertools
import os
import re
from collections import Counter
from dataclasses import dataclass, field

from data_prep.errors import UnclearMasksError
from data_prep.mask_files import UNLABELLED
from data_prep.names import some_of
from data_prep.sources.class_lists import ClassList
from data_prep.sources.segmentation import known_sets
from data_prep.sources.segmentation.keys import NO_LABEL, WHITE, written
from data_prep.sources.segmentation.scanning import GREY, Scan
from data_prep.sources.tables.text import plain

DARKEST_SHADE = 24  # a value below this is a class's number, and was not chosen to be seen
_BACKGROUND = ("background", "bg", "unlabeled", "unlabelled")
_NO_CLASS = re.compile(r"void|ignor|unlabel|notlabel|unknown|undefined|nodata|dontcare|none$")
_WITHOUT_LIST = "To leave it out and number the classes as the masks do, pass --layout mask-values."


@dataclass
class Numbering:
    names: dict[int, str]  # by stored value
    stored: dict[int, int]  # by key; other keys are unlabelled
    warnings: list[str] = field(default_factory=list)


def number(scans: list[Scan], listed: ClassList | None, by_colour: bool) -> Numbering:
    pixels = Counter[int]()
    for scan in scans:
        pixels.update(scan.pixels)
    del pixels[NO_LABEL]
    if by_colour:
        return _by_colour(sorted(pixels), listed)
    if known_sets.has_cityscapes_ids(scans[0].path):
        names = dict(enumerate(known_sets.CITYSCAPES.values()))
        return Numbering(names, {key: value for value, key in enumerate(known_sets.CITYSCAPES)})

    values = sorted(pixels)
    warnings: list[str] = []
    if listed is None:
        names = _names_without_list(values, scans[0].path)
    elif by_palette := _names_by_palette(scans, listed):
        names = by_palette
    elif listed.entries[0].value is not None:
        names = _names_by_value(values, listed)
    elif _are_shades(values, len(listed.entries)):
        return _by_shade(pixels, listed)
    else:
        names = _names_by_place(pixels, listed, warnings)
    _name_the_rest(names, {value: str(value) for value in values if value != WHITE}, listed, warnings)

    # Values stay as they are if they fit beside the value of unlabelled pixels.
    keys = sorted(names)
    if not keys or keys[-1] < UNLABELLED:
        return Numbering({key: names[key] for key in keys}, {key: key for key in keys}, warnings)
    if keys[-1] > WHITE or (listed is None and keys != [0, WHITE]):
        warnings.append(f"Each of the values {_some(keys)} is a class; they are stored as 0 to {len(keys) - 1}")
    stored = {key: place for place, key in enumerate(keys)}
    return Numbering({place: names[key] for key, place in stored.items()}, stored, warnings)


def is_background(name: str) -> bool:
    return plain(name) in _BACKGROUND


def white_is_listed(listed: ClassList | None) -> bool:
    return listed is not None and any(entry.value == WHITE for entry in listed.entries)


def _white_is_a_shade(values: list[int]) -> bool:
    """Tell 0, 128 and 255, which were chosen to be seen, from the numbers 0, 1 and 2 with 255 for unlabelled."""
    others = [value for value in values if value not in (0, WHITE)]
    are_apart = all(high - low > 1 for low, high in itertools.pairwise(others))
    return WHITE in values and are_apart and min(others, default=WHITE) >= DARKEST_SHADE


def _names_without_list(values: list[int], example: str) -> dict[int, str]:
    known = known_sets.names_for(example)
    if known and all(value < len(known) or value == WHITE for value in values):
        return dict(enumerate(known))
    if not _white_is_a_shade(values):
        return {}
    return {0: "0", WHITE: "1"} if set(values) <= {0, WHITE} else {WHITE: str(WHITE)}


def _names_by_palette(scans: list[Scan], listed: ClassList) -> dict[int, str]:
    """Name the indexes by their colours, if the colour map has them, but in another order."""
    name_of = {entry.colour: entry.name for entry in listed.entries if entry.colour is not None}
    palette = {code: colour for scan in scans for code, colour in scan.palette.items() if code != UNLABELLED}
    is_grey = all(len(set(colour.to_bytes(3))) == 1 for colour in palette.values())
    if not name_of or not palette or (not name_of.keys() >= set(palette.values()) and is_grey):
        return {}
    if listed.entries[0].value is None:
        _refuse_a_misfit(set(name_of), set(palette.values()), listed, by_colour=True)
    elif not name_of.keys() >= set(palette.values()):
        return {}
    names = {code: name_of[colour] for code, colour in palette.items() if colour in name_of}
    return {} if names.items() <= listed.names_by_value().items() else names


def _names_by_value(values: list[int], listed: ClassList) -> dict[int, str]:
    names = {value: name for value, name in listed.names_by_value().items() if value >= 0}
    if WHITE in names and _NO_CLASS.match(plain(names[WHITE])):
        del names[WHITE]
    elif {frozenset(names) - {0}, frozenset(values) - {0}} == {frozenset([1]), frozenset([WHITE])}:
        # One class is saved as 1 by some programs, and as 255 by others.
        return {0: names.get(0, "background"), values[-1]: names[max(names)]}
    _refuse_a_misfit(set(names), set(values) - ({WHITE} - set(names)), listed, by_colour=False)
    if 0 in values and 0 not in names:
        names[0] = "unlabelled" if "objectinfo150" in listed.file.lower() else "background"
    return names


def _are_shades(values: list[int], names: int) -> bool:
    """Tell whether the values cannot be places in a list of so many names."""
    others = [value for value in values if value not in (0, WHITE)]
    too_high = [value for value in others if value > max(names, len(values))]
    return 2 * len(too_high) > len(others) or (not others and WHITE in values)


def _by_shade(pixels: Counter[int], listed: ClassList) -> Numbering:
    """Give the names to the shades from the darkest to the lightest."""
    names = [entry.name for entry in listed.entries]
    file = os.path.basename(listed.file)
    has_background = is_background(names[0])
    shades = sorted(pixels)
    colours = [entry.colour for entry in listed.entries if entry.colour is not None]
    if colours and (len(colours) > 2 or colours[0] != 0):  # the order of a colour map says nothing about shades
        _refuse_a_misfit(set(colours), {GREY * min(shade, WHITE) for shade in shades}, listed, by_colour=True)
    if WHITE in shades and (not _white_is_a_shade(shades) or (has_background and len(shades) - 1 == len(names) > 2)):
        shades.remove(WHITE)
    warnings = []
    is_mostly_black = 2 * pixels[0] > pixels.total()
    if len(names) == 1 or (len(shades) == len(names) + 1 and is_mostly_black and not has_background):
        if len(names) > 1:
            warnings.append(f"{file} has no name for the value 0, so 0 was taken as the background")
        names.insert(0, "background")

    if len(shades) == len(names):
        stored = {shade: place for place, shade in enumerate(shades)}
    elif set(shades) <= {0, WHITE}:  # whichever shades are missing, none is darker or lighter than these
        stored = {0: 0, WHITE: len(names) - 1}
        if len(names) > 2:
            warnings.append(
                f"The masks have only 0 and 255, and 255 was taken as {names[-1]!r}, the last name in {file}. If that "
                "is wrong, write each value beside its name"
            )
    else:
        raise UnclearMasksError(
            f"{listed.file} has {len(listed.entries)} names, but the masks have the {len(pixels)} values "
            f"{_some(sorted(pixels))}. Write each value beside its name, as in `{shades[-1]} {names[-1]}`. "
            f"{_WITHOUT_LIST}"
        )
    return Numbering(dict(enumerate(names)), stored, warnings)


def _names_by_place(pixels: Counter[int], listed: ClassList, warnings: list[str]) -> dict[int, str]:
    """Name the values from 0. A list with one name too few lacks a background at 0, or an unlabelled last value."""
    names = listed.names_by_value()
    labelled = Counter({value: count for value, count in pixels.items() if value != WHITE})
    if max(labelled, default=0) != len(names) or is_background(names[0]):
        return names
    from_one = {value + 1: name for value, name in names.items()}
    if 0 not in labelled:
        return from_one
    has_background = len(names) == 1 or 2 * labelled[0] > labelled.total()
    if len(names) > 1:
        taken = "0 was taken as the background" if has_background else "the names were counted from 0"
        warnings.append(
            f"{os.path.basename(listed.file)} has {len(names)} names for the values 0 to {len(names)}, so {taken}. "
            "If that is wrong, add the missing name"
        )
    return {0: "background"} | from_one if has_background else names


def _by_colour(colours: list[int], listed: ClassList | None) -> Numbering:
    if listed and listed.entries[0].colour is None:
        return _one_colour_on_black(colours, listed)
    numbering = Numbering({}, {})
    for place, entry in enumerate(listed.entries if listed else []):
        value = place if entry.value is None else entry.value
        if entry.colour is not None and entry.colour not in numbering.stored:
            is_a_class = entry.value is None or 0 <= value < UNLABELLED
            numbering.stored[entry.colour] = value if is_a_class else UNLABELLED
            if is_a_class:
                numbering.names.setdefault(value, entry.name)
    if listed:
        _refuse_a_misfit(set(numbering.stored), set(colours) - {known_sets.VOC_OUTLINE}, listed, by_colour=True)
    numbering.stored.setdefault(known_sets.VOC_OUTLINE, UNLABELLED)
    free = (value for value in itertools.count() if value not in numbering.names and value != UNLABELLED)
    others = dict(zip(free, sorted(set(colours) - numbering.stored.keys()), strict=False))
    numbering.stored |= {colour: value for value, colour in others.items()}
    names = {value: written(colour, by_colour=True) for value, colour in others.items()}
    _name_the_rest(numbering.names, names, listed, numbering.warnings)
    numbering.names = dict(sorted(numbering.names.items()))
    return numbering


def _one_colour_on_black(colours: list[int], listed: ClassList) -> Numbering:
    """Use a list without colours, which can name no more than that."""
    names = [name for value, name in sorted(listed.names_by_value().items())]
    if len(names) == 1:
        names.insert(0, "background")
    if len(names) == len(colours) == 2 and colours[0] == 0:
        return Numbering(dict(enumerate(names)), {0: 0, colours[1]: 1})
    raise UnclearMasksError(
        f"{listed.file} gives no colours for its names, and the masks have {_some(colours, by_colour=True)}. Write "
        f"each colour beside its name, as in `{names[-1]} {written(colours[-1], by_colour=True)}`. {_WITHOUT_LIST}"
    )


def _refuse_a_misfit(named: set[int], found: set[int], listed: ClassList, by_colour: bool) -> None:
    """Refuse a list whose values or colours are not those of the masks. Black fits by chance, and so does not count."""
    absent = named - found - {0}
    unnamed = found - named - {0}
    if absent and unnamed and len(unnamed) >= len(named & found - {0}):
        what = "colours" if by_colour else "values"
        raise UnclearMasksError(
            f"{listed.file} does not fit the masks: no mask has its {what} {_some(sorted(absent), by_colour)}, and it "
            f"lacks their {what} {_some(sorted(unnamed), by_colour)}. Correct it. {_WITHOUT_LIST}"
        )


def _name_the_rest(names: dict[int, str], own: dict[int, str], listed: ClassList | None, warnings: list[str]) -> None:
    rest = {value: name for value, name in own.items() if value not in names}
    if rest and listed:
        warnings.append(
            f"The masks have {some_of(list(rest.values()))}, which {os.path.basename(listed.file)} does not name; "
            "each is a class of its own"
        )
    names |= rest


def _some(keys: list[int], by_colour: bool = False) -> str:
    return some_of([written(key, by_colour) for key in keys], most=8).replace("'", "")
