"""A class for each pixel: a light head or UPerNet on any timm backbone."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from couplformer.errors import check_choice
from couplformer.models.backbone import STRIDES, Backbone, OnBackbone, resampled
from couplformer.models.light_head import LightHead, enlarged
from couplformer.saved import ModelConfig

POOLED_SIDES = (1, 2, 3, 6)
GROUPS = 8
DROPOUT = 0.1


def _unit(inputs: int, outputs: int, side: int) -> nn.Module:
    # UPerNet has batch norm across GPUs. Group norm gives the same model on any number of workers and micro-batches.
    convolution = nn.Conv2d(inputs, outputs, side, padding=side // 2, bias=False)
    return nn.Sequential(convolution, nn.GroupNorm(GROUPS, outputs), nn.ReLU())


class UPerHead(nn.Module):
    """Xiao and others' UPerNet: pyramid pooling on the last level, a feature pyramid, and all of its levels fused."""

    def __init__(self, widths: list[int], channels: int) -> None:
        super().__init__()
        *finer, last = widths
        self.pools = nn.ModuleList(_unit(last, channels, 1) for _ in POOLED_SIDES)
        self.context = _unit(last + len(POOLED_SIDES) * channels, channels, 3)
        self.laterals = nn.ModuleList(_unit(width, channels, 1) for width in reversed(finer))
        self.outputs = nn.ModuleList(_unit(channels, channels, 3) for _ in finer)
        self.fuse = nn.Sequential(_unit(len(widths) * channels, channels, 3), nn.Dropout2d(DROPOUT))

    def forward(self, levels: list[Tensor]) -> Tensor:
        *finer, last = levels
        pooled = (pool(resampled(last, side, side)) for pool, side in zip(self.pools, POOLED_SIDES, strict=True))
        x = self.context(torch.cat([last, *(enlarged(grid, last) for grid in pooled)], 1))
        pyramid = [x]
        for lateral, output, level in zip(self.laterals, self.outputs, reversed(finer), strict=True):
            x = lateral(level) + enlarged(x, level)
            pyramid.append(output(x))
        return self.fuse(torch.cat([enlarged(grid, x) for grid in pyramid], 1))


HEADS = {"light": LightHead, "upernet": UPerHead}


class Segmenter(OnBackbone):
    """Takes normalised (B, channels, H, W) images of any size, and returns (B, classes, H, W) logits."""

    class_layers = ("classifier.", "auxiliary_classifier.")

    def __init__(
        self, name: str, arguments: Mapping[str, Any], classes: int, head: str = "light", channels: int = 96
    ) -> None:
        super().__init__()
        check_choice("the head", head, tuple(HEADS))
        self.num_classes = classes
        self.backbone = Backbone(name, arguments)
        self.head = HEADS[head](self.backbone.widths, channels)
        self.classifier = nn.Conv2d(channels, classes, 1)
        self.auxiliary = None
        if head == "upernet":  # a second, small head on the third level, which only training uses
            self.auxiliary = nn.Sequential(_unit(self.backbone.widths[2], channels // 2, 3), nn.Dropout2d(DROPOUT))
            self.auxiliary_classifier = nn.Conv2d(channels // 2, classes, 1)

    def forward(self, images: Tensor, with_auxiliary: bool = False) -> Any:
        """With `with_auxiliary`, return a list: the logits, and then those of the auxiliary head if there is one."""
        height, width = images.shape[2:]
        # The padding has the mean colour, as that of training's crops has.
        padded = F.pad(images, (0, -width % STRIDES[-1], 0, -height % STRIDES[-1]))
        levels = self.backbone.levels(padded)
        found = [self.classifier(self.head(levels))]
        if with_auxiliary and self.auxiliary is not None:
            found.append(self.auxiliary_classifier(self.auxiliary(levels[2])))
        found = [enlarged(logits, padded)[:, :, :height, :width] for logits in found]
        return found if with_auxiliary else found[0]


def build(config: ModelConfig) -> Segmenter:
    own = config.segmenter or {}
    return Segmenter(config.name, config.arguments, len(config.classes), own["head"], own["channels"])
