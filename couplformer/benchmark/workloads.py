"""What the benchmark needs to know of a kind of model: how to build it, and how to train it on made-up targets."""

import pkgutil
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from couplformer import user_code
from couplformer.benchmark.arguments import MODES
from couplformer.models import factory
from couplformer.saved import ModelConfig
from couplformer.tasks.registry import definition_named


@dataclass(frozen=True)
class Workload:
    """A model that gives one row of numbers for each image, as all of timm's do. Other kinds derive from this."""

    config: ModelConfig | None = None  # of a saved model
    onnx_form: str = "couplformer.onnx_export:OUTPUTS"
    modes: ClassVar[tuple[str, ...]] = tuple(MODES)

    def build(self, name: str, arguments: dict[str, Any], size: tuple[int, int]) -> nn.Module:
        """Build the model with new weights, for images of this size."""
        with user_code.using(self.config.code if self.config else {}):
            return factory.create(name, factory.sized_arguments(name, arguments, size))

    def targets(self, model: nn.Module, images: Tensor) -> Any:
        """Make up the truth about a batch."""
        classes = max(1, getattr(model, "num_classes", 1))
        return torch.arange(len(images), device=images.device) % classes

    def forward(self, model: nn.Module, images: Tensor, targets: Any) -> Any:
        """Run the forward pass of a training step."""
        return model(images)

    def loss(self, output: Any, targets: Any) -> Tensor:
        return F.cross_entropy(output, targets)

    def to_onnx(self, model: nn.Module, size: tuple[int, int], channels: int) -> Any:
        """Trace the model as `export` does."""
        return pkgutil.resolve_name(self.onnx_form).trace(model, size, channels)


def workload_of(config: ModelConfig) -> Workload:
    definition = definition_named(config.task)
    return definition.workload(config, definition.onnx_form)
