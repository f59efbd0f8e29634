"""The loader inside a logged MLflow model. It is copied there, beside the code that it imports.

model = mlflow.pyfunc.load_model("runs:/<id>/model")
model.predict([open("cat.jpg", "rb").read()])
"""

import base64
import importlib
import importlib.util
import inspect
import re
import threading
from typing import Any

import numpy as np
import pandas as pd
from mlflow.exceptions import MlflowException

import couplformer
from couplformer.errors import CouplformerError
from couplformer.prediction.answerer import Answerer, Row
from couplformer.saved import ModelConfig, config_of
from couplformer.tasks import registry
from couplformer.tasks.definition import TaskDefinition

CARRIED_TASK = "couplformer_task"  # the copy of the file that defines a task outside `couplformer`
COLUMN = "image"
LONGEST_HEADING = 40  # the smallest image files are longer in base64
NOT_BASE64 = "an image must be the bytes of a file, or those bytes in base64; a path or a URL is not read"


def example_line(answerer: Answerer, config: ModelConfig) -> Row:
    """Make up a line that has each of the table's columns."""
    return answerer.served_lines({"image": 0} | answerer.row(answerer.example(config), config))[0] | {"error": ""}


def default_params(answerer: Answerer, config: ModelConfig) -> dict[str, Any]:
    """List the options of `Predictor` that a request may set. A CSV request can set none, so `top` is every class."""
    defaults = {name: option.default for name, option in inspect.signature(couplformer.Predictor).parameters.items()}
    defaults["top"] = len(config.classes)
    return {name: defaults[name] for name in answerer.served_options}


class ServedModel:
    def __init__(self, folder: str) -> None:
        self.model = couplformer.load(folder)
        self.config = config_of(self.model)
        self.answerer = registry.definition_named(self.config.task).answerer
        self.lock = threading.Lock()  # the server gives each request a thread, and one pass already uses every core

    def predict(self, model_input: Any, params: dict[str, Any] | None = None) -> pd.DataFrame:
        lines: list[Row] = []
        try:
            images = _images_in(model_input)
            predictor = couplformer.Predictor(self.model, **default_params(self.answerer, self.config) | (params or {}))
        except CouplformerError as error:  # the server would answer any other kind with a traceback
            raise MlflowException.invalid_parameter_value(str(error)) from error
        with self.lock:
            for first in range(0, len(images), predictor.batch_size):
                lines += self._lines(predictor, images[first : first + predictor.batch_size], first)
        columns = {name: [line.get(name) for line in lines] for name in example_line(self.answerer, self.config)}
        # Among numbers, pandas would turn None into NaN, which JSON does not have.
        return pd.DataFrame(
            {name: pd.Series(values, dtype=object if None in values else None) for name, values in columns.items()}
        )

    def _lines(self, predictor: "couplformer.Predictor", images: list[Any], first: int) -> list[Row]:
        """Answer for a batch whose first image has this number. An image that fails gets a line with its error."""
        try:
            answers = predictor(list(map(_content, images)))
        except CouplformerError as error:
            if len(images) == 1:
                return [{"image": first, "error": str(error)}]
            return [line for number, one in enumerate(images, first) for line in self._lines(predictor, [one], number)]
        lines = []
        for number, answer in enumerate(answers, first):
            lines += self.answerer.served_lines({"image": number} | self.answerer.row(answer, self.config))
        return lines


def _images_in(request: Any) -> list[Any]:
    """List the images of a request, which the server passes as a table, a dictionary, an array or a list."""
    if isinstance(request, pd.DataFrame):
        if any(len(str(name)) > LONGEST_HEADING for name in request.columns) and COLUMN not in request.columns:
            raise CouplformerError(f"a table must start with a heading, such as the line '{COLUMN}'")
        request = request.to_dict("list")
        request.pop("Unnamed: 0", None)  # the index that pandas writes to a CSV file
    images = _plain(request)
    return list(map(_plain, images)) if isinstance(images, list) else [images]


def _plain(value: Any) -> Any:
    """Take the column of images from a table, or the image from a row. `{"b64": TEXT}` is such a row too."""
    if isinstance(value, np.ndarray | pd.Series):
        value = value.tolist()
    if isinstance(value, dict):
        if len(value) > 1 and COLUMN not in value:
            raise CouplformerError(f"of several columns, the one with the images must be named '{COLUMN}'")
        return _plain(value[COLUMN] if COLUMN in value else list(value.values()))
    return _plain(value[0]) if isinstance(value, list) and len(value) == 1 else value


def _content(image: Any) -> bytes:
    """Return a file's bytes and nothing else. `Predictor` would read a text as a path, on the server's own disk."""
    if isinstance(image, bytes | bytearray | memoryview):
        return bytes(image)
    if not isinstance(image, str):
        raise CouplformerError(NOT_BASE64)
    text = re.sub(r"^data:[^,]*;base64,", "", image)  # as a browser's canvas gives it
    try:
        return base64.b64decode("".join(text.split()).replace("-", "+").replace("_", "/"), validate=True)
    except ValueError as error:
        raise CouplformerError(NOT_BASE64) from error


def _load_pyfunc(folder: str) -> ServedModel:
    if importlib.util.find_spec(CARRIED_TASK):
        for value in vars(importlib.import_module(CARRIED_TASK)).values():
            if isinstance(value, TaskDefinition):
                registry.register(value)
    return ServedModel(folder)
