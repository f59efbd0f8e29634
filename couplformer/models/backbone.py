"""Any timm classifier as the backbone of a detector or a segmenter."""

import inspect
import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

import timm
import torch
import torch.nn.functional as F
from timm.layers import LayerNorm2d
from torch import Tensor, nn

from couplformer.errors import CouplformerError
from couplformer.models import factory
from couplformer.models.network import Couplformer

STRIDES = (4, 8, 16, 32)
BODY = "backbone.body."  # what the names of the classifier's weights start with
TRIED_SIDE = 64
Sizes = Sequence[tuple[int, int]]


class Backbone(nn.Module):
    """A classifier without its head, which gives one normalised grid for each of `STRIDES`."""

    def __init__(self, name: str, arguments: Mapping[str, Any]) -> None:
        super().__init__()
        self.body: Any = factory.create(name, {**_any_size(name), **arguments, "num_classes": 0})
        if not hasattr(self.body, "forward_intermediates"):
            raise CouplformerError(f"{name} cannot be a backbone: timm gives it no forward_intermediates")
        stages: Any = self.body.feature_info
        self.sources = [_nearest_stage([stage["reduction"] for stage in stages], stride) for stride in STRIDES]
        if isinstance(self.body, Couplformer):
            self.body.prune_intermediate_layers(sorted(set(self.sources)), prune_norm=True)
        self.in_chans = arguments.get("in_chans", 3)
        self.widths = [stages[source]["num_chs"] for source in self.sources]
        self.norms = nn.ModuleList(LayerNorm2d(width) for width in self.widths)

    def features(self, images: Tensor, sizes: Sizes | None) -> list[Tensor]:
        """Compute the grids before their norms. `sizes` are those of the images without their padding."""
        wanted = sorted(set(self.sources))
        padding = {}
        if sizes is not None and isinstance(self.body, Couplformer):  # coupled attention is global
            padding["sizes"] = _traced_sizes(sizes) if torch.jit.is_tracing() else sizes
        found = self.body.forward_intermediates(
            images, indices=wanted, stop_early=True, intermediates_only=True, **padding
        )
        levels = []
        for source, stride in zip(self.sources, STRIDES, strict=True):
            grid = found[wanted.index(source)]
            levels.append(resampled(grid, images.shape[2] // stride, images.shape[3] // stride))
        return levels

    def levels(self, images: Tensor, sizes: Sizes | None = None) -> list[Tensor]:
        return [norm(level) for norm, level in zip(self.norms, self.features(images, sizes), strict=True)]


class OnBackbone(nn.Module):
    """A model that puts heads on a `Backbone`."""

    backbone: Backbone
    class_layers: tuple[str, ...]  # what the names start with of the weights whose shapes depend on the classes
    frozen_batch_norm = False

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.frozen_batch_norm:
            for module in self.backbone.modules():
                if isinstance(module, nn.BatchNorm2d):
                    module.eval()
        return self

    def freeze_unused(self) -> None:
        """Freeze a timm classifier's layers after its last stage, or DDP would wait for their gradients."""
        body = self.backbone.body
        was_training = self.training
        self.eval()
        images = torch.zeros(1, self.backbone.in_chans, TRIED_SIDE, TRIED_SIDE)
        levels = self.backbone.features(images, [(TRIED_SIDE, TRIED_SIDE)])
        parameters = [parameter for parameter in body.parameters() if parameter.requires_grad]
        gradients = torch.autograd.grad([level.sum() for level in levels], parameters, allow_unused=True)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.requires_grad_(gradient is not None)
        self.train(was_training)

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        self.backbone.body.set_grad_checkpointing(enable)

    def no_weight_decay(self) -> set[str]:
        return {BODY + name for name in getattr(self.backbone.body, "no_weight_decay", set)()}


def timm_part(model: nn.Module) -> nn.Module:
    """Return the part of a model that `model.name` names: all of it, or what lies under its heads."""
    return model.backbone.body if isinstance(model, OnBackbone) else model


def _nearest_stage(stage_strides: list[int], stride: int) -> int:
    """Find the last stage that has this stride, or else the nearest one."""
    last_first = reversed(range(len(stage_strides)))
    return min(last_first, key=lambda stage: abs(math.log(stage_strides[stage] / stride)))


def _traced_sizes(sizes: Any) -> Tensor:
    """While tracing, each side is a tensor, and `torch.tensor` would freeze its value into the graph."""
    return torch.stack([torch.stack(size) for size in sizes])


def resampled(grid: Tensor, height: int, width: int) -> Tensor:
    """Give each new cell the mean of the old cells that it overlaps."""
    if grid.shape[2:] == (height, width):
        return grid
    if torch.jit.is_tracing():  # ONNX has no area resampling, so there it is two products
        return _area_weights(grid.shape[2], height) @ grid @ _area_weights(grid.shape[3], width).T
    return F.interpolate(grid, (height, width), mode="area")


def _area_weights(old_length: int, new_length: int) -> Tensor:
    """Make the (new, old) matrix in which each new cell averages the old cells that it overlaps."""
    old = torch.arange(old_length)
    new = torch.arange(new_length)[:, None]
    overlaps = ((old * new_length < (new + 1) * old_length) & ((old + 1) * new_length > new * old_length)).float()
    return overlaps / overlaps.sum(1, keepdim=True)


def _any_size(name: str) -> dict[str, bool]:
    """Find the arguments that free one of timm's fixed-size models, if it has any."""
    if not factory.default_config(name)["fixed_input_size"]:
        return {}
    with torch.device("meta"):
        known = inspect.signature(type(timm.create_model(name))).parameters
    # Without `always_partition`, Swin would stop shifting its last stage's windows, which at 224 pixels fill the grid.
    freeing = {"strict_img_size": False, "always_partition": True, "dynamic_img_size": True, "dynamic_img_pad": True}
    return {key: value for key, value in freeing.items() if key in known}
