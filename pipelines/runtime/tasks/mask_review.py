"""A segmenter's review: its scores by class, its confusion matrix, and its worst images beside their masks."""

from collections.abc import Iterator

import numpy as np
from PIL import Image

from couplformer.precision import without_tf32
from couplformer.tasks.confusion import matrix_figure
from couplformer.tasks.segmentation import masks, tiles
from couplformer.tasks.segmentation.scores import class_table
from couplformer.tasks.segmentation.training import Segmentation
from data_prep.dataset import Samples
from data_prep.files import Location
from data_prep.reader import ShardReader
from pipelines.runtime.console import tables
from pipelines.runtime.console.sheets import side_by_side
from pipelines.runtime.tasks import mask_classes, mistakes

WORST_IMAGES = 6
PANEL = 220  # the longer side of each of an image's three pictures
CAPTION = ("{image}", "image, true mask and answer; {share wrong:.1%} of the labelled pixels are wrong")


@without_tf32()
def write(folder: Location, scored: Segmentation, samples: Samples, cache: int) -> None:
    if (tally := scored.tally) is None:
        return
    classes = scored.config.classes
    colours = ("#{:02x}{:02x}{:02x}".format(*colour) for colour in masks.COLOURS)
    table = [
        row | {"colour": colour} for row, colour in zip(class_table(tally.confusion, classes), colours, strict=False)
    ]
    (folder / "classes.csv").write(tables.as_csv(table).encode())
    mistakes.write_figure(folder / "confusion.png", classes, lambda: matrix_figure(tally.confusion, classes))

    shares = np.array(tally.wrong) / np.maximum(1, tally.pixels)
    worst = [row for row in np.argsort(-shares, kind="stable").tolist() if shares[row]]
    rows = [
        {"image": samples.source[row].as_py(), "share wrong": float(shares[row]), "labelled pixels": tally.pixels[row]}
        for row in worst
    ]
    mistakes.write_list(folder, rows, list(_triples(scored, samples, worst[:WORST_IMAGES], cache)), CAPTION)


def _triples(scored: Segmentation, samples: Samples, rows: list[int], cache: int) -> Iterator[Image.Image]:
    preprocessing = scored.config.preprocessing
    labels = mask_classes.label_by_value(scored.config, samples.manifest)
    reader = ShardReader(samples, cache)
    for row, picture in zip(rows, reader.pictures(rows), strict=True):
        answer = tiles.segment(scored.model, preprocessing, picture, scored.tile)
        shown = preprocessing.visible(picture).copy()
        shown.thumbnail((PANEL, PANEL))
        panels = [shown, masks.overlay(shown, labels[reader.labels([row])[0]]), masks.overlay(shown, answer)]
        yield side_by_side(panels)
