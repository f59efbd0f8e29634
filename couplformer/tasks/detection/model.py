"""torchvision's Mask R-CNN, or Faster R-CNN, with a feature pyramid on any timm backbone."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.models.detection import faster_rcnn, mask_rcnn
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.image_list import ImageList
from torchvision.ops.feature_pyramid_network import FeaturePyramidNetwork, LastLevelMaxPool
from torchvision.ops.poolers import LevelMapper

from couplformer.errors import NotFiniteError
from couplformer.models.backbone import STRIDES, Backbone, OnBackbone, Sizes
from couplformer.saved import ModelConfig
from couplformer.tasks.detection.centres import CentreDetector, Objects

PADDED_TO = 64  # the coarsest level's stride; torchvision places anchors by the image's size over the grid's


class Pyramid(Backbone):
    """A backbone with a feature pyramid on its stages."""

    def __init__(self, name: str, arguments: Mapping[str, Any], channels: int) -> None:
        super().__init__(name, arguments)
        self.fpn = FeaturePyramidNetwork(self.widths, channels, LastLevelMaxPool())
        self.out_channels = channels

    def forward(self, images: Tensor, sizes: Sizes) -> dict[str, Tensor]:
        return self.fpn({str(number): level for number, level in enumerate(self.levels(images, sizes))})


class Detector(OnBackbone):
    """Takes normalised (B, 3, H, W) images, padded at the bottom and right, and each one's own size.

    With `targets` it returns the losses. Without, it returns each image's objects in that image's pixels; their
    masks are 28 x 28 probabilities over their boxes.
    """

    class_layers = ("roi_heads.box_predictor.", "roi_heads.mask_predictor.mask_fcn_logits.")
    background_rows = 1  # in those layers, before the classes' own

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
        self.backbone = Pyramid(name, arguments, channels)
        self.has_masks = masks
        self.usual_limits = proposals, max_objects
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

    @property
    def min_score(self) -> Any:
        return self.roi_heads.score_thresh

    @min_score.setter
    def min_score(self, score: Any) -> None:
        self.roi_heads.score_thresh = score

    def multiply_limits(self, times: int) -> None:
        """Allow for images that are this many times as large as those that the limits were chosen for."""
        proposals, self.roi_heads.detections_per_img = (times * limit for limit in self.usual_limits)
        self.rpn._pre_nms_top_n["testing"] = self.rpn._post_nms_top_n["testing"] = proposals

    def compile_for_any_size(self) -> None:
        """Compile only the backbone. The heads read their boxes on the host, and would be compiled at each step."""
        self.backbone.compile(dynamic=True)

    def forward(self, images: Tensor, sizes: Sizes | None = None, targets: list[Objects] | None = None) -> Any:
        sizes = [(images.shape[2], images.shape[3])] * len(images) if sizes is None else list(sizes)
        images = F.pad(images, (0, -images.shape[3] % PADDED_TO, 0, -images.shape[2] % PADDED_TO))
        # As a tensor, the sizes do not become constants of a compiled backbone.
        pyramid = self.backbone(images, sizes if torch.jit.is_tracing() else torch.tensor(sizes))
        if not (self.training or torch.jit.is_tracing() or pyramid["0"].isfinite().all()):
            raise NotFiniteError  # the heads would pass over such scores, and find nothing
        # Anchors take the features' type, and 16 bits would move them by several pixels.
        with torch.autocast(images.device.type, enabled=False):
            pyramid = {name: level.float() for name, level in pyramid.items()}
            proposals, proposal_losses = self.rpn(ImageList(images, sizes), pyramid, targets)
        found, losses = self.roi_heads(pyramid, proposals, sizes, targets)
        return proposal_losses | losses if self.training else found


HEADS = {"rcnn": Detector, "centres": CentreDetector}
DETECTORS = tuple(HEADS.values())


def build(config: ModelConfig) -> OnBackbone:
    heads = dict(config.detector or {})
    return HEADS[heads.pop("head", "rcnn")](config.name, config.arguments, len(config.classes), **heads)
