"""Writing a review: scores by class, a confusion matrix and the worst mistakes."""

import io
from collections.abc import Callable, Sequence
from typing import Any

from PIL import Image

from couplformer.saved import ModelConfig
from data_prep.dataset import Samples
from data_prep.files import Location
from data_prep.reader import ShardReader
from pipelines.runtime.console import fonts, tables
from pipelines.runtime.console.output import printable
from pipelines.runtime.console.sheets import Legend, write_sheet

Captioned = tuple[Image.Image, Sequence[str]]  # a picture and the lines below it


def write_figure(file: Location, classes: list[str], draw: Callable[[], Any]) -> None:
    png = io.BytesIO()
    with fonts.in_figures(classes):
        draw().savefig(png, format="png", dpi=100)
    file.write(png.getvalue())


def as_seen(samples: Samples, rows: list[int], config: ModelConfig, cache: int) -> list[Image.Image]:
    preprocessing = config.preprocessing
    return [preprocessing.visible(preprocessing.frame(one)) for one in ShardReader(samples, cache).pictures(rows)]


def write_list(
    folder: Location,
    rows: list[dict[str, Any]],
    pictures: list[Image.Image],
    caption: Sequence[str],
    name: str = "mistakes",
) -> None:
    """Write the rows as a table, and the first rows' pictures as a sheet."""
    write_table(folder / f"{name}.csv", rows)
    captions = ([line.format_map(row) for line in caption] for row in rows)
    write_pictures(folder / f"{name}.png", list(zip(pictures, captions, strict=False)))


def write_table(file: Location, rows: list[dict[str, Any]]) -> None:
    """Without rows, remove what an earlier review left."""
    if rows:
        file.write(tables.as_csv(rows).encode())
    else:
        file.remove()


def write_pictures(file: Location, pictures: Sequence[Captioned], legend: Legend = ()) -> None:
    """Without pictures, remove what an earlier review left."""
    if pictures:
        captions = ["\n".join(map(printable, lines)) for _, lines in pictures]
        write_sheet(file, [picture for picture, _ in pictures], captions, legend)
    else:
        file.remove()
