"""The files in a run's `review/` folder, which MLflow also gets."""

import io
import os

import numpy as np
from PIL import Image

from couplformer.saved import ModelConfig
from couplformer.tasks import review
from couplformer.tasks.drawing import drawn
from couplformer.tasks.scores import Answers, class_table
from couplformer.training.loop import Batch
from data_prep.dataset import Samples
from data_prep.files import Location, cache_home
from data_prep.images import decode
from data_prep.loader import Transform
from data_prep.reader import ShardReader
from pipelines.runtime.console import tables
from pipelines.runtime.console.output import printable

AUGMENTED = "augmented.png"
MOST_PICTURES = 24


def write_augmented(folder: Location, config: ModelConfig, samples: Samples, transform: Transform, cache: int) -> None:
    """Training images as the model gets them. The classes take turns, so that a rare one is among them."""
    rows = np.random.default_rng(0).permutation(len(samples))
    by_label = rows[np.argsort(samples.label[rows], kind="stable")]
    turn = np.empty_like(rows)
    turn[by_label] = np.arange(len(rows)) - np.searchsorted(samples.label[by_label], samples.label[by_label])
    chosen = rows[np.argsort(turn[rows], kind="stable")][: _count(config)].tolist()
    reader = ShardReader(samples, cache)
    batch = transform(map(decode, reader.read(chosen)), reader.labels(chosen), np.arange(len(chosen)))
    pictures = [_as_seen(Image.fromarray(image.numpy()), config) for image in batch["images"]]
    if config.detector:
        pictures = [drawn(picture, _objects(batch, n), config.classes) for n, picture in enumerate(pictures)]
        captions = [printable(samples.source[row].as_py()) for row in chosen]
    else:
        captions = [_label_text(batch, n, config.classes) for n in range(len(chosen))]
    _write_png(folder / AUGMENTED, review.sheet(pictures, captions))


def write_judgement(folder: Location, config: ModelConfig, samples: Samples, answers: Answers, cache: int) -> None:
    names, sources = config.classes, samples.source.to_pylist()
    (folder / "classes.csv").write(tables.as_csv(class_table(answers, names)).encode())
    # A run leaves nothing in the home folder, where matplotlib would make its own.
    os.environ.setdefault("MPLCONFIGDIR", str(cache_home() / "matplotlib"))
    review.confusion_figure(answers, names).savefig(png := io.BytesIO(), format="png", dpi=100)
    (folder / "confusion.png").write(png.getvalue())

    wrong = review.worst_mistakes(answers)
    rows = [
        {"image": sources[row], "label": names[answers.labels[row]], "predicted": names[answers.predicted[row]]}
        | {"score of the label": float(np.exp(-answers.losses[row]))}
        for row in wrong
    ]
    if not (shown := wrong[: _count(config)]):
        for name in ("mistakes.csv", "mistakes.png"):
            (folder / name).remove()
        return
    (folder / "mistakes.csv").write(tables.as_csv(rows).encode())
    stored = ShardReader(samples, cache).read(shown)
    pictures = [_as_seen(config.preprocessing.frame(decode(image)), config) for image in stored]
    lines = ("{image}", "is {label} ({score of the label:.1%})", "taken for {predicted}")
    captions = ["\n".join(printable(line.format_map(row)) for line in lines) for row in rows[: len(shown)]]
    _write_png(folder / "mistakes.png", review.sheet(pictures, captions))


def _count(config: ModelConfig) -> int:
    return MOST_PICTURES // (1 if config.detector is None and max(config.preprocessing.size) <= 300 else 3)


def _as_seen(picture: Image.Image, config: ModelConfig) -> Image.Image:
    return picture.convert("L").convert("RGB") if config.preprocessing.channels == 1 else picture


def _label_text(batch: Batch, number: int, classes: list[str]) -> str:
    own = printable(classes[batch["labels"][number]])
    if "weights" not in batch or (weight := float(batch["weights"][number])) == 1:
        return own
    return f"{own} {weight:.0%}\n{printable(classes[batch['other_labels'][number]])} {1 - weight:.0%}"


def _objects(batch: Batch, number: int) -> list[dict]:
    pairs = zip(batch["labels"][number].tolist(), batch["boxes"][number].tolist(), strict=True)
    return [{"label": label - 1, "box": [x, y, right - x, bottom - y]} for label, (x, y, right, bottom) in pairs]


def _write_png(file: Location, picture: Image.Image) -> None:
    picture.save(content := io.BytesIO(), "PNG", compress_level=3)
    file.write(content.getvalue())
