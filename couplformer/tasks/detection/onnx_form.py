"""A detector as an ONNX file, which takes one image of any height and width and returns its objects.

| name | type | holds |
|---|---|---|
| `images` | float32 (1, 3, height, width) | the normalised image, without padding |
| `min_score` | a float32 scalar, optional | only objects with a higher score are returned |
| `boxes` | float32 (objects, 4) | left, top, right and bottom, in the pixels of `images`; the surest object first |
| `labels` | int64 (objects,) | places in the metadata's `classes` |
| `scores` | float32 (objects,) | from 0 to 1 |
| `masks` | float32 (objects, 28, 28) | probabilities over each box, if the detector has masks |
"""

from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from couplformer import onnx_export
from couplformer.errors import CouplformerError
from couplformer.onnx_export import INPUT, OnnxForm, Shape
from couplformer.onnx_tracing import TRACED_SIZE, traced
from couplformer.saved import ModelConfig
from couplformer.tasks.detection.centres import Objects
from couplformer.tasks.detection.model import DETECTORS
from couplformer.tasks.detection.pixel_form import ObjectsFromPixels, distance

MIN_SCORE = "min_score"
TOLERANCE = 1e-3  # of scores and masks, and of boxes as a share of the image's longer side


class _OneImage(nn.Module):
    """The function that the file computes, on a copy of the detector."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        detector: Any = onnx_export.traceable_copy(model)
        self.detector = detector
        self.outputs = ["boxes", "labels", "scores"]
        if self.detector.has_masks:
            self.outputs.append("masks")
        self.eval()

    def forward(self, images: Tensor, min_score: Tensor) -> tuple[Tensor, ...]:
        self.detector.min_score = min_score
        (objects,) = self.detector(images, [(images.shape[2], images.shape[3])])
        objects["labels"] = objects["labels"] - 1  # torchvision keeps 0 for the background
        if "masks" in objects:
            objects["masks"] = objects["masks"][:, 0]
        return tuple(objects[name] for name in self.outputs)


def to_onnx(model: nn.Module) -> onnx.ModelProto:
    """Trace a detector. `differences` then tells whether the trace holds at other sizes."""
    if not isinstance(model, DETECTORS):
        raise CouplformerError(f"expected a detector, not {type(model).__name__}")
    function = _OneImage(model)
    images = torch.randn(1, 3, *TRACED_SIZE, generator=torch.Generator().manual_seed(0))
    axes = {INPUT: {2: "height", 3: "width"}} | {name: {0: "objects"} for name in function.outputs}
    exported = traced(function, {INPUT: images, MIN_SCORE: torch.tensor(0.0)}, function.outputs, axes)
    # An input that also has a stored value may be left out.
    usual_score = np.array(model.min_score, np.float32)
    exported.graph.initializer.append(onnx.numpy_helper.from_array(usual_score, MIN_SCORE))
    return exported


def describe(exported: onnx.ModelProto, config: ModelConfig) -> None:
    """Add the preprocessing, the classes and the training data's own ids for them as metadata."""
    onnx_export.set_metadata(exported, config, category_ids=config.category_ids)


class OnnxDetector(nn.Module):
    """An exported file behind a `Detector`'s interface, to score it."""

    def __init__(self, content: bytes, config: ModelConfig) -> None:
        super().__init__()
        self.session = onnx_export.open_session(content)
        self.config = config
        self.outputs = [output.name for output in self.session.get_outputs()]
        self.has_masks = "masks" in self.outputs

    def forward(self, images: Tensor, sizes: list[tuple[int, int]]) -> list[Objects]:
        found = []
        for image, (height, width) in zip(images, sizes, strict=True):
            arrays = self.session.run(None, {INPUT: image[None, :, :height, :width].contiguous().numpy()})
            objects = dict(zip(self.outputs, map(torch.from_numpy, arrays), strict=True))
            objects["labels"] = objects["labels"] + 1
            if self.has_masks:
                objects["masks"] = objects["masks"][:, None]
            found.append(objects)
        return found


def differences(exported: onnx.ModelProto, model: nn.Module, size: tuple[int, int]) -> dict[Shape, float]:
    """Measure how far ONNX Runtime's objects are from the model's, at sizes other than the traced one.

    The images are noise, in which a trained detector sees nothing. So `min_score` is 0, which lets its best guesses
    through. For the last image it is 1, so that there are no detections.
    """
    height, width = size
    cases = [(height, width, 0.0), (width + 3, height // 2 + 1, 0.0), (height + 37, width + 10, 1.0)]
    function = _OneImage(model)
    session = onnx_export.open_session(exported.SerializeToString())
    generator = torch.Generator().manual_seed(0)
    found = {}
    for height, width, min_score in cases:
        images = torch.randn(1, 3, height, width, generator=generator)
        with torch.no_grad():
            expected = [part.numpy() for part in function(images, torch.tensor(min_score))]
        actual = onnx_export.run(session, {INPUT: images.numpy(), MIN_SCORE: np.array(min_score, np.float32)})
        longer_side = max(height, width)
        found[1, height, width] = distance(_as_rows(actual, longer_side), _as_rows(expected, longer_side))
    return found


def _as_rows(outputs: list[np.ndarray], longer_side: int) -> np.ndarray:
    """Put all that is known of each object into one row."""
    boxes, *others = outputs
    columns = [part.reshape(len(part), np.prod(part.shape[1:], dtype=int)) for part in others]
    return np.concatenate([boxes / longer_side, *columns], axis=1)


FORM = OnnxForm(
    "objects", describe, lambda model, *_: to_onnx(model), differences, TOLERANCE, OnnxDetector, ObjectsFromPixels()
)
