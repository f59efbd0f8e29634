"""A segmenter as an ONNX file, which takes a batch of any height and width in one pass.

| name | type | holds |
|---|---|---|
| `images` | float32 (batch, channels, height, width) | the normalised images, without padding |
| `logits` | float32 (batch, classes, height, width) | in the order of the metadata's `classes` |
| `masks` | uint8 (batch, height, width) | each pixel's class, as its value in the training masks |
"""

import numpy as np
import onnx
import torch
from torch import nn

from couplformer import onnx_export, onnx_tracing
from couplformer.onnx_export import INPUT, OUTPUT, OnnxForm
from couplformer.saved import ModelConfig
from couplformer.tasks.segmentation.pixel_form import MaskFromPixels

MASKS = "masks"
TOLERANCE = 1e-3  # the largest of a million logits strays further than the largest of a few


def to_onnx(model: nn.Module, channels: int) -> onnx.ModelProto:
    images = torch.randn(2, channels, *onnx_tracing.TRACED_SIZE, generator=torch.Generator().manual_seed(0))
    axes = {0: "batch", 2: "height", 3: "width"}
    model = onnx_export.traceable_copy(model)
    return onnx_tracing.traced(_Logits(model).eval(), {INPUT: images}, [OUTPUT], {INPUT: axes, OUTPUT: axes})


class _Logits(nn.Module):
    """The tracer would turn the segmenter's second argument into an input."""

    def __init__(self, segmenter: nn.Module) -> None:
        super().__init__()
        self.segmenter = segmenter

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.segmenter(images)


def describe(exported: onnx.ModelProto, config: ModelConfig) -> None:
    """Add the metadata, and a second output with the masks that `predict` writes."""
    onnx_export.set_metadata(exported, config, category_ids=config.category_ids, segmenter=config.segmenter)
    graph = exported.graph
    graph.initializer.append(onnx.numpy_helper.from_array(np.array(config.category_ids, np.uint8), "mask_values"))
    graph.node.append(onnx.helper.make_node("ArgMax", [OUTPUT], ["class_numbers"], axis=1, keepdims=0))
    graph.node.append(onnx.helper.make_node("Gather", ["mask_values", "class_numbers"], [MASKS]))
    graph.output.append(onnx.helper.make_tensor_value_info(MASKS, onnx.TensorProto.UINT8, ["batch", "height", "width"]))


FORM = OnnxForm(
    "logits",
    describe,
    lambda model, _, channels: to_onnx(model, channels),
    tolerance=TOLERANCE,
    pixels=MaskFromPixels(),
)
