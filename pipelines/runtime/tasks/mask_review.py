"""A segmenter's review: its scores by class, its worst images, and a close-up of each class's mistakes."""

import functools
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from couplformer.precision import without_tf32
from couplformer.saved import ModelConfig
from couplformer.tasks.confusion import matrix_figure
from couplformer.tasks.segmentation import masks, regions
from couplformer.tasks.segmentation.pixel_map import PixelMap, segment
from couplformer.tasks.segmentation.regions import WrongRegion
from couplformer.tasks.segmentation.scores import Tally, class_table
from couplformer.tasks.segmentation.training import Segmentation
from data_prep.dataset import Samples
from data_prep.files import Location
from data_prep.reader import ShardReader
from pipelines.runtime.console import sheets
from pipelines.runtime.tasks import mask_classes, mistakes
from pipelines.runtime.tasks.close_ups import WORST_IMAGES, View, in_turn

WHOLE_SIDE = 330  # of each of a row's four panels
CLOSE_SIDE = 162
MARK = (0, 255, 255)
# A wrong pixel's colour lies between these two, by the model's confidence.
UNSURE, SURE = (255, 230, 0), (255, 0, 0)
UNSURE_BELOW = 0.5
WRONG_LEGEND = [("wrong, at a confidence of 50% or less", UNSURE), ("wrong, at 100%", SURE)]


class Subject(NamedTuple):
    """What one close-up shows. Without a whole region, it shows the largest wrong part of the class in that image."""

    row: int
    label: int
    is_missed: bool
    region: WrongRegion | None


@dataclass(frozen=True)
class Answered:
    """One image with its true mask and the model's answer."""

    name: str
    picture: Image.Image
    truth: np.ndarray
    answer: PixelMap
    config: ModelConfig

    @property
    def size(self) -> tuple[int, int]:
        return self.truth.shape[1], self.truth.shape[0]

    @functools.cached_property
    def levels(self) -> np.ndarray:
        """The confidence from 0 to 255, as Pillow can hold it."""
        return (self.answer.confidence * np.float16(255)).astype(np.uint8)

    def panels(self, view: View, marked: list[WrongRegion]) -> Image.Image:
        shown = view.of(self.picture)
        truth, answer, levels = (
            np.asarray(view.of(Image.fromarray(plane), Image.Resampling.NEAREST))
            for plane in (self.truth, self.answer.labels, self.levels)
        )
        is_wrong = (truth != answer) & (truth != masks.IGNORED)
        wrong = np.asarray(shown.convert("L").convert("RGB")) // 2
        sureness = np.interp(levels[is_wrong] / 255, (UNSURE_BELOW, 1), (0, 1))[:, None]
        wrong[is_wrong] = (1 - sureness) * UNSURE + sureness * SURE
        marks = [sheets.Box("", view.place_of(region.box), MARK) for region in marked]
        panels = {
            "image": shown,
            "true mask": masks.overlay(shown, truth, self.config),
            "answer": masks.overlay(shown, answer, self.config),
            "wrong pixels": sheets.with_boxes(Image.fromarray(wrong), marks),
        }
        return sheets.titled(panels, view.side)


@without_tf32()
def write(folder: Location, scored: Segmentation, samples: Samples, cache: int) -> None:
    if (tally := scored.tally) is None:
        return
    config = scored.config
    names = samples.source.to_pylist()
    table = class_table(tally, config)
    coloured = zip(table, masks.colours_of(config).tolist(), strict=False)
    mistakes.write_table(folder / "classes.csv", [row | {"colour": f"#{bytes(rgb).hex()}"} for row, rgb in coloured])
    mistakes.write_figure(
        folder / "confusion.png", config.classes, lambda: matrix_figure(tally.confusion, config.classes)
    )
    listed = [_region_row(names[row], one, config) for row, own in enumerate(tally.regions) for one in own.wrong]
    mistakes.write_table(folder / "regions.csv", sorted(listed, key=lambda row: -row["pixels"]))

    shares = np.array(tally.wrong) / np.maximum(1, tally.pixels)
    worst = [row for row in np.argsort(-shares, kind="stable").tolist() if shares[row]]
    rows = [
        {"image": names[row], "share wrong": float(shares[row]), "labelled pixels": tally.pixels[row]} for row in worst
    ]
    mistakes.write_table(folder / "mistakes.csv", rows)
    worst_first = sorted(range(len(table)), key=lambda label: table[label]["iou"] or 0)
    subjects = in_turn(_subjects(tally, [label for label in worst_first if label != scored.background]))
    _write_pictures(folder, scored, ShardReader(samples, cache), worst[:WORST_IMAGES], subjects)


