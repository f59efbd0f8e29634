"""Any timm classifier as the backbone of a detector or a segmenter."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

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
LARGEST_UPSAMPLING = 4  # that is learned; the weights grow with its square
Sizes = Sequence[tuple[int, int]]


class Backbone(nn.Module):
    """A classifier without its head, which gives one normalised grid for each of `STRIDES`.

    A plain ViT has only one stride. Its finer grids come from earlier blocks, through transposed convolutions.
    The images' sides are multiples of the last stride.
    """

    def __init__(self, name: str, arguments: Mapping[str, Any]) -> None:
        super().__init__()
        self.body: Any = factory.create(name, {**factory.any_size_arguments(name), **arguments, "num_classes": 0})
        if not hasattr(self.body, "forward_intermediates"):
            raise CouplformerError(f"{name} cannot be a backbone: timm gives it no forward_intermediates")
        stages: Any = self.body.feature_info
        self.sources = [_nearest([stage["reduction"] for stage in stages], stride) for stride in STRIDES]
        if isinstance(self.body, Couplformer):
            self.body.prune_intermediate_layers(sorted(set(self.sources)), prune_norm=True)
        self.in_chans = arguments.get("in_chans", 3)
        self.widths = [stages[source]["num_chs"] for source in self.sources]
        self.norms = nn.ModuleList(LayerNorm2d(width) for width in self.widths)
        self.upsamplers = nn.ModuleList()
        self.patch_side = self.patch_stride = factory.patch_side(self.body) or 0
        if self.patch_side:
            self.patch_stride = STRIDES[_nearest(STRIDES, self.patch_side)]
            finer = [stride for stride in STRIDES if stride < self.patch_stride]
            for level, stride in enumerate(finer):
                self.sources[level] = (level + 1) * (len(stages) - 1) // (len(finer) + 1)
                self.upsamplers.append(_upsampler(self.widths[level], self.patch_stride // stride))

    def _load_from_state_dict(self, state: Mapping[str, Any], prefix: str, *others: Any) -> None:
        """Up to version 0.2.0, a plain ViT gave its last block's grid for every stride. Such weights keep that form."""
        is_stored_backbone = f"{prefix}norms.0.weight" in state
        if self.upsamplers and is_stored_backbone and f"{prefix}upsamplers.0.0.weight" not in state:
            self.upsamplers = nn.ModuleList()
            self.sources = [self.sources[-1]] * len(STRIDES)
            if self.patch_stride != self.patch_side:
                self.patch_stride = self.patch_side
                self.body.patch_embed.dynamic_img_pad = True
        super()._load_from_state_dict(state, prefix, *others)

    def features(self, images: Tensor, sizes: Sizes | None) -> list[Tensor]:
        """Compute the grids before their norms. `sizes` are those of the images without their padding."""
        height, width = images.shape[2:]
        if self.patch_stride != self.patch_side:  # a patch of 14 then covers exactly 16 of the image's own pixels
            size = [side // self.patch_stride * self.patch_side for side in (height, width)]
            images = F.interpolate(images, size, mode="bilinear")
        wanted = sorted(set(self.sources))
        padding = {}
        if sizes is not None and isinstance(self.body, Couplformer):  # coupled attention is global
            padding["sizes"] = _traced_sizes(sizes) if torch.jit.is_tracing() else sizes
        found = self.body.forward_intermediates(
            images, indices=wanted, stop_early=True, intermediates_only=True, **padding
        )
        grids = [found[wanted.index(source)] for source in self.sources]
        for level, upsampler in enumerate(self.upsamplers):
            grids[level] = upsampler(grids[level])
        return [resampled(grid, height // stride, width // stride) for grid, stride in zip(grids, STRIDES, strict=True)]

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

    def group_matcher(self, coarse: bool = False) -> Callable[[str], int]:
        """To `train.layer_decay`, the backbone is one layer and the heads are the next."""
        return lambda name: 0 if name.startswith(BODY) else 1

    @property
    def layer_decay_power(self) -> int:
        """A plain ViT such as DINOv2 unlearns at the rates that other backbones need, so it counts as two layers.

        One of version 0.2.0 has no upsamplers, and goes on at its own rate.
        """
        return 2 if self.backbone.upsamplers else 1

    def no_weight_decay(self) -> set[str]:
        return {BODY + name for name in getattr(self.backbone.body, "no_weight_decay", set)()}


def timm_part(model: nn.Module) -> nn.Module:
    """Return the part of a model that `model.name` names: all of it, or what lies under its heads."""
    return model.backbone.body if isinstance(model, OnBackbone) else model


def _nearest(strides: Sequence[int], wanted: int) -> int:
    """Find the last place that has the wanted stride, or else the nearest one."""
    last_first = reversed(range(len(strides)))
    return min(last_first, key=lambda place: abs(math.log(strides[place] / wanted)))


def _upsampler(width: int, factor: int) -> nn.Module:
    factor = min(factor, LARGEST_UPSAMPLING)
    return nn.Sequential(LayerNorm2d(width), nn.ConvTranspose2d(width, width, factor, factor))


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
