"""What the benchmark needs to know of a kind of model: how to build it, and how to train it on made-up targets."""

from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from couplformer import saved
from couplformer.benchmark.arguments import MODES
from couplformer.models import factory
from couplformer.models.detector import Objects

OBJECTS_PER_IMAGE = 7  # about COCO's mean


class Workload(Protocol):
    @property
    def modes(self) -> tuple[str, ...]:
        """The modes that apply."""

    def build(self, name: str, arguments: dict[str, Any], size: tuple[int, int]) -> nn.Module:
        """Build the model with new weights, for images of this size."""

    def targets(self, model: nn.Module, images: Tensor) -> Any:
        """Make up the truth about a batch."""

    def forward(self, model: nn.Module, images: Tensor, targets: Any) -> Any:
        """Run the forward pass of a training step."""

    def loss(self, output: Any, targets: Any) -> Tensor:
        """Turn the output of `forward` into one number."""

    def to_onnx(self, model: nn.Module, size: tuple[int, int], channels: int) -> Any:
        """Trace the model as `export` does."""


@dataclass(frozen=True)
class Logits:
    """A model that gives one row of numbers for each image, as all of timm's do."""

    modes: tuple[str, ...] = tuple(MODES)

    def build(self, name: str, arguments: dict[str, Any], size: tuple[int, int]) -> nn.Module:
        return factory.create(name, factory.sized_arguments(name, arguments, size))

    def targets(self, model: nn.Module, images: Tensor) -> Tensor:
        classes = max(1, getattr(model, "num_classes", 1))
        return torch.arange(len(images), device=images.device) % classes

    def forward(self, model: nn.Module, images: Tensor, targets: Tensor) -> Tensor:
        return model(images)

    def loss(self, output: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(output, targets)

    def to_onnx(self, model: nn.Module, size: tuple[int, int], channels: int) -> Any:
        from couplformer import onnx_export  # only the ONNX modes need its libraries

        return onnx_export.to_onnx(model, size, channels)


@dataclass(frozen=True)
class Boxes:
    """A saved detector. The other modes compile or pack for fixed shapes, and its shapes depend on what it finds."""

    config: saved.ModelConfig
    modes: tuple[str, ...] = ("eager", "onnx", "onnx-int8", "train")

    def build(self, name: str, arguments: dict[str, Any], size: tuple[int, int]) -> nn.Module:
        model: Any = saved.build(replace(self.config, name=name, arguments=arguments))
        # New weights are sure of nothing, so with many classes no object would ever reach the mask head.
        model.roi_heads.score_thresh = 0.0
        return model

    def targets(self, model: nn.Module, images: Tensor) -> list[Objects]:
        """The same boxes in every image: along the diagonal, each larger than the last. A mask fills its box."""
        height, width = images.shape[2:]
        ends = torch.arange(1, OBJECTS_PER_IMAGE + 1, device=images.device) / OBJECTS_PER_IMAGE
        boxes = torch.stack([width * ends / 2, height * ends / 2, width * ends, height * ends], dim=1)
        labels = 1 + torch.arange(OBJECTS_PER_IMAGE, device=images.device) % len(self.config.classes)
        objects = {"boxes": boxes, "labels": labels}
        if model.has_masks:
            objects["masks"] = images.new_zeros(OBJECTS_PER_IMAGE, height, width, dtype=torch.uint8)
            for mask, (left, top, right, bottom) in zip(objects["masks"], boxes.int().tolist(), strict=True):
                mask[top:bottom, left:right] = 1
        return [objects] * len(images)

    def forward(self, model: nn.Module, images: Tensor, targets: list[Objects]) -> dict[str, Tensor]:
        return model(images, None, targets)

    def loss(self, output: dict[str, Tensor], targets: list[Objects]) -> Tensor:
        return torch.stack([part.float() for part in output.values()]).sum()

    def to_onnx(self, model: nn.Module, size: tuple[int, int], channels: int) -> Any:
        from couplformer import onnx_detector

        return onnx_detector.to_onnx(model)


@dataclass(frozen=True)
class Pixels(Logits):
    """A saved segmenter, on images that it takes in one pass."""

    config: saved.ModelConfig = field(kw_only=True)

    def build(self, name: str, arguments: dict[str, Any], size: tuple[int, int]) -> nn.Module:
        return saved.build(replace(self.config, name=name, arguments=arguments))

    def targets(self, model: nn.Module, images: Tensor) -> Tensor:
        return super().targets(model, images)[:, None, None].repeat(1, *images.shape[2:])

    def to_onnx(self, model: nn.Module, size: tuple[int, int], channels: int) -> Any:
        from couplformer import onnx_segmenter

        return onnx_segmenter.to_onnx(model, channels)


def workload_of(config: saved.ModelConfig) -> Workload:
    """Choose by the architecture, so that any task on a plain timm model can be timed."""
    if config.segmenter is not None:
        return Pixels(config=config)
    return Logits() if config.detector is None else Boxes(config)
