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
from pipelines.runtime.console.output import printable

SHEET_WIDTH = 1350
NARROWEST_CELL = 140
GAP = 8
LINE = 16
GOLDEN_RATIO = 0.618  # as a step in hue, it keeps neighbouring classes apart
LARGEST_JPEG_SIDE = 65_500
PANEL_GAP = 3
LONGEST_NAME = 80  # in a legend

Legend = Sequence[tuple[str, tuple[int, ...] | None]]  # texts, each with its colour or with none


class Box(NamedTuple):
    text: str
    place: Sequence[float]  # x, y, width and height
    colour: tuple[int, ...]
    line: int | None = None  # the line's width; by default it follows the picture's size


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
    for text, (x, y, width, height), colour, line in boxes:
        pen.rectangle((x, y, x + width, y + height), outline=colour, width=line or unit)
        if not text:
            continue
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


def titled(panels: dict[str, Image.Image], width: int) -> Image.Image:
    """Put pictures in a row, each in a column of one width and below its title."""
    height = LINE + max(panel.height for panel in panels.values())
    canvas = Image.new("RGB", (len(panels) * (width + PANEL_GAP) - PANEL_GAP, height), "white")
    for number, (title, panel) in enumerate(panels.items()):
        left = number * (width + PANEL_GAP)
        Lettering(11).draw(ImageDraw.Draw(canvas), left, 1, title, "grey")
        canvas.paste(panel, (left, LINE))
    return canvas


def legend_picture(legend: Legend, width: int, size: int = 13) -> Image.Image:
    """Write the texts after swatches of their colours, in as many lines as they need. It is at most `width` wide."""
    lettering = Lettering(size)
    margin = size // 2
    places = []
    left = top = margin
    right = 0
    for text, colour in legend:
        text = printable(text)[:LONGEST_NAME]
        swatch = size + margin if colour else 0
        length = swatch + math.ceil(lettering.length(text))
        if left > margin and left + length > width - margin:
            left, top = margin, top + size + margin
        places.append((left, top, swatch, text, colour))
        right = max(right, left + length)
        left += length + 3 * margin
    canvas = Image.new("RGB", (min(width, right + margin), top + size + 2 * margin), "white")
    pen = ImageDraw.Draw(canvas)
    for left, top, swatch, text, colour in places:
        if colour:
            pen.rectangle((left, top + 1, left + size, top + 1 + size), colour)
        lettering.draw(pen, left + swatch, top, text, "black")
    return canvas


def put_legend_on(picture: Image.Image, legend: Legend) -> None:
    """Paste a legend into the lower left corner, unless it would hide much of a small picture."""
    drawn = legend_picture(legend, picture.width, max(10, min(picture.size) // 50))
    if 4 * drawn.height <= picture.height:
        picture.paste(drawn, (0, picture.height - drawn.height))


def write_sheet(file: Location, pictures: Sequence[Image.Image], captions: Sequence[str], legend: Legend = ()) -> None:
    canvas = sheet(pictures, captions)
    if legend:
        heading = legend_picture(legend, max(SHEET_WIDTH, canvas.width))
        size = max(canvas.width, heading.width), canvas.height + heading.height
        canvas, below = Image.new("RGB", size, "white"), canvas
        canvas.paste(heading)
        canvas.paste(below, (0, heading.height))
    content = io.BytesIO()
    canvas.save(content, "PNG", compress_level=3)
    file.write(content.getvalue())
