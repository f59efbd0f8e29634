"""The picture that `prepare` leaves: some samples, read back from the shards, with their labels.

It is drawn with Pillow alone. The sheets of a run's review import the models, which would add seconds to `prepare`.
"""

import colorsys
import io
import math

import numpy as np
from PIL import Image, ImageDraw

from data_prep.dataset import PreparedSet
from data_prep.files import Location
from data_prep.images import Picture
from data_prep.labels import NamedBox
from data_prep.manifest import Manifest
from data_prep.mask_files import UNLABELLED
from data_prep.reader import ShardReader
from pipelines.runtime.console.fonts import Lettering
from pipelines.runtime.console.output import printable

PICTURE = "samples.png"
MOST_SAMPLES = 24
COLUMNS = 6
SIDE = 192
MARGIN = 6
LINE_HEIGHT = 16
LETTERING = Lettering(12)
BOX_COLOUR = "yellow"
MASK_OPACITY = 0.5
HUE_STEP = 0.618  # the golden ratio, which keeps the hues of nearby values far apart


def write_picture(folder: Location) -> None:
    data = PreparedSet(folder)
    classes = data.manifest.classes
    samples = data.split("all")
    rows = _varied_rows(samples.label)
    reader = ShardReader(samples)

    cell_width = SIDE + 2 * MARGIN
    cell_height = cell_width + 2 * LINE_HEIGHT
    size = (min(COLUMNS, len(rows)) * cell_width, math.ceil(len(rows) / COLUMNS) * cell_height)
    sheet = Image.new("RGB", size, "white")
    draw = ImageDraw.Draw(sheet)
    for place, (row, label) in enumerate(zip(rows, reader.labels(rows), strict=True)):
        picture = _fitted(_visible(next(reader.pictures([row])), data.manifest))
        if (mask := samples.codec.mask(label)) is not None:
            picture = _with_mask(picture, mask)
        _draw_boxes(picture, samples.codec.boxes(label, classes))
        caption = samples.codec.caption(label, classes)
        left = place % COLUMNS * cell_width + MARGIN
        top = place // COLUMNS * cell_height + MARGIN
        sheet.paste(picture, (left, top))
        split = data.index["split"][row].as_py()
        lines = (_shortened(caption, f" ({split})"), _shortened(samples.source[row].as_py(), ""))
        for number, line in enumerate(lines):
            LETTERING.draw(draw, left, top + picture.height + 2 + number * LINE_HEIGHT, line, "black")

    content = io.BytesIO()
    sheet.save(content, "PNG", compress_level=1)
    (folder / PICTURE).write(content.getvalue())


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
    colours = 255 * np.array([colorsys.hsv_to_rgb(value * HUE_STEP % 1, 1, 1) for value in range(256)])
    colours[0] = 0  # it is usually the background
    opacity = np.where(values == UNLABELLED, 0, MASK_OPACITY)[..., None]
    return Image.fromarray(np.rint((1 - opacity) * np.asarray(picture) + opacity * colours[values]).astype(np.uint8))


def _draw_boxes(picture: Image.Image, boxes: list[NamedBox]) -> None:
    draw = ImageDraw.Draw(picture)
    for name, box in boxes:
        x, y, width, height = (np.clip(box, -4, 4) * np.tile(picture.size, 2)).tolist()
        draw.rectangle((x, y, x + width, y + height), outline=BOX_COLOUR, width=2)
        LETTERING.draw(draw, x + 3, y + 1, _shortened(name, ""), BOX_COLOUR, stroke_width=1, stroke_fill="black")


def _shortened(text: str, ending: str) -> str:
    """Cut the middle out of a text until it fits under a picture, together with its ending."""
    text = printable(text)
    shown = text
    kept = min(len(text) // 2, 30)
    while kept > 1 and LETTERING.length(shown + ending) > SIDE:
        kept -= 1
        shown = f"{text[:kept]}…{text[-kept:]}"
    return shown + ending
