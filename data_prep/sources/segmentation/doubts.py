"""Masks whose values may not be classes: a white that may be unlabelled or not, and numbers of single objects."""

from collections import Counter
from collections.abc import Callable

from data_prep.errors import UnclearMasksError
from data_prep.sources.segmentation.keys import NO_LABEL, WHITE
from data_prep.sources.segmentation.scanning import Scan

WHITE_OUTWEIGHS = 20  # times the pixels of all classes but the background
FEWEST_OBJECT_COUNTS = 3
FEWEST_LONE_VALUES = 10


def refuse_doubtful_white(scans: list[Scan], names: int, name_of: Callable[[str], str]) -> None:
    """Refuse to take 255 as unlabelled where it looks like the foreground. `names` is the length of the class list."""
    pixels = sum((scan.pixels for scan in scans), Counter[int]())
    others = sorted(pixels.keys() - {0, WHITE, NO_LABEL})
    if not pixels[WHITE] or (others and names > 2):
        return
    only_white = [scan for scan in scans if WHITE in scan.pixels and scan.pixels.keys().isdisjoint(others)]
    stands_alone = len(others) <= 1 and 2 * sum(scan.pixels[WHITE] for scan in only_white) > pixels[WHITE]
    outweighs = pixels[0] > pixels[WHITE] > WHITE_OUTWEIGHS * sum(pixels[value] for value in others)
    if not (stands_alone or outweighs):
        return
    seen = []
    if only_white:
        seen.append(f"{len(only_white)} mask(s) have only 0 and 255, such as {name_of(only_white[0].path)}")
    if with_others := [scan for scan in scans if not scan.pixels.keys().isdisjoint(others)]:
        value = min(with_others[0].pixels.keys() & others)
        seen.append(
            f"{len(with_others)} mask(s) have other values, such as {name_of(with_others[0].path)} with {value}"
        )
    raise UnclearMasksError(
        f"cannot tell whether 255 is a class or marks unlabelled pixels: {'; '.join(seen)}. Save all masks in one way, "
        "or write each value beside its name in a class list, as in `255 crack` or `255 void`. To take 255 as "
        "unlabelled, you can also pass --layout mask-values."
    )


def number_objects(scans: list[Scan], are_named_so: bool) -> bool:
    """Tell whether each object has a value of its own: from 1 upwards in each mask, or counted through the set."""
    found = [keys for scan in scans if (keys := scan.pixels.keys() - {0, WHITE, NO_LABEL})]
    count_from_one = all(max(keys) == len(keys) for keys in found)
    if count_from_one and len({len(keys) for keys in found}) >= FEWEST_OBJECT_COUNTS:
        return True
    masks_with = Counter(key for keys in found for key in keys)
    is_each_in_one_mask = len(found) > 1 and len(masks_with) >= FEWEST_LONE_VALUES and max(masks_with.values()) == 1
    return is_each_in_one_mask or (are_named_so and len(masks_with) > 1)


def refusal_of_objects(scans: list[Scan], name_of: Callable[[str], str]) -> UnclearMasksError:
    fullest = max(scans, key=lambda scan: len(scan.pixels))
    return UnclearMasksError(
        f"the masks seem to number single objects, and not classes: {name_of(fullest.path)} has {len(fullest.pixels)} "
        "values. If all objects are of one class, put its name in a file classes.txt. If the values are classes, list "
        "their names there, or pass --layout mask-values."
    )
