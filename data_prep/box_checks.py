"""Boxes that contradict their image, their area or their mask: counted, with the likely cause."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from pycocotools import mask as rle

from data_prep.annotations import rotation_of
from data_prep.errors import DataError

SLACK_PIXELS = 2  # tools round differently
SLACK_SHARE = 0.05
_IN_PIXELS = "COCO's boxes are [x, y, width, height] in pixels"
_FINDINGS = {
    "fractions": "lie between 0 and 1, so they are probably shares of the image's size; {}",
    "corners": "overrun their image or contradict their area, but fit as corners [x1, y1, x2, y2]; {}",
    "apart": "lie apart from their own masks; x and y may be swapped, be the centre, or be counted from the bottom",
    "overrun": "reach well beyond their image; it may have been resized, or x and y may be the centre; {}",
    "rotated": "have a rotation; each is replaced by the upright box round the turned one",
    "rotated with mask": "have a rotation, which is ignored because they also have a mask",
}
_UNUSABLE = ("fractions", "corners")  # a set of mostly such boxes teaches nothing


class BoxChecks:
    """The findings about one annotation file."""

    def __init__(self, file: str, convention: str = _IN_PIXELS) -> None:
        """`convention` says how the file writes a box, if it is not in COCO's format."""
        self.file = file
        self.convention = convention
        self.boxes = 0
        self.fit_as_corners = 0
        self.counts = Counter[str]()
        self.examples: dict[str, str] = {}

    def add(
        self, annotation: dict[str, Any], cleaned: dict[str, Any] | None, image: str, size: tuple[int, int]
    ) -> None:
        """Check an annotation that `clean_object` has accepted, and turned into `cleaned`."""
        if not annotation.get("bbox"):
            return
        box = [float(value) for value in annotation["bbox"]]
        self.boxes += 1
        if _fits_as_corners(box, size):
            self.fit_as_corners += 1
        if cleaned and (finding := _finding(annotation, box, cleaned.get("mask"), size)):
            if finding == "corners" and self.convention != _IN_PIXELS:  # only COCO's boxes are mistaken for corners
                finding = "overrun"
            self.counts[finding] += 1
            self.examples.setdefault(finding, f"{annotation['bbox']} in {image}")

    def warnings(self) -> Iterator[str]:
        """Yield a line for each finding, or refuse the file if most of its boxes are unusable."""
        for finding, count in self.counts.items():
            # Where most boxes cannot be corners, the few that can are ordinary boxes which overrun.
            is_chance = finding == "corners" and 2 * self.fit_as_corners <= self.boxes
            cause = _FINDINGS["overrun" if is_chance else finding].format(self.convention)
            line = f"{count} of the {self.boxes} boxes in {self.file}, such as {self.examples[finding]}, {cause}"
            if finding in _UNUSABLE and 2 * count > self.boxes:
                raise DataError(f"{line}. Convert them.")
            yield line


def _finding(annotation: dict[str, Any], box: list[float], mask: str | None, size: tuple[int, int]) -> str | None:
    if max(box) <= 1 and min(size) > 1:
        return "fractions"
    if rotation_of(annotation):
        return "rotated with mask" if mask else "rotated"
    outline = rle.toBbox({"size": [size[1], size[0]], "counts": mask}).tolist() if mask else None
    overruns = _overruns(box, size)
    if _fits_as_corners(box, size) and (overruns or _measures_as_corners(box, annotation.get("area"), outline)):
        return "corners"
    if outline and _is_apart(box, outline):
        return "apart"
    return "overrun" if overruns else None


def _overruns(box: list[float], size: tuple[int, int]) -> bool:
    x, y, width, height = box
    ends = (x + width, y + height)
    return any(end > side + max(SLACK_PIXELS, SLACK_SHARE * side) for end, side in zip(ends, size, strict=True))


def _fits_as_corners(box: list[float], size: tuple[int, int]) -> bool:
    left, top, right, bottom = box
    return left < right <= size[0] + SLACK_PIXELS and top < bottom <= size[1] + SLACK_PIXELS


def _measures_as_corners(box: list[float], area: Any, outline: list[float] | None) -> bool:
    """Tell whether the mask, or else the area, fits the box as corners and not as it is written."""
    left, top, right, bottom = box
    width = right - left
    height = bottom - top
    if outline:
        fits = max(abs(outline[2] - width), abs(outline[3] - height)) <= SLACK_PIXELS
        return fits and max(left, top) > 3 * SLACK_PIXELS
    if not area:
        return False
    return abs(float(area) - width * height) <= 1 < SLACK_SHARE * float(area) < right * bottom - float(area)


def _is_apart(box: list[float], outline: list[float]) -> bool:
    """Tell whether a box covers less than half of the box round its mask."""
    covered = 1.0
    for start, length, mask_start, mask_length in zip(box[:2], box[2:], outline[:2], outline[2:], strict=True):
        end = min(start + length + SLACK_PIXELS, mask_start + mask_length)
        covered *= max(0, end - max(start - SLACK_PIXELS, mask_start))
    return 2 * covered < outline[2] * outline[3]
