"""Sheets of pictures with captions, and boxes on a picture. They need Pillow alone, so `prepare` stays quick."""

import colorsys
import io
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from data_prep.files import Location
from pipelines.runtime.console.fonts import Lettering

SHEET_WIDTH = 1350
NARROWEST_CELL = 140
GAP = 8
LINE = 16
GOLDEN_RATIO = 0.618  # as a step in hue, it keeps neighbouring classes apart
LARGEST_JPEG_SIDE = 65_500


class Box(NamedTuple):
    text: str
    place: Sequence[float]  # x, y, width and height
    colour: tuple[int, ...]


def sheet(pictures: Sequence[Image.Image], captions: Sequence[str]) -> Image.Image:
    """Lay pictures out in a grid. None is shrunk or smoothed, so the pixels are those that the model gets."""
    widest = max(picture.width for picture in pictures)
    scale = math.ceil(NARROWEST_CELL / widest)
    cell = scale * widest
    columns = max(1, min(len(pictures), SHEET_WIDTH // (cell + GAP)))
    lines = max(caption.count("\n") + 1 for caption in captions)
    tallest = scale * max(picture.height for picture in pictures)
    across = cell + GAP
    down = tallest + lines * LINE + GAP
    canvas = Image.new("RGB", (columns * across + GAP, math.ceil(len(pictures) / columns) * down + GAP), "white")
    pen = ImageDraw.Draw(canvas)
    lettering = Lettering(11)
    for number, (picture, caption) in enumerate(zip(pictures, captions, strict=True)):
        left = GAP + number % columns * across
        top = GAP + number // columns * down
        size = scale * picture.width, scale * picture.height
        canvas.paste(picture.resize(size, Image.Resampling.NEAREST), (left, top))
        for line, text in enumerate(caption.split("\n")):
            lettering.draw(pen, left, top + tallest + 2 + line * LINE, _shortened(text, cell, lettering), "black")
    return canvas


def _shortened(text: str, width: int, lettering: Lettering) -> str:
    """Cut the middle out of a text until it fits."""
    shown = text
    kept = min(len(text), width) // 2
    while kept > 1 and lettering.length(shown) > width:
        kept -= 1 + kept // 16
        shown = f"{text[:kept]}…{text[-kept:]}"
    return shown


def colour_of(number: int, saturation: float = 0.6) -> tuple[int, ...]:
    return tuple(round(255 * channel) for channel in colorsys.hsv_to_rgb(number * GOLDEN_RATIO % 1, saturation, 1))


def with_boxes(picture: Image.Image, boxes: Sequence[Box]) -> Image.Image:
    """Return a copy of the picture with each box and its text on it."""
    canvas = picture.copy()
    unit = max(1, round(max(picture.size) / 400))
    pen = ImageDraw.Draw(canvas)
    lettering = Lettering(6 + 4 * unit)
    for text, (x, y, width, height), colour in boxes:
        pen.rectangle((x, y, x + width, y + height), outline=colour, width=unit)
        text = " ".join(text.split())
        across = lettering.length(text)
        down = 1.2 * lettering.size
        x = max(0, min(x, picture.width - across - 4))
        y = max(0, y - down - 2)
        pen.rectangle((x, y, x + across + 4, y + down + 2), colour)
        lettering.draw(pen, x + 2, y, text, "black")
    return canvas


def as_jpeg(picture: Image.Image) -> bytes:
    picture.thumbnail((LARGEST_JPEG_SIDE, LARGEST_JPEG_SIDE))
    content = io.BytesIO()
    picture.save(content, "JPEG", quality=92)
    return content.getvalue()


def side_by_side(pictures: Sequence[Image.Image]) -> Image.Image:
    """Join pictures of one height."""
    return Image.fromarray(np.hstack(list(map(np.asarray, pictures))))


def write_sheet(file: Location, pictures: Sequence[Image.Image], captions: Sequence[str]) -> None:
    content = io.BytesIO()
    sheet(pictures, captions).save(content, "PNG", compress_level=3)
    file.write(content.getvalue())
