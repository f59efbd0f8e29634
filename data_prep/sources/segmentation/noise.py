"""Telling the keys that a set's masks mean from those that blur, JPEG or a slip of the brush have left."""

import functools
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import numpy as np

from data_prep.mask_files import MOST_CLASSES, distances_to, open_mask
from data_prep.sources.segmentation.keys import JPEG_DRIFT, NO_LABEL, WHITE, distance, written
from data_prep.sources.segmentation.known_sets import VOC_OUTLINE
from data_prep.sources.segmentation.scanning import GREY, Scan, in_threads

SMALL_VALUES = 64  # blurring leaves values from all of the grey range, and not only these
FEWEST_IN_A_BLUR = 3
LARGE_SHARE = 0.1  # of a mask's pixels; a key that has it is meant, whatever its shape
SPECK = 8  # pixels in one mask
LEAST_CONTRAST = 64  # between two tones
MARGIN = 0.16  # of the contrast; a pixel that is further from both tones is neither
WIDEST_EDGE = 6  # pixels that are neither tone
MOST_EDGE = 0.25  # of a mask
FLAT_NOISE = 0.02  # the area that noise may fill, for each pixel along an edge
_OUTSIDE = {NO_LABEL, WHITE, VOC_OUTLINE}  # these often mark thin outlines
_ALONG_EDGES = "lie only in lines and specks, as after JPEG, anti-aliasing or smooth resizing"


def sort_out(scans: list[Scan], listed: set[int], by_colour: bool, name_of: Callable[[str], str]) -> list[str]:
    """Fill in each mask's `pixels`, or its `problem`, and return warnings. `listed` are the keys of a class list.

    Where the masks mean two keys, all others go to the nearer of the two. Among more, the nearest proves nothing: the
    edge between black and white looks like a grey class. There, strays are unlabelled and blurred masks are refused.
    """
    blurred = _blurred(scans, listed)
    sharp = [scan for scan in scans if scan not in blurred]
    meant = _meant(sharp, len(blurred), listed, by_colour)
    tones = _two_tones(meant - {NO_LABEL}, list(blurred), listed, by_colour)
    warnings = []

    strays: dict[str, int] = {}
    for scan in sharp:
        for code, key in scan.keys.items():
            if key not in meant:
                strays.setdefault(scan.path, key)
                scan.keys[code] = _nearer(key, tones, by_colour)
        scan.pixels = scan.by_key(scan.counts)
    if strays:
        path, key = next(iter(strays.items()))
        warnings.append(
            f"{len(strays)} mask(s) have a few stray pixels, such as {name_of(path)} with {written(key, by_colour)}. "
            f"They count as {'the nearer of the two values' if tones else 'unlabelled'}; if they are a class, name it "
            "in a class list"
        )
    if thin := meant - listed - _OUTSIDE - {key for scan in sharp for key in _solid(scan)}:
        warnings.append(f"The masks may be blurred: {len(thin)} of their values {_ALONG_EDGES}")

    if tones:
        list(in_threads(functools.partial(_read_as_two_tones, tones=tones, by_colour=by_colour), list(blurred)))
    for scan, why in blurred.items():
        if not scan.tones:
            scan.problem = f"{why}. Only masks of two values can be read so; export the masks again, sharp and as PNG"
    if soft := [scan.path for scan in blurred if scan.tones]:
        first, second = (written(key, by_colour) for _, key in tones)
        warnings.append(
            f"{len(soft)} mask(s) have soft edges, such as {name_of(soft[0])}. Each pixel counts as the nearer of "
            f"{first} and {second}"
        )
    return warnings


def _solid(scan: Scan) -> set[int]:
    """List the keys that a mask has in more than lines and specks."""
    least = LARGE_SHARE * scan.size[0] * scan.size[1]
    large = {key for key, count in scan.by_key(scan.counts).items() if count >= least}
    return large | set(scan.by_key(scan.areas))


def _blurred(scans: list[Scan], listed: set[int]) -> dict[Scan, str]:
    """Find the masks whose edges are blurred, and say how that shows."""
    blurred = {}
    suspects = {}
    seen = listed | _OUTSIDE
    for scan in scans:
        keys = set(scan.keys.values())
        solid = _solid(scan)
        stray = keys - solid - listed
        is_small = all(key < SMALL_VALUES or key == WHITE for key in keys)
        if scan.is_lossy:
            blurred[scan] = "it is a JPEG file, which blurs a mask's values"
        elif not scan.counts:
            blurred[scan] = f"it has more than {MOST_CLASSES} values, the most classes that a set can have"
        elif len(stray) >= FEWEST_IN_A_BLUR and len(stray) > len(solid) > 0 and not is_small:
            suspects[scan] = stray
        else:
            seen |= keys
    for scan, stray in suspects.items():
        if not stray <= seen:  # a sharp mask of small objects looks blurred too, but the other masks have its keys
            blurred[scan] = f"it is blurred: {len(stray)} of its {len(scan.counts)} values {_ALONG_EDGES}"
    return blurred


