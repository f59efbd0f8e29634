"""What a task is to `load`, `Predictor`, `export`, the benchmark and the MLflow model."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import nn

from couplformer.benchmark.workloads import Workload
from couplformer.models import factory
from couplformer.prediction.answerer import Answerer
from couplformer.saved import ModelConfig


def _timm_model(config: ModelConfig) -> nn.Module:
    return factory.create(config.name, config.arguments)


@dataclass(frozen=True)
class TaskDefinition:
    """The defaults are those of a plain timm model, which gives one row of numbers for each image."""

    name: str
    noun: str  # what its model is called in messages, such as "a classifier"
    answerer: Answerer
    build: Callable[[ModelConfig], nn.Module] = _timm_model
    onnx_form: str = "couplformer.onnx_export:OUTPUTS"  # names an `OnnxForm`, so that only exporting imports ONNX
    workload: type[Workload] = Workload
    requirements: tuple[str, ...] = ()  # what its answers need beyond PyTorch, timm and Pillow
    source: str | None = None  # of the file that defines a task outside this package; its MLflow model carries that
