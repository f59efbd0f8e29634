"""A detector in the benchmark."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from couplformer import saved
from couplformer.benchmark.workloads import Workload
from couplformer.tasks.detection.centres import Objects

OBJECTS_PER_IMAGE = 7  # about COCO's mean


class Boxes(Workload):
    """The other modes compile or pack for fixed shapes, and a detector's shapes depend on what it finds."""

    config: saved.ModelConfig
    modes = ("eager", "onnx", "onnx-int8", "train")

    def build(self, name: str, arguments: dict[str, Any], size: tuple[int, int]) -> nn.Module:
        model: Any = saved.build(replace(self.config, name=name, arguments=arguments))
        # New weights are sure of nothing, so with many classes no object would ever reach the mask head.
        model.min_score = 0.0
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
