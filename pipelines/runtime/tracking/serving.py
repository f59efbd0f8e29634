"""The loader inside a logged MLflow model. It is copied there, beside the code that it imports.

model = mlflow.pyfunc.load_model("runs:/<id>/model")
model.predict([open("cat.jpg", "rb").read()])
"""

import importlib
import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch

import couplformer
from couplformer.saved import ModelConfig, config_of

DECODER = "couplformer_images"  # the copy of data_prep/images.py; `data_prep` is too common a name to bring along
BATCH_SIZE = 32


class Outputs:
    """Serves a model that gives one row of numbers for each image, with a column for each of its `classes`."""

    requirements: tuple[str, ...] = ("torch", "torchvision", "timm", "safetensors", "pillow", "numpy", "pandas")
    full_depth_requirements = ("tifffile", "imagecodecs")

    def __init__(self, model: torch.nn.Module) -> None:
        self.model = model
        self.config = config_of(model)
        taken = self.config.preprocessing
        self.decode = importlib.import_module(DECODER).decoder(taken.pixel_range, taken.bands, taken.depth)

    @staticmethod
    def columns(config: ModelConfig) -> dict[str, str]:
        """Name the answer's columns, with their MLflow types."""
        return dict.fromkeys(config.classes, "double")

    def predict(self, model_input: Any, params: Any = None) -> pd.DataFrame:
        files = pd.DataFrame(model_input).iloc[:, 0].tolist()
        return pd.DataFrame(list(self.rows(files)), columns=list(self.columns(self.config)))

    def rows(self, files: list[bytes]) -> Iterator[Sequence[Any]]:
        for outputs in self.run_batches(files):
            yield from outputs.tolist()

    @torch.no_grad()
    def run_batches(self, files: list[bytes]) -> Iterator[torch.Tensor]:
        for first in range(0, len(files), BATCH_SIZE):
            inputs = [self.config.preprocessing(self.decode(file)) for file in files[first : first + BATCH_SIZE]]
            yield self.model(torch.from_numpy(np.stack(inputs)))


class Classifier(Outputs):
    """Gives each image a label and its probability."""

    @staticmethod
    def columns(config: ModelConfig) -> dict[str, str]:
        return {"label": "string", "score": "double"}

    def rows(self, files: list[bytes]) -> Iterator[Sequence[Any]]:
        for logits in self.run_batches(files):
            for label, scores in zip(self.config.decide(logits).tolist(), logits.softmax(-1).tolist(), strict=True):
                yield self.config.classes[label], scores[label]


class MultiLabel(Outputs):
    """Gives each image its labels as a JSON list, and the probability of every label."""

    @staticmethod
    def columns(config: ModelConfig) -> dict[str, str]:
        return {"labels": "string"} | {f"score of {name}": "double" for name in config.classes}

    def rows(self, files: list[bytes]) -> Iterator[Sequence[Any]]:
        for logits in self.run_batches(files):
            for given, scores in zip(self.config.given(logits).numpy(), logits.sigmoid().tolist(), strict=True):
                yield json.dumps([self.config.classes[label] for label in given.nonzero()[0]]), *scores


class Segmenter(Outputs):
    """Gives each image its mask, as the bytes of a PNG file."""

    requirements = (*Outputs.requirements, "pydantic")

    @staticmethod
    def columns(config: ModelConfig) -> dict[str, str]:
        return {"mask": "binary"}

    def rows(self, files: list[bytes]) -> Iterator[Sequence[Any]]:
        from couplformer.tasks.segmentation import masks, tiles

        tile = (self.config.segmenter or {})["tile"]
        for file in files:
            labels = tiles.segment(self.model, self.config.preprocessing, self.decode(file), tile)
            yield [masks.mask_file(labels, self.config)]


class Detector(Outputs):
    """Gives each object a row: its image's number, its label, score and box, and its mask as COCO's string."""

    requirements = (*Outputs.requirements, "pycocotools", "pydantic")

    @staticmethod
    def columns(config: ModelConfig) -> dict[str, str]:
        numbers = dict.fromkeys(("score", "x", "y", "width", "height"), "double")
        return {"image": "long", "label": "string", **numbers, "mask": "string"}

    def rows(self, files: list[bytes]) -> Iterator[Sequence[Any]]:
        from couplformer.tasks.detection import Detection

        task = Detection(self.model, self.config.preprocessing)
        for number, file in enumerate(files):
            for one in task.detect(self.decode(file)):
                yield number, self.config.classes[one["label"]], one["score"], *one["box"], one.get("mask", "")


# A logged model runs without `pipelines`, so it cannot ask a task's specification.
SERVERS: dict[str, type[Outputs]] = {
    "classification": Classifier,
    "multilabel": MultiLabel,
    "detection": Detector,
    "segmentation": Segmenter,
}


def server_for(config: ModelConfig) -> type[Outputs]:
    return SERVERS.get(config.task, Outputs)


def _load_pyfunc(folder: str) -> Outputs:
    model = couplformer.load(folder)
    return server_for(config_of(model))(model)
