"""A segmenter in the benchmark, on images that it takes in one pass."""

from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from couplformer import saved
from couplformer.benchmark.workloads import Workload


class Pixels(Workload):
    config: saved.ModelConfig

    def build(self, name: str, arguments: dict[str, Any], size: tuple[int, int]) -> nn.Module:
        return saved.build(replace(self.config, name=name, arguments=arguments))

    def targets(self, model: nn.Module, images: Tensor) -> Tensor:
        return super().targets(model, images)[:, None, None].repeat(1, *images.shape[2:])