def legend(config: ModelConfig) -> sheets.Legend:
    background = masks.background_of(config)
    colours = masks.colours_of(config).tolist()
    return [
        (f"{name} (not painted)", None) if label == background else (name, tuple(colours[label]))
        for label, name in enumerate(config.classes)
    ]


def _region_row(image: str, region: WrongRegion, config: ModelConfig) -> dict[str, Any]:
    return {
        "image": image,
        "class": config.classes[region.label],
        "mistake": "missed" if region.is_missed else "false alarm",
        "other class": config.classes[region.other_label],
        "confidence": region.confidence,
        "pixels": region.pixels,
    } | dict(zip(("x", "y", "width", "height"), region.box, strict=True))


def _subjects(tally: Tally, labels: list[int]) -> list[list[Subject]]:
    """For each class and kind of mistake, list one subject an image: whole regions first, and then parts."""
    largest: dict[tuple[int, bool], dict[int, WrongRegion]] = defaultdict(dict)
    for row, own in enumerate(tally.regions):
        for region in own.wrong:
            largest[region.label, region.is_missed].setdefault(row, region)
    true, answered, right = np.stack(tally.by_class, 1)
    groups = []
    for label in labels:
        for is_missed, pixels in ((True, true), (False, answered)):
            whole = largest[label, is_missed]
            wrong = pixels[:, label] - right[:, label]
            rows = sorted(whole, key=lambda row: -whole[row].pixels)
            rows += [row for row in np.argsort(-wrong, kind="stable").tolist() if wrong[row] and row not in whole]
            groups.append([Subject(row, label, is_missed, whole.get(row)) for row in rows])
    return groups


def _write_pictures(
    folder: Location, scored: Segmentation, reader: ShardReader, worst: list[int], subjects: list[Subject]
) -> None:
    """Evaluation keeps no masks, so each image that is shown is segmented again, once."""
    tally = scored.tally
    assert tally is not None
    whole = {}
    close: dict[Subject, mistakes.Captioned | None] = {}
    for row in sorted({*worst, *(subject.row for subject in subjects)}):
        image = _answered(scored, reader, row)
        if row in worst:
            marked = tally.regions[row].wrong if tally.regions else []
            caption = f"{tally.wrong[row] / tally.pixels[row]:.1%} of the labelled pixels are wrong"
            whole[row] = image.panels(View.whole(image.size, WHOLE_SIDE), marked), (image.name, caption)
        close |= {subject: _close_up(image, subject) for subject in subjects if subject.row == row}
    colours = [*legend(scored.config), ("unlabelled", (0, 0, 0)), *WRONG_LEGEND]
    marks = [("a missed region or a false alarm", MARK)] if tally.regions else []
    mistakes.write_pictures(folder / "worst-images.png", [whole[row] for row in worst], colours + marks)
    shown = [one for subject in subjects if (one := close[subject])]
    mistakes.write_pictures(folder / "mistakes.png", shown, [*colours, ("the caption's subject", MARK)])


def _answered(scored: Segmentation, reader: ShardReader, row: int) -> Answered:
    config = scored.config
    picture = next(reader.pictures([row]))
    truth = mask_classes.label_by_value(config, reader.samples.manifest)[reader.labels([row])[0]]
    answer = segment(scored.model, config.preprocessing, picture, scored.tile, truth.shape[::-1])
    return Answered(reader.samples.source[row].as_py(), config.preprocessing.visible(picture), truth, answer, config)


def _close_up(image: Answered, subject: Subject) -> mistakes.Captioned | None:
    region = subject.region or regions.largest_wrong_part(image.truth, image.answer, subject.label, subject.is_missed)
    if region is None:  # on another device than the one that scored it, a few pixels may come out right
        return None
    name, other = (image.config.classes[label] for label in (region.label, region.other_label))
    if region.is_missed:
        what = f"{'Missed' if subject.region else 'Partly missed'}: {name}, taken for {other}"
    else:
        what = f"{'False alarm' if subject.region else 'Too much'}: {name}, which is {other}"
    x, y, width, height = region.box
    caption = (
        f"{what}. {region.pixels:,} pixels, confidence {region.confidence:.0%}",
        f"{image.name}, {width} x {height} at ({x}, {y})",
    )
    return image.panels(View.around(region.box, image.size, CLOSE_SIDE), [region]), caption
