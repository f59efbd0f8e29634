"""torchvision's Mask R-CNN, or Faster R-CNN, with a feature pyramid on any timm backbone."""

import inspect
import math
from collections.abc import Mapping, Sequence
from typing import Any

import timm
import torch
import torch.nn.functional as F
from timm.layers import LayerNorm2d
from torch import Tensor, nn
from torchvision.models.detection import faster_rcnn, mask_rcnn
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.image_list import ImageList
from torchvision.ops.feature_pyramid_network import FeaturePyramidNetwork, LastLevelMaxPool
from torchvision.ops.poolers import LevelMapper

from couplformer.errors import CouplformerError
from couplformer.models import factory
from couplformer.models.network import Couplformer

STRIDES = (4, 8, 16, 32)
PADDED_TO = 64  # the coarsest level's stride; torchvision places anchors by the image's size over the grid's
Sizes = Sequence[tuple[int, int]]
Objects = dict[str, Tensor]  # `boxes` (corners), `labels` (from 1), and `masks` or `scores`


class Backbone(nn.Module):
    """A classifier without its head, and a pyramid on its stages."""

    def __init__(self, name: str, arguments: Mapping[str, Any], channels: int) -> None:
        super().__init__()
        self.body: Any = factory.create(name, {**_any_size(name), **arguments, "num_classes": 0})
        if not hasattr(self.body, "forward_intermediates"):
            raise CouplformerError(f"{name} cannot be a backbone: timm gives it no forward_intermediates")
        stages: Any = self.body.feature_info
        self.sources = [_nearest_stage([stage["reduction"] for stage in stages], stride) for stride in STRIDES]
        if isinstance(self.body, Couplformer):
            self.body.prune_intermediate_layers(sorted(set(self.sources)), prune_norm=True)
        widths = [stages[source]["num_chs"] for source in self.sources]
        self.norms = nn.ModuleList(LayerNorm2d(width) for width in widths)
        self.fpn = FeaturePyramidNetwork(widths, channels, LastLevelMaxPool())
        self.out_channels = channels

    def features(self, images: Tensor, sizes: Sizes) -> list[Tensor]:
        """Compute the grids that go into the pyramid, one for each stride."""
        wanted = sorted(set(self.sources))
        padding = {}
        if isinstance(self.body, Couplformer):  # coupled attention is global, so it must know where the padding is
            padding["sizes"] = _traced_sizes(sizes) if torch.jit.is_tracing() else sizes
        found = self.body.forward_intermediates(
            images, indices=wanted, stop_early=True, intermediates_only=True, **padding
        )
        levels = []
        for source, stride in zip(self.sources, STRIDES, strict=True):
            grid = found[wanted.index(source)]
            levels.append(_resampled(grid, images.shape[2] // stride, images.shape[3] // stride))
        return levels

    def forward(self, images: Tensor, sizes: Sizes) -> dict[str, Tensor]:
        levels = zip(self.norms, self.features(images, sizes), strict=True)
        return self.fpn({str(number): norm(level) for number, (norm, level) in enumerate(levels)})


class Detector(nn.Module):
    """Takes normalised (B, 3, H, W) images, padded at the bottom and right, and each one's own size.

    With `targets` it returns the losses. Without, it returns each image's objects in that image's pixels; their
    masks are 28 x 28 probabilities over their boxes.
    """

    def __init__(
        self,
        name: str,
        arguments: Mapping[str, Any],
        classes: int,
        *,
        masks: bool = True,
        channels: int = 256,
        smallest_anchor: int = 32,
        proposals: int = 1000,
        sampled_boxes: int = 512,
        max_objects: int = 100,
    ) -> None:
        super().__init__()
        self.backbone = Backbone(name, arguments, channels)
        self.frozen_batch_norm = False
        self.has_masks = masks
        sizes = tuple((smallest_anchor << level,) for level in range(len(STRIDES) + 1))
        parts = {
            "rpn_anchor_generator": AnchorGenerator(sizes, ((0.5, 1.0, 2.0),) * len(sizes)),
            "rpn_pre_nms_top_n_train": 2 * proposals,
            "rpn_post_nms_top_n_train": proposals,
            "rpn_pre_nms_top_n_test": proposals,
            "rpn_post_nms_top_n_test": proposals,
            "box_head": faster_rcnn.TwoMLPHead(channels * 7 * 7, 4 * channels),
            "box_predictor": faster_rcnn.FastRCNNPredictor(4 * channels, classes + 1),
            "box_batch_size_per_image": sampled_boxes,
            "box_detections_per_img": max_objects,
        }
        if masks:
            parts["mask_head"] = mask_rcnn.MaskRCNNHeads(channels, [channels] * 4, 1)
            parts["mask_predictor"] = mask_rcnn.MaskRCNNPredictor(channels, channels, classes + 1)
        # Its own forward resizes the images and hands the backbone no sizes, so only its heads are kept.
        assembled = (mask_rcnn.MaskRCNN if masks else faster_rcnn.FasterRCNN)(self.backbone, **parts)
        self.rpn = assembled.rpn
        self.roi_heads = assembled.roi_heads
        for pool in (self.roi_heads.box_roi_pool, self.roi_heads.mask_roi_pool):
            if pool is not None:  # it would guess these from the first batch, wrongly if that is much padded
                pool.scales = [1 / stride for stride in STRIDES]
                pool.map_levels = LevelMapper(2, 5, canonical_scale=7 * smallest_anchor)

    def forward(self, images: Tensor, sizes: Sizes | None = None, targets: list[Objects] | None = None) -> Any:
        sizes = [(images.shape[2], images.shape[3])] * len(images) if sizes is None else list(sizes)
        images = F.pad(images, (0, -images.shape[3] % PADDED_TO, 0, -images.shape[2] % PADDED_TO))
        pyramid = self.backbone(images, sizes)
        # Anchors take the features' type, and 16 bits would move them by several pixels.
        with torch.autocast(images.device.type, enabled=False):
            pyramid = {name: level.float() for name, level in pyramid.items()}
            proposals, proposal_losses = self.rpn(ImageList(images, sizes), pyramid, targets)
        found, losses = self.roi_heads(pyramid, proposals, sizes, targets)
        return proposal_losses | losses if self.training else found

    def train(self, mode: bool = True) -> "Detector":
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
        levels = self.backbone.features(torch.zeros(1, 3, PADDED_TO, PADDED_TO), [(PADDED_TO, PADDED_TO)])
        parameters = [parameter for parameter in body.parameters() if parameter.requires_grad]
        gradients = torch.autograd.grad([level.sum() for level in levels], parameters, allow_unused=True)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.requires_grad_(gradient is not None)
        self.train(was_training)

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        self.backbone.body.set_grad_checkpointing(enable)

    def no_weight_decay(self) -> set[str]:
        return {f"backbone.body.{name}" for name in getattr(self.backbone.body, "no_weight_decay", set)()}


def _nearest_stage(stage_strides: list[int], stride: int) -> int:
    """Find the last stage that has this stride, or else the nearest one."""
    last_first = reversed(range(len(stage_strides)))
    return min(last_first, key=lambda stage: abs(math.log(stage_strides[stage] / stride)))


def _traced_sizes(sizes: Any) -> Tensor:
    """While tracing, each side is a tensor, and `torch.tensor` would freeze its value into the graph."""
    return torch.stack([torch.stack(size) for size in sizes])


def _resampled(grid: Tensor, height: int, width: int) -> Tensor:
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
