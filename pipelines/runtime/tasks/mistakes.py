"""Writing a review: scores by class, a confusion matrix and the worst mistakes."""

import io
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from PIL import Image

from couplformer.saved import ModelConfig
from couplformer.tasks.review import confusion_figure, worst_mistakes
from couplformer.tasks.scores import Answers, class_table
from data_prep.dataset import Samples
from data_prep.files import Location
from data_prep.reader import ShardReader
from pipelines.runtime.console import fonts, tables
from pipelines.runtime.console.output import printable
from pipelines.runtime.tasks.sheets import write_sheet

CAPTION = ("{image}", "is {label} ({score of the label:.1%})", "taken for {predicted} ({score of the answer:.1%})")


def write_class_scores(folder: Location, answers: Answers, classes: list[str]) -> None:
    (folder / "classes.csv").write(tables.as_csv(class_table(answers, classes)).encode())
    write_confusion(folder, classes, lambda: confusion_figure(answers, classes))


def write_confusion(folder: Location, classes: list[str], draw: Callable[[], Any]) -> None:
    png = io.BytesIO()
    with fonts.in_figures(classes):
        draw().savefig(png, format="png", dpi=100)
    (folder / "confusion.png").write(png.getvalue())


def write_mistakes(
    folder: Location, answers: Answers, config: ModelConfig, samples: Samples, most_pictures: int, cache: int
) -> None:
    wrong = worst_mistakes(answers)
    sources = samples.source.to_pylist()
    rows = [
        {
            "image": sources[row],
            "label": config.classes[answers.labels[row]],
            "predicted": config.classes[answers.predicted[row]],
            "score of the label": float(np.exp(-answers.losses[row])),
            "score of the answer": answers.score_of_answer(row),
        }
        for row in wrong
    ]
    write_list(folder, rows, as_seen(samples, wrong[:most_pictures], config, cache), CAPTION)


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
    """Write the rows as a table, and the first rows' pictures as a sheet. Neither is left from an earlier review."""
    if rows:
        (folder / f"{name}.csv").write(tables.as_csv(rows).encode())
    else:
        (folder / f"{name}.csv").remove()
    if pictures:
        captions = ["\n".join(printable(line.format_map(row)) for line in caption) for row in rows[: len(pictures)]]
        write_sheet(folder / f"{name}.png", pictures, captions)
    else:
        (folder / f"{name}.png").remove()
