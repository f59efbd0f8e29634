"""The part of `evaluate --review` that judges the data: likely wrong labels and near-duplicates, from embeddings."""

import logging
from typing import Any

import numpy as np
from PIL import Image, ImageOps
from torch import nn

from couplformer.prediction import neighbours
from couplformer.prediction.predictor import Predictor
from couplformer.preprocessing import Preprocessing
from data_prep.dataset import Samples
from data_prep.files import Location
from data_prep.images import Picture
from data_prep.labels import CLASS_LABELS
from data_prep.reader import ShardReader
from pipelines.runtime.console.progress import progress
from pipelines.runtime.console.sheets import side_by_side
from pipelines.runtime.tasks.mistakes import write_list

log = logging.getLogger(__name__)

MOST_IMAGES = 200_000  # every image is compared with every other
PICTURES = 24
SIDE = 160
WRONG_LABELS = "wrong-labels"
DUPLICATES = "near-duplicates"


def write(folder: Location, model: nn.Module, samples: Samples, batch_size: int) -> None:
    predictor = Predictor(model, batch_size=batch_size)
    if not 3 <= len(samples) <= MOST_IMAGES:
        log.warning("Wrong labels and near-duplicates are looked for only among 3 to %s images", f"{MOST_IMAGES:,}")
        for name in (WRONG_LABELS, DUPLICATES):
            write_list(folder, [], [], (), name)
        return
    reader = ShardReader(samples)
    found = neighbours.nearest_neighbours(_embeddings(predictor, reader))
    _write_duplicates(folder, found, reader, predictor.config.preprocessing)
    if samples.codec is CLASS_LABELS:
        _write_wrong_labels(folder, found, reader, predictor.config.preprocessing)


def _embeddings(predictor: Predictor, reader: ShardReader) -> np.ndarray:
    count = len(reader.samples)
    parts = []
    with progress(count) as update:
        for start in range(0, count, predictor.batch_size):
            stop = min(count, start + predictor.batch_size)
            parts.append(predictor.embeddings(list(map(predictor.prepare, reader.pictures(list(range(start, stop)))))))
            update(stop, f"embedded {stop}/{count} images")
    return np.concatenate(parts)


def _write_wrong_labels(
    folder: Location, found: neighbours.Neighbours, reader: ShardReader, preprocessing: Preprocessing
) -> None:
    samples = reader.samples
    classes = samples.manifest.classes
    sources = samples.source.to_pylist()
    doubts = neighbours.doubtful_labels(found, samples.label)
    rows = [
        {
            "image": sources[doubt.row],
            "label": classes[samples.label[doubt.row]],
            "vote for the label": doubt.support,
            "other label": "" if doubt.rival is None else classes[doubt.rival],
            "vote for the other": doubt.rivals_support,
        }
        for doubt in doubts
    ]
    outvoted = [doubt.row for doubt in doubts if doubt.rivals_support > doubt.support]
    pictures = [_thumbnail(picture, preprocessing) for picture in reader.pictures(outvoted[:PICTURES])]
    caption = ("{image}", "is {label} ({vote for the label:.0%})", "like {other label} ({vote for the other:.0%})")
    write_list(folder, rows, pictures, caption, WRONG_LABELS)
    log.info("Images whose neighbours mostly have another label: %d of %d", len(outvoted), len(samples))


def _write_duplicates(
    folder: Location, found: neighbours.Neighbours, reader: ShardReader, preprocessing: Preprocessing
) -> None:
    samples = reader.samples
    pairs = neighbours.near_duplicates(found)
    rows: list[dict[str, Any]] = [
        {
            "image": samples.source[first].as_py(),
            "split": samples.split[first].as_py(),
            "other image": samples.source[second].as_py(),
            "other split": samples.split[second].as_py(),
            "distance": distance,
        }
        for first, second, distance in pairs
    ]
    pictures = [
        side_by_side([_thumbnail(one, preprocessing) for one in reader.pictures([first, second])])
        for first, second, _ in pairs[:PICTURES]
    ]
    write_list(folder, rows, pictures, ("{image} ({split})", "{other image} ({other split})"), DUPLICATES)
    log.info("Pairs of near-duplicates: %d", len(pairs))


def _thumbnail(picture: Picture, preprocessing: Preprocessing) -> Image.Image:
    return ImageOps.pad(preprocessing.visible(picture), (SIDE, SIDE), color="white")
