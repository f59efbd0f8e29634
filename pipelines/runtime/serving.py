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


class Classifier:
    def __init__(self, folder: str) -> None:
        self.model, self.decode = couplformer.load(folder), importlib.import_module(DECODER).decode

    def predict(self, model_input: Any, params: Any = None) -> pd.DataFrame:
        """A label and its probability for each encoded image."""
        config, files, rows = config_of(self.model), pd.DataFrame(model_input).iloc[:, 0].tolist(), []
        for first in range(0, len(files), BATCH_SIZE):
            inputs = np.stack([config.preprocessing(self.decode(file)) for file in files[first : first + BATCH_SIZE]])
            with torch.no_grad():
                scores, labels = self.model(torch.from_numpy(inputs)).softmax(-1).max(-1)
            rows += [
                (config.classes[label], score) for label, score in zip(labels.tolist(), scores.tolist(), strict=True)
            ]
        return pd.DataFrame(rows, columns=["label", "score"])


def _load_pyfunc(folder: str) -> Classifier:
    return Classifier(folder)
