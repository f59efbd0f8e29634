"""Found objects, drawn on their picture."""

import colorsys
from collections.abc import Sequence

from PIL import Image, ImageDraw

from couplformer.tasks.average_precision import Found
from couplformer.tasks.detection import mask_of
from pipelines.runtime.console.fonts import Lettering

GOLDEN_RATIO = 0.618  # as a step in hue, it keeps neighbouring labels apart
OPACITY = 110


def drawn(picture: Image.Image, found: Sequence[Found], classes: Sequence[str]) -> Image.Image:
    """Return a copy of the picture with each object's mask, box and label on it."""
    canvas = picture.copy()
    unit = max(1, round(max(picture.size) / 400))
    pen = ImageDraw.Draw(canvas)
    lettering = Lettering(6 + 4 * unit)
    for one in reversed(found):
        if "mask" in one:
            canvas.paste(_colour(one["label"]), mask=Image.fromarray(mask_of(one, *picture.size) * OPACITY))
    for one in reversed(found):  # the surest comes last, and so lies on top
        x, y, width, height = one["box"]
        colour = _colour(one["label"])
        pen.rectangle((x, y, x + width, y + height), outline=colour, width=unit)
        text = " ".join(classes[one["label"]].split())
        if "score" in one:
            text += f" {one['score']:.0%}"
        across = lettering.length(text)
        down = 1.2 * lettering.size
        x = max(0, min(x, picture.width - across - 4))
        y = max(0, y - down - 2)
        pen.rectangle((x, y, x + across + 4, y + down + 2), colour)
        lettering.draw(pen, x + 2, y, text, "black")
    return canvas


def _colour(label: int) -> tuple[int, ...]:
    return tuple(round(255 * channel) for channel in colorsys.hsv_to_rgb(label * GOLDEN_RATIO % 1, 0.6, 1))
