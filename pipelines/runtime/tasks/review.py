"""The sheet of augmented images in a run's `review/` folder, which every task has."""

import numpy as np
from PIL import Image

from couplformer.saved import ModelConfig
from data_prep.dataset import Samples
from data_prep.files import Location
from data_prep.loader import Transform
from data_prep.reader import ShardReader
from pipelines.runtime.console.output import printable
from pipelines.runtime.console.sheets import write_sheet
from pipelines.runtime.tasks.specification import TaskSpec

AUGMENTED = "augmented.png"


def write_augmented(
    folder: Location, task: TaskSpec, config: ModelConfig, samples: Samples, transform: Transform, cache: int
) -> None:
    """Draw some training images as the model gets them."""
    chosen = _classes_in_turn(samples.label)[: task.pictures_per_sheet(config)].tolist()
    reader = ShardReader(samples, cache)
    batch = transform(reader.pictures(chosen), reader.labels(chosen), np.arange(len(chosen)))
    pictures = []
    captions = []
    for number, row in enumerate(chosen):
        pixels = batch["images"][number].numpy()
        seen = config.preprocessing.visible(pixels if config.preprocessing.depth else Image.fromarray(pixels))
        picture, caption = task.annotated(seen, printable(samples.source[row].as_py()), batch, number, config)
        pictures.append(picture)
        captions.append(caption)
    write_sheet(folder / AUGMENTED, pictures, captions, task.legend(config))


def _classes_in_turn(labels: np.ndarray) -> np.ndarray:
    """Order the rows so that the classes take turns, and a rare one is among the first.

    Shards are shuffled as they are written, and their first samples can be read in one request.
    """
    by_label = np.argsort(labels, kind="stable")
    turn = np.empty_like(by_label)
    turn[by_label] = np.arange(len(labels)) - np.searchsorted(labels[by_label], labels[by_label])
    return np.argsort(turn, kind="stable")
