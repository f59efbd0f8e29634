"""How a task's model answers for an image, and how each writer shows that answer."""

import json
from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from couplformer.errors import CouplformerError, NotFiniteError
from couplformer.models.backbone import STRIDES
from couplformer.preprocessing import Picture, Preprocessing
from couplformer.saved import ModelConfig

if TYPE_CHECKING:
    from couplformer.prediction.predictor import Predictor

Row = dict[str, Any]
SURE_LOGIT = 100.0


class Input(NamedTuple):
    prepared: Any
    size: tuple[int, int]  # the width and height to which boxes and masks refer


class Answerer(ABC):
    """Only `Predictor` asks it about images. An answer is a dataclass."""

    takes_batches = True
    options: tuple[str, ...] = ()  # which of `top`, `min_score` and `tile` its answers depend on
    served_options: tuple[str, ...] = ()  # the options of `Predictor` that the MLflow model takes as `params`

    def check_tile(self, config: ModelConfig, tile: int) -> None:
        """Refuse a side of tiles that this model cannot use."""
        if "tile" not in self.options:
            raise CouplformerError(f"tile does not apply, since this model is for {config.task}")

    @abstractmethod
    def prepare(self, picture: Picture, preprocessing: Preprocessing) -> Any:
        """Do what needs no model. Several threads call this at once."""

    @abstractmethod
    def answers(self, predictor: "Predictor", inputs: list[Input]) -> list[Any]:
        """Answer for a batch. Outputs that are not finite raise `NotFiniteError`."""

    @abstractmethod
    def embeddings(self, predictor: "Predictor", inputs: list[Input]) -> Tensor:
        """Give each image of such a batch a row."""

    @abstractmethod
    def example(self, config: ModelConfig) -> Any:
        """Make up an answer that leaves nothing empty. The columns of Parquet and of the MLflow model follow it."""

    def row(self, answer: Any, config: ModelConfig) -> Row:
        """Give an answer the form that JSON and Parquet hold. The methods below take this row, with its `image`."""
        return asdict(answer)

    def text(self, row: Row) -> str:
        """Word an answer for the terminal."""
        return ", ".join(f"{key} {value}" for key, value in row.items() if key != "image")

    def csv_lines(self, row: Row) -> list[Row]:
        """Turn an answer, or a row that has only its `image` and an `error`, into lines of a CSV file."""
        return [row]

    def served_lines(self, row: Row) -> list[Row]:
        """Turn an answer into lines of the MLflow model's table. Its `image` is a number there."""
        fields = {key: value for key, value in row.items() if key != "image"}
        return [{key: json.dumps(value) if isinstance(value, list | dict) else value for key, value in fields.items()}]


class WholeImageAnswerer(Answerer):
    """For a plain timm model, which gives one row of outputs for each image."""

    options: tuple[str, ...] = ("top",)

    @abstractmethod
    def from_outputs(self, outputs: Tensor, config: ModelConfig, top: int) -> Any:
        """Turn one image's outputs into its answer."""

    def prepare(self, picture: Picture, preprocessing: Preprocessing) -> np.ndarray:
        return preprocessing(picture)

    def answers(self, predictor: "Predictor", inputs: list[Input]) -> list[Any]:
        outputs = predictor.model(_stacked(inputs, predictor.device)).cpu()
        if not outputs.isfinite().all():
            raise NotFiniteError
        return [self.from_outputs(row, predictor.config, predictor.top) for row in outputs]

    def embeddings(self, predictor: "Predictor", inputs: list[Input]) -> Tensor:
        if not hasattr(predictor.model, "forward_head"):
            raise CouplformerError("to give embeddings, a model needs timm's methods forward_features and forward_head")
        features = predictor.model.forward_features(_stacked(inputs, predictor.device))
        return predictor.model.forward_head(features, pre_logits=True)

    def example(self, config: ModelConfig) -> Any:
        return self.from_outputs(torch.full([len(config.classes)], SURE_LOGIT), config, 1)


@dataclass(frozen=True)
class NoAnswer:
    pass


class EmbeddingAnswerer(WholeImageAnswerer):
    """For a pretrained model without classes, whose rows have nothing but the embedding."""

    def from_outputs(self, outputs: Tensor, config: ModelConfig, top: int) -> NoAnswer:
        return NoAnswer()

    def answers(self, predictor: "Predictor", inputs: list[Input]) -> list[Any]:
        return [NoAnswer()] * len(inputs)

    def text(self, row: Row) -> str:
        return "embedded"


class LabelAnswerer(WholeImageAnswerer):
    """For outputs that are the logits of labels, which a heat map can explain."""

    @abstractmethod
    def main_label(self, logits: Tensor, config: ModelConfig) -> int:
        """Choose the label of one image that is explained by default."""

    @abstractmethod
    def log_odds(self, logits: Tensor, label: int) -> Tensor:
        """Compute a label's log-odds for each image of a batch."""


class OnBackboneAnswerer(Answerer):
    """For heads on a backbone, which take one picture at a time, at its own size."""

    takes_batches = False

    def prepare(self, picture: Picture, preprocessing: Preprocessing) -> Picture:
        return picture

    def embeddings(self, predictor: "Predictor", inputs: list[Input]) -> Tensor:
        """A segmenter would take a huge image whole, so each image is brought to the size that training saw."""
        [(picture, _)] = inputs
        preprocessing = replace(predictor.config.preprocessing, fit="within", scale=None)
        image = torch.from_numpy(preprocessing(picture)).to(predictor.device)[None]
        image = F.pad(image, (0, -image.shape[3] % STRIDES[-1], 0, -image.shape[2] % STRIDES[-1]))
        return predictor.model.backbone.levels(image)[-1].mean((2, 3))


def _stacked(inputs: list[Input], device: torch.device) -> Tensor:
    return torch.from_numpy(np.stack([one.prepared for one in inputs])).to(device)
