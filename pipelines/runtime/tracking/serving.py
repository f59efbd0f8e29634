"""The loader inside a logged MLflow model. It is copied there, beside the code that it imports.

model = mlflow.pyfunc.load_model("runs:/<id>/model")
model.predict([open("cat.jpg", "rb").read()])
"""

import importlib
from typing import Any

import numpy as np
import pandas as pd
import torch

import couplformer
from couplformer.saved import config_of

DECODER = "couplformer_images"  # the copy of data_prep/images.py; `data_prep` is too common a name to bring along
BATCH_SIZE = 32
COLUMNS = {
    "classification": {"label": "string", "score": "double"},
    "detection": {"image": "long", "label": "string"}
    | dict.fromkeys(("score", "x", "y", "width", "height"), "double")
    | {"mask": "string"},
}


class Classifier:
    def __init__(self, model: torch.nn.Module) -> None:
        self.model, self.decode = model, importlib.import_module(DECODER).decode

    def predict(self, model_input: Any, params: Any = None) -> pd.DataFrame:
        """A label and its probability for each encoded image."""
        config, files, rows = config_of(self.model), pd.DataFrame(model_input).iloc[:, 0].tolist(), []
        for first in range(0, len(files), BATCH_SIZE):
            inputs = np.stack([config.preprocessing(self.decode(file)) for file in files[first : first + BATCH_SIZE]])
            with torch.no_grad():
                logits = self.model(torch.from_numpy(inputs))
            answers = zip(config.decide(logits).tolist(), logits.softmax(-1).tolist(), strict=True)
            rows += [(config.classes[label], scores[label]) for label, scores in answers]
        return pd.DataFrame(rows, columns=list(COLUMNS["classification"]))


class Detector(Classifier):
    def predict(self, model_input: Any, params: Any = None) -> pd.DataFrame:
        """A row for each object: its image's number, its label, score and box, and its mask as COCO's string."""
        from couplformer.tasks.detection import Detection

        config = config_of(self.model)
        task = Detection(self.model, config.preprocessing)
        rows = [
            (number, config.classes[one["label"]], one["score"], *one["box"], one.get("mask", ""))
            for number, file in enumerate(pd.DataFrame(model_input).iloc[:, 0])
            for one in task.detect(self.decode(file))
        ]
        return pd.DataFrame(rows, columns=list(COLUMNS["detection"]))


def _load_pyfunc(folder: str) -> Classifier:
    model = couplformer.load(folder)
    return (Detector if config_of(model).task == "detection" else Classifier)(model)
