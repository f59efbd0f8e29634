"""A sheet of pictures with captions, as reviews have them."""

import io
import math
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

from data_prep.files import Location
from pipelines.runtime.console.fonts import Lettering

SHEET_WIDTH = 1350
NARROWEST_CELL = 140
GAP = 8
LINE = 16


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
            while lettering.length(text) > cell:  # the end of a path says more than its start
                text = "..." + text[max(4, len(text) // 8) :]
            lettering.draw(pen, left, top + tallest + 2 + line * LINE, text, "black")
    return canvas


def side_by_side(pictures: Sequence[Image.Image]) -> Image.Image:
    """Join pictures of one height."""
    return Image.fromarray(np.hstack(list(map(np.asarray, pictures))))


def write_sheet(file: Location, pictures: Sequence[Image.Image], captions: Sequence[str]) -> None:
    content = io.BytesIO()
    sheet(pictures, captions).save(content, "PNG", compress_level=3)
    file.write(content.getvalue())