def _meant(sharp: list[Scan], blurred: int, listed: set[int], by_colour: bool) -> set[int]:
    """List the keys that are named, that fill an area, or that are more than a speck in several masks."""
    found = {key for scan in sharp for key in scan.keys.values()}
    meant = found & (listed | {NO_LABEL, VOC_OUTLINE})
    meant.update(key for scan in sharp for key in _solid(scan))
    if blurred > sum(len(scan.counts) > 1 for scan in sharp):  # the lines in the others are then soft edges too
        return meant
    lines = Counter(key for scan in sharp for key, count in scan.by_key(scan.counts).items() if count > SPECK)
    meant.update(key for key, masks in lines.items() if masks >= min(2, len(sharp)))
    small = set() if by_colour else {key for key in found if 0 < key < SMALL_VALUES}
    if meant & small:  # the masks number their classes, and a class may be tiny
        meant |= small | found & {WHITE}
    return meant if len(meant) > 1 else found


def _two_tones(meant: set[int], blurred: list[Scan], listed: set[int], by_colour: bool) -> list[tuple[int, int]]:
    """Return the two (colour, key) that the masks are made of, or nothing if they are not made of two."""
    scale = 1 if by_colour else GREY
    white = 0xFFFFFF // scale
    if max(meant, default=0) > white:
        return []
    areas = Counter[int]()
    for scan in blurred:
        areas.update(scan.by_key(scan.areas))
    candidates = [scale * key for key, _ in areas.most_common() if 0 <= key <= white]
    if not by_colour and any(key > WHITE - SMALL_VALUES for scan in blurred for key in scan.keys.values()):
        candidates.append(0xFFFFFF)  # blurred lines fill no area
    originals = [scale * key for key in (*sorted(listed), 0, white) if key <= white]
    colours = [scale * key for key in meant]
    for colour in candidates:
        if len(colours) < 2 and all(distance(colour, other) >= LEAST_CONTRAST for other in colours):
            colours.append(next((one for one in originals if distance(colour, one) <= JPEG_DRIFT), colour))
    if len(colours) != 2 or distance(*colours) < LEAST_CONTRAST:
        return []
    return [(colour, colour // scale) for colour in sorted(colours)]


def _nearer(key: int, tones: list[tuple[int, int]], by_colour: bool) -> int:
    colour = key if by_colour else GREY * min(key, WHITE)
    return min(tones, key=lambda tone: distance(tone[0], colour))[1] if tones else NO_LABEL


def _read_as_two_tones(scan: Scan, tones: list[tuple[int, int]], by_colour: bool) -> None:
    """Fill in the mask's `tones` and `pixels`, unless it shows a third value."""
    (first, first_key), (second, second_key) = tones
    if scan.mode == "P" and any(scan.colour_of(code) not in (key, GREY * key) for code, key in scan.keys.items()):
        return  # its keys are indexes, and say nothing about what lies between them
    if not by_colour and _has_near_values(scan, tones):
        return
    to_first, to_second = distances_to([first, second], open_mask(Path(scan.path).read_bytes()))
    neither = np.minimum(to_first, to_second) > MARGIN * distance(first, second)
    if neither.mean() > MOST_EDGE or _has_square(neither, WIDEST_EDGE + 1):
        return
    scan.tones = tones
    in_second = int((to_second < to_first).sum())
    scan.pixels = +Counter({first_key: neither.size - in_second, second_key: in_second})


def _has_near_values(scan: Scan, tones: list[tuple[int, int]]) -> bool:
    """Tell whether several values near one tone fill areas, as the classes 0, 1 and 2 do beside an unlabelled 255."""
    sides: dict[int, list[int]] = {key: [] for _, key in tones}
    for key, area in scan.by_key(scan.areas).items():
        sides[_nearer(max(key, 0), tones, by_colour=False)].append(area)
    along_edges = scan.size[0] * scan.size[1] - sum(scan.areas.values())
    return sum(sum(sorted(areas)[:-1]) for areas in sides.values()) > FLAT_NOISE * along_edges


def _has_square(flags: np.ndarray, side: int) -> bool:
    for _ in range(side - 1):
        flags = flags[1:] & flags[:-1]
        flags = flags[:, 1:] & flags[:, :-1]
    return bool(flags.any())
