"""YOLO's text files, one for each image, with Ultralytics' `data.yaml` or a list of names."""

import os
import re
from typing import Any

from data_prep.errors import DataError
from data_prep.listing import Listing
from data_prep.sources.detection import boxes, yolo_settings
from data_prep.sources.split_lists import Splits
from data_prep.sources.survey import Survey
from data_prep.text import filled_lines

CONVENTION = "YOLO's boxes are a class, then the centre's x and y, the width and the height, as shares of the image"
LARGEST_SHARE = 2  # a box may overrun its image, but a larger number is in pixels
SLACK = 0.05  # of the image's side, by which a keypoint may lie outside its box
MOST_UNNAMED = 10_000


def read(survey: Survey) -> Listing:
    root = survey.root
    file_of = boxes.file_of_each(survey, ".txt", "YOLO")
    settings = yolo_settings.find(root)
    listed = yolo_settings.classes(settings, root)
    names = dict(sorted(listed.names_by_value().items())) if listed else {}

    splits = yolo_settings.splits(settings, root)
    _leave_out_unlabelled(survey, splits, file_of)
    rows_of = {image: _rows(file_of[image]) for image in splits.of_image if image in file_of}
    for image, rows in rows_of.items():
        for number, *_ in rows:
            if listed and number not in names:
                raise DataError(f"{file_of[image]} has the class {number:.0f}, which {listed.file} does not name")
            if not listed and number >= MOST_UNNAMED:
                raise DataError(f"{file_of[image]} has the class {number:.0f}; classes are numbered from 0")
    if not listed:
        largest = max((int(row[0]) for rows in rows_of.values() for row in rows), default=0)
        names = {number: str(number) for number in range(largest + 1)}
        splits.warnings.append("Found no data.yaml or classes.txt, so the classes are named by their numbers")

    label_of = {number: label for label, number in enumerate(names)}
    has_keypoints = _have_keypoints({file_of[image]: rows for image, rows in rows_of.items()}, settings)
    images: list[boxes.Annotated] = []
    for image, split in splits.of_image.items():
        size = boxes.size_of(image)
        annotations = []
        for number, *shares in rows_of.get(image, []):
            shape = _shape(shares[:4] if has_keypoints else shares, size, file_of[image])
            unused = ["keypoints"] if has_keypoints and shares[4:] else ["confidence"] if len(shares) % 2 else []
            annotations.append({"label": label_of[int(number)], "unused": unused} | shape)
        images.append(boxes.Annotated(image, len(images) + 1, split, size, file_of.get(image), annotations))

    listing = boxes.listing_of(survey, images, names, CONVENTION)
    listing.layout = "yolo"
    listing.warnings += splits.warnings + boxes.orphans(survey, list(file_of.values()))
    if bare := [image for image in splits.of_image if image not in file_of]:
        listing.warnings.append(f"{survey.counted(bare, 'image(s) have no text file')}; they count as background")
    listing.explained.update(root.all_images, file_of.values(), splits.files)
    listing.explained.update(one.file for one in (listed, settings) if one)
    return listing


def _leave_out_unlabelled(survey: Survey, splits: Splits, file_of: dict[str, str]) -> None:
    """An image without a text file is background, unless nothing in its split or its folder has one."""

    def part_of(image: str) -> str:
        return splits.of_image[image] or os.path.dirname(image)

    labelled = {part_of(image) for image in splits.of_image if image in file_of}
    if left_out := [image for image in splits.of_image if part_of(image) not in labelled]:
        splits.warnings.append(f"Left out {survey.counted(left_out, 'image(s) of a split or folder without labels')}")
    for image in left_out:
        del splits.of_image[image]


def _rows(file: str) -> list[list[float]]:
    """Read a file's rows of numbers. A repeated row counts once, as it does for Ultralytics."""
    rows = []
    for line in dict.fromkeys(filled_lines(file)):
        cells = re.split(r"[\s;]+", line)
        has_decimal_commas = len(cells) >= 5 and not any(cell.endswith(",") for cell in cells)
        try:
            row = [
                float(cell.replace(",", ".")) for cell in (cells if has_decimal_commas else re.split(r"[\s,]+", line))
            ]
        except ValueError:
            row = []
        if len(row) < 5 or not row[0].is_integer() or row[0] < 0:
            raise DataError(f"{file} has the line {line[:80]!r}; {CONVENTION}")
        rows.append(row)
    return rows


def _have_keypoints(rows_in: dict[str, list[list[float]]], settings: yolo_settings.Settings | None) -> bool:
    """Tell whether the long rows are boxes with keypoints, and not polygons. Refuse rows that may be either."""
    if settings and settings.has_keypoints is not None:
        return settings.has_keypoints
    long = [(file, row[1:]) for file, rows in rows_in.items() for row in rows if len(row) > 6]
    rows = [row for _, row in long]
    if any(len(row) % 3 == 1 and 2 in row[6::3] and {*row[6::3]} <= {0, 1, 2} for row in rows):  # 2 says "visible"
        return True
    if len(set(map(len, rows))) != 1:  # every object has the same number of keypoints
        return False
    visibilities = {value for row in rows for value in row[6::3]}
    steps = [step for step in (2, 3) if _are_mostly([_points_lie_in_box(row, step) for row in rows])]
    if 3 in steps and visibilities <= {0, 1}:
        return True
    if steps and not all(map(_is_a_turned_box, rows)):
        raise DataError(
            f"the rows of {long[0][0]} and the other files may be boxes with keypoints, or polygons. In data.yaml, "
            "write `kpt_shape: [POINTS, 2]` or `[POINTS, 3]` for keypoints, or `task: segment` for polygons."
        )
    return False


def _are_mostly(findings: list[bool]) -> bool:
    return sum(findings) >= 0.8 * len(findings)


def _points_lie_in_box(row: list[float], step: int) -> bool:
    """Tell whether a row is a box inside its image, and then points in that box. A hidden point is at 0, 0."""
    x, y, width, height = row[:4]
    if (len(row) - 4) % step or max(abs(x - 0.5) + width / 2, abs(y - 0.5) + height / 2) > 0.5 + SLACK:
        return False
    points = [point for point in zip(row[4::step], row[5::step], strict=True) if any(point)]
    inside = [abs(across - x) <= width / 2 + SLACK and abs(down - y) <= height / 2 + SLACK for across, down in points]
    return all(inside)


def _is_a_turned_box(row: list[float]) -> bool:
    """Tell whether a row is four corners whose diagonals halve each other."""
    return len(row) == 8 and all(
        abs(row[axis] + row[axis + 4] - row[axis + 2] - row[axis + 6]) < 0.01 for axis in (0, 1)
    )


def _shape(shares: list[float], size: tuple[int, int], file: str) -> dict[str, Any]:
    """Convert a box or a polygon to COCO's terms."""
    if len(shares) % 2:  # a detector's confidence follows
        shares = shares[:-1]
    if not all(abs(share) <= LARGEST_SHARE for share in shares):
        raise DataError(f"{file} has the numbers {shares[:4]}, which do not lie between 0 and 1; {CONVENTION}")
    xs = [share * size[0] for share in shares[0::2]]
    ys = [share * size[1] for share in shares[1::2]]
    if len(shares) == 4:
        (x, width), (y, height) = xs, ys
        return {"bbox": _rounded([x - width / 2, y - height / 2, width, height])}
    outline = [value for point in zip(xs, ys, strict=True) for value in point]
    box = [min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)]
    return {"bbox": _rounded(box), "segmentation": [_rounded(outline)]}


def _rounded(values: list[float]) -> list[float]:
    return [round(value, 2) for value in values]
