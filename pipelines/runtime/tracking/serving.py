"""The loader inside a logged MLflow model. It is copied there, beside the code that it imports.

model = mlflow.pyfunc.load_model("runs:/<id>/model")
model.predict([open("cat.jpg", "rb").read()])
"""

import importlib
import importlib.util
from typing import Any

import pandas as pd

import couplformer
from couplformer.prediction.answerer import Answerer, Row
from couplformer.saved import ModelConfig, config_of
from couplformer.tasks import registry
from couplformer.tasks.definition import TaskDefinition

CARRIED_TASK = "couplformer_task"  # the copy of the file that defines a task outside `couplformer`


def example_line(answerer: Answerer, config: ModelConfig) -> Row:
    """Make up a line that has each of the table's columns."""
    return answerer.served_lines({"image": 0} | answerer.row(answerer.example(config), config))[0]


class ServedModel:
    def __init__(self, folder: str) -> None:
        self.model = couplformer.load(folder)

    def predict(self, model_input: Any, params: dict[str, Any] | None = None) -> pd.DataFrame:
        predictor = couplformer.Predictor(self.model, **params or {})
        answerer = predictor.answerer
        config = config_of(self.model)
        lines = []
        for number, answer in enumerate(predictor(_files_in(model_input))):
            lines += answerer.served_lines({"image": number} | answerer.row(answer, config))
        return pd.DataFrame(lines, columns=list(example_line(answerer, config)))


def _files_in(model_input: Any) -> list[bytes]:
    """Take only files' contents. `Predictor` would read a text as a path, on the server's own disk."""
    return [bytes(memoryview(content)) for content in pd.DataFrame(model_input).iloc[:, 0]]


def _load_pyfunc(folder: str) -> ServedModel:
    if importlib.util.find_spec(CARRIED_TASK):
        for value in vars(importlib.import_module(CARRIED_TASK)).values():
            if isinstance(value, TaskDefinition):
                registry.register(value)
    return ServedModel(folder)
