"""A detector without anchors or proposals, which is quick to train on a CPU.

On one grid, each cell scores each class by how near it lies to such an object's centre, and gives that object's box.
The targets follow Liu and others' TTFNet, and the scores have Li and others' quality focal loss.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision import ops

from couplformer.errors import NotFiniteError
from couplformer.models.backbone import STRIDES, Backbone, OnBackbone, Sizes
from couplformer.models.light_head import LightHead

Objects = dict[str, Tensor]  # `boxes` (corners), `labels` (from 1), and `masks` or `scores`

CELL = STRIDES[0]
SAME_OBJECT = 0.5  # the IoU above which the less sure of two boxes is dropped
FIRST_LOGIT = -4.6  # a new model scores 0.01 everywhere
FIRST_REACH = 16  # and its boxes reach this many pixels from their cells
MOST_LOG_REACH = 6.0
SPREAD = 1 / 6  # the deviation of an object's bell curve, as a share of its side
LEAST_NEARNESS = 0.2  # on that curve, of the cells that learn the box
PEAKS_PER_OBJECT = 4


class CentreDetector(OnBackbone):
    """Takes and returns what `Detector` does, without masks."""

    class_layers = ("classifier.",)
    has_masks = False
    min_score: Any = 0.05

    def __init__(
        self, name: str, arguments: Mapping[str, Any], classes: int, *, channels: int, max_objects: int
    ) -> None:
        super().__init__()
        self.backbone = Backbone(name, arguments)
        self.head = LightHead(self.backbone.widths, channels)
        self.box_predictor = nn.Conv2d(channels, 4, 1)
        self.classifier = nn.Conv2d(channels, classes, 1)
        for layer, bias in ((self.box_predictor, 0.0), (self.classifier, FIRST_LOGIT)):
            nn.init.normal_(layer.weight, std=0.01)
            nn.init.constant_(layer.bias, bias)  # type: ignore[arg-type]
        self.usual_limit = self.max_objects = max_objects

    def multiply_limits(self, times: int) -> None:
        self.max_objects = times * self.usual_limit

    def compile_for_any_size(self) -> None:
        self.head.compile(dynamic=True)

    def forward(self, images: Tensor, sizes: Sizes | None = None, targets: list[Objects] | None = None) -> Any:
        sizes = [(images.shape[2], images.shape[3])] * len(images) if sizes is None else list(sizes)
        images = F.pad(images, (0, -images.shape[3] % STRIDES[-1], 0, -images.shape[2] % STRIDES[-1]))
        features = self.head(self.backbone.levels(images, sizes))
        with torch.autocast(images.device.type, enabled=False):  # 16 bits would move a box by several pixels
            logits = self.classifier(features.float())
            boxes = _boxes(self.box_predictor(features.float()))
            if self.training:
                parts = [_losses(*image) for image in zip(logits, boxes, targets or (), strict=True)]
                return {name: torch.stack([part[name] for part in parts]).mean() for name in parts[0]}
        if not (torch.jit.is_tracing() or logits.isfinite().all()):
            raise NotFiniteError
        return [self._objects(logits[number], boxes[number], size) for number, size in enumerate(sizes)]

    def _objects(self, logits: Tensor, boxes: Tensor, size: tuple[int, int]) -> Objects:
        """Make an object of each cell that outscores its neighbours."""
        is_peak = logits == F.max_pool2d(logits[None], 3, stride=1, padding=1)[0]
        places = (is_peak & (logits.sigmoid() > self.min_score)).nonzero()
        scores = logits[places[:, 0], places[:, 1], places[:, 2]].sigmoid()
        surest = scores.argsort(descending=True)[: PEAKS_PER_OBJECT * self.max_objects]
        labels, rows, columns = places[surest].unbind(1)
        found = {"boxes": ops.clip_boxes_to_image(boxes[rows, columns], size), "scores": scores[surest]}
        found["labels"] = labels + 1
        found = chosen(found, ops.remove_small_boxes(found["boxes"], 1))
        return {kind: values[: self.max_objects] for kind, values in without_repeats(found).items()}


def chosen(objects: Objects, which: Tensor) -> Objects:
    return {kind: values[which] for kind, values in objects.items()}


def without_repeats(objects: Objects) -> Objects:
    """Keep the surest of each class's boxes that show one object. The surest of all comes first."""
    return chosen(objects, ops.batched_nms(objects["boxes"], objects["scores"], objects["labels"], SAME_OBJECT))


def _middles(cells: int, device: torch.device) -> Tensor:
    return (torch.arange(cells, device=device) + 0.5) * CELL


def _boxes(outputs: Tensor) -> Tensor:
    """Turn (B, 4, rows, columns) logarithms of the distances to a box's sides into (B, rows, columns, 4) corners."""
    left, top, right, bottom = (FIRST_REACH * outputs.clamp(max=MOST_LOG_REACH).exp()).unbind(1)
    x = _middles(outputs.shape[3], outputs.device)
    y = _middles(outputs.shape[2], outputs.device)[:, None]
    return torch.stack([x - left, y - top, x + right, y + bottom], 3)


def _deviations(boxes: Tensor) -> Tensor:
    return (SPREAD * (boxes[..., 2:] - boxes[..., :2])).clamp(min=CELL / 2)


def _bells(boxes: Tensor, axis: int, cells: int) -> Tensor:
    """Along x or y, give each box a curve over the cells, which is 1 at the cell nearest to its centre."""
    centres = (boxes[:, :2] + boxes[:, 2:]) / 2
    squares = ((_middles(cells, boxes.device) - centres[:, axis, None]) / _deviations(boxes)[:, axis, None]) ** 2
    return ((squares.amin(1, keepdim=True) - squares) / 2).clamp(min=-20).exp()  # denormal numbers are slow


def _losses(logits: Tensor, boxes: Tensor, target: Objects) -> dict[str, Tensor]:
    """Sum one image's losses over its objects, so that an object counts the same in an empty and a crowded image."""
    wanted = torch.zeros_like(logits)
    box_loss = 0 * boxes.sum()  # DDP waits for every gradient
    if len(true_boxes := target["boxes"]):
        bells = _bells(true_boxes, 1, logits.shape[1])[:, :, None] * _bells(true_boxes, 0, logits.shape[2])[:, None]
        wanted.scatter_reduce_(0, (target["labels"] - 1)[:, None, None].expand_as(bells), bells, "amax")
        nearness, owners = bells.max(0)
        is_near = nearness > LEAST_NEARNESS
        owners = owners[is_near]
        weights = nearness[is_near] / bells.sum((1, 2))[owners]
        box_loss = (weights * ops.generalized_box_iou_loss(boxes[is_near], true_boxes[owners])).sum()
    errors = F.binary_cross_entropy_with_logits(logits, wanted, reduction="none")
    # A large object has many cells, and would drown a small one. Going by the cell's own box, rather than the true
    # one, treats a false alarm like a miss, so that a score of 0.5 keeps its meaning.
    cells = 2 * math.pi * (_deviations(boxes.detach()) / CELL).prod(-1)
    return {"loss_classifier": (errors * (logits.sigmoid() - wanted) ** 2 / cells).sum(), "loss_box_reg": box_loss}
