"""Counting regions, such as single defects: those that were found, those that were missed, and false alarms.

A region is a set of one class's pixels that touch, also by a corner. Unlabelled pixels count for nothing.
"""

from typing import NamedTuple

import numpy as np

from couplformer.tasks.segmentation.masks import IGNORED
from couplformer.tasks.segmentation.pixel_map import PixelMap

LEAST_OVERLAP = 0.1  # the share of a region's pixels that must have its class in the other mask too
PART_REACH = 128  # in pixels
MOST_LISTED = 100  # of an image's wrong regions of one class and kind; all are counted


class WrongRegion(NamedTuple):
    label: int
    is_missed: bool  # or else it is a false alarm
    box: tuple[int, int, int, int]  # x, y, width and height
    pixels: int
    other_label: int  # what most of its wrong pixels were taken for, or, in a false alarm, truly are
    confidence: float  # the mean over its wrong pixels


class Regions(NamedTuple):
    """One image's."""

    counts: np.ndarray  # the found regions, the missed ones and the false alarms of each class
    wrong: list[WrongRegion]  # within a class and a kind, the largest first


def compared(truth: np.ndarray, answer: PixelMap, classes: int, background: int) -> Regions:
    counts = np.zeros((3, classes), np.int64)
    wrong = []
    is_labelled = truth != IGNORED
    is_right = truth == answer.labels
    for label in set(range(classes)) - {background}:
        for is_missed, mask in ((True, truth), (False, answer.labels)):
            inside = mask == label
            if not inside.any():
                continue
            numbers = _numbered(inside)
            sizes = np.bincount(numbers[inside & is_labelled], minlength=1)
            overlaps = np.bincount(numbers[inside & is_right], minlength=len(sizes))
            unmatched = np.flatnonzero(overlaps < LEAST_OVERLAP * sizes)
            if is_missed:
                counts[:2, label] = np.count_nonzero(sizes) - len(unmatched), len(unmatched)
            else:
                counts[2, label] = len(unmatched)
            largest = unmatched[np.argsort(-sizes[unmatched], kind="stable")[:MOST_LISTED]]
            wrong += _described(numbers, largest.tolist(), truth, answer, label, is_missed)
    return Regions(counts, wrong)


def largest_wrong_part(truth: np.ndarray, answer: PixelMap, label: int, is_missed: bool) -> WrongRegion | None:
    """Find the largest patch of a class that the answer lacks or adds, though it may belong to a matched region."""
    inside = ((truth if is_missed else answer.labels) == label) & (truth != answer.labels) & (truth != IGNORED)
    if not inside.any():
        return None
    numbers = _numbered(inside)
    rows, columns = np.nonzero(numbers == np.bincount(numbers[inside]).argmax())
    # A long thin patch, such as a road, is cut to the stretch around its middle pixel.
    middle = len(rows) // 2
    is_near = np.maximum(abs(rows - rows[middle]), abs(columns - columns[middle])) <= PART_REACH
    part = np.zeros(inside.shape, np.uint8)
    part[rows[is_near], columns[is_near]] = 1
    return _described(part, [1], truth, answer, label, is_missed)[0]


def _numbered(inside: np.ndarray) -> np.ndarray:
    from scipy import ndimage  # here, since `import couplformer` does without SciPy

    return ndimage.label(inside, np.ones((3, 3)))[0]


def _described(
    numbers: np.ndarray, chosen: list[int], truth: np.ndarray, answer: PixelMap, label: int, is_missed: bool
) -> list[WrongRegion]:
    from scipy import ndimage

    places = ndimage.find_objects(numbers) if chosen else []
    regions = []
    for number in chosen:
        place = rows, columns = places[number - 1]
        inside = (numbers[place] == number) & (truth[place] != IGNORED)
        is_wrong = inside & (truth[place] != answer.labels[place])
        others = (answer.labels if is_missed else truth)[place][is_wrong]
        box = columns.start, rows.start, columns.stop - columns.start, rows.stop - rows.start
        confidence = float(answer.confidence[place][is_wrong].mean(dtype=np.float64))
        regions.append(
            WrongRegion(label, is_missed, box, int(inside.sum()), int(np.bincount(others).argmax()), confidence)
        )
    return regions
