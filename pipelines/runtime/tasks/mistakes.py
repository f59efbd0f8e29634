"""A classifier's review: its scores by class, its confusion matrix and its worst mistakes."""

import io
import os

import numpy as np

from couplformer.saved import ModelConfig
from couplformer.tasks.review import confusion_figure, worst_mistakes
from couplformer.tasks.scores import Answers, class_table
from data_prep.dataset import Samples
from data_prep.files import Location, cache_home
from data_prep.images import decode
from data_prep.reader import ShardReader
from pipelines.runtime.console import tables
from pipelines.runtime.console.output import printable
from pipelines.runtime.tasks.review import as_seen, write_sheet

CAPTION = ("{image}", "is {label} ({score of the label:.1%})", "taken for {predicted}")


def write_class_scores(folder: Location, answers: Answers, classes: list[str]) -> None:
    (folder / "classes.csv").write(tables.as_csv(class_table(answers, classes)).encode())
    # A run leaves nothing in the home folder, where matplotlib would make its own.
    os.environ.setdefault("MPLCONFIGDIR", str(cache_home() / "matplotlib"))
    png = io.BytesIO()
    confusion_figure(answers, classes).savefig(png, format="png", dpi=100)
    (folder / "confusion.png").write(png.getvalue())


def write_mistakes(
    folder: Location, answers: Answers, config: ModelConfig, samples: Samples, most_pictures: int, cache: int
) -> None:
    """List every mistake and draw the worst. If there are none, remove the files of an earlier review."""
    wrong = worst_mistakes(answers)
    if not wrong:
        (folder / "mistakes.csv").remove()
        (folder / "mistakes.png").remove()
        return
    sources = samples.source.to_pylist()
    rows = [
        {
            "image": sources[row],
            "label": config.classes[answers.labels[row]],
            "predicted": config.classes[answers.predicted[row]],
            "score of the label": float(np.exp(-answers.losses[row])),
        }
        for row in wrong
    ]
    (folder / "mistakes.csv").write(tables.as_csv(rows).encode())
    stored = ShardReader(samples, cache).read(wrong[:most_pictures])
    pictures = [as_seen(config.preprocessing.frame(decode(image)), config) for image in stored]
    captions = ["\n".join(printable(line.format_map(row)) for line in CAPTION) for row in rows[:most_pictures]]
    write_sheet(folder / "mistakes.png", pictures, captions)
