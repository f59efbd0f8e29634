"""The pictures that `prepare` leaves: some samples with their labels, and some groups of siblings."""

import logging

import numpy as np
from PIL import Image

from data_prep.dataset import PreparedSet
from data_prep.files import Location
from data_prep.holdout import occurrences
from data_prep.images import Picture
from data_prep.manifest import Manifest
from data_prep.mask_files import UNLABELLED
from data_prep.reader import ShardReader
from pipelines.runtime.console import sheets
from pipelines.runtime.console.output import counted, printable
from pipelines.runtime.storage.prepared_sources import PICTURE, SIBLINGS_PICTURE

log = logging.getLogger(__name__)

MOST_SAMPLES = 24
SHOWN_OF_A_GROUP = 6
SIDE = 192
BOX_COLOUR = (255, 255, 0)
MASK_OPACITY = 0.5


def write_picture(folder: Location) -> None:
    data = PreparedSet(folder)
    classes = data.manifest.classes
    samples = data.split("all")
    rows = _varied_rows(samples.label)
    reader = ShardReader(samples)
    pictures = []
    captions = []
    for row, label in zip(rows, reader.labels(rows), strict=True):
        picture = _fitted(_visible(next(reader.pictures([row])), data.manifest))
        if (mask := samples.codec.mask(label)) is not None:
            picture = _with_mask(picture, mask)
        boxes = [
            sheets.Box(printable(name), (np.clip(box, -4, 4) * np.tile(picture.size, 2)).tolist(), BOX_COLOUR)
            for name, box in samples.codec.boxes(label, classes)
        ]
        pictures.append(sheets.with_boxes(picture, boxes))
        caption = f"{samples.codec.caption(label, classes)} ({samples.split[row].as_py()})"
        captions.append(f"{printable(caption)}\n{printable(samples.source[row].as_py())}")
    sheets.write_sheet(folder / PICTURE, pictures, captions)
    _write_siblings(folder / SIBLINGS_PICTURE, data, reader)


def tell_of_holdout(data: PreparedSet) -> None:
    if data.holdout == 0:
        log.info("With data.holdout=0, all %d images are trained on", data.counts["train"])
    elif data.manifest.holdout:
        counts = data.counts["val"], len(data.index)
        log.info("The source has no val or test split, so %d of its %d images are held out as val", *counts)


def tell_of_siblings(data: PreparedSet) -> None:
    groups = data.groups("all")
    sizes = occurrences(groups)
    if not (grouped := sizes > 1).any():
        return
    is_named = grouped & data.index["group"].is_valid().to_numpy()
    look_alike = data.index["look_alikes"].to_numpy() > 0
    causes = [cause for cause, rows in (("as the source names them", is_named), ("by look", look_alike)) if rows.any()]
    text = f"{grouped.sum()} of the {len(groups)} images have siblings ({' and '.join(causes) or 'copies'}), "
    text += f"in {counted(len(set(groups[grouped])), 'group')} of up to {sizes.max()}."
    if data.draw and not np.isin(data.groups("val"), data.groups("train")).any():
        text += " Each group is on one side of the hold-out."
    if (picture := data.folder / SIBLINGS_PICTURE).is_file():
        text += f" To see some, look at {picture}"
    log.info(text)


def _write_siblings(file: Location, data: PreparedSet, reader: ShardReader) -> None:
    """Draw the largest group, which is the likeliest to be wrong, and a few others."""
    groups = data.groups("all")
    sizes = np.bincount(groups)
    if sizes.max() < 2:
        return file.remove()
    random = np.random.default_rng(0)
    chosen = dict.fromkeys([sizes.argmax(), *random.permutation(np.flatnonzero(sizes > 1))[:5]])
    samples = reader.samples
    pictures = []
    captions = []
    for number, group in enumerate(chosen, 1):
        rows = random.permutation(np.flatnonzero(groups == group))[:SHOWN_OF_A_GROUP].tolist()
        for row, picture in zip(rows, reader.pictures(rows), strict=True):
            pictures.append(_fitted(_visible(picture, data.manifest)))
            caption = f"group {number}, {sizes[group]} images ({samples.split[row].as_py()})"
            captions.append(f"{caption}\n{printable(samples.source[row].as_py())}")
    sheets.write_sheet(file, pictures, captions)


def _varied_rows(labels: np.ndarray) -> list[int]:
    """Choose rows from as many classes as fit, with each class's rows next to each other."""
    random = np.random.default_rng(0)
    classes = np.sort(random.permutation(np.unique(labels))[:MOST_SAMPLES])
    per_class = MOST_SAMPLES // len(classes)
    return [int(row) for label in classes for row in random.permutation(np.flatnonzero(labels == label))[:per_class]]


def _visible(picture: Picture, manifest: Manifest) -> Image.Image:
    """Show an image at full depth as a run's review does."""
    if isinstance(picture, Image.Image):
        return picture
    from couplformer.preprocessing import Preprocessing  # it brings PyTorch, which other sets need not wait for

    facts = {key: getattr(manifest, key) for key in ("mean", "std", "pixel_range", "depth")}
    return Preprocessing.from_dict(facts | {"size": picture.shape[:2]}).visible(picture)


def _fitted(picture: Image.Image) -> Image.Image:
    scale = SIDE / max(picture.size)
    width, height = (max(1, round(side * scale)) for side in picture.size)
    return picture.resize((width, height), Image.Resampling.NEAREST if scale > 1 else Image.Resampling.BILINEAR)


def _with_mask(picture: Image.Image, mask: np.ndarray) -> Image.Image:
    """Tint each value's pixels with a colour of its own. Unlabelled pixels stay as they are."""
    values = np.asarray(Image.fromarray(mask).resize(picture.size, Image.Resampling.NEAREST))
    colours = np.array([sheets.colour_of(value, saturation=1) for value in range(256)])
    colours[0] = 0  # it is usually the background
    opacity = np.where(values == UNLABELLED, 0, MASK_OPACITY)[..., None]
    return Image.fromarray(np.rint((1 - opacity) * np.asarray(picture) + opacity * colours[values]).astype(np.uint8))
