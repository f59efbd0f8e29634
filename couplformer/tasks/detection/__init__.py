"""Boxes, and masks where there are any."""

from couplformer.tasks.definition import TaskDefinition
from couplformer.tasks.detection.answers import ObjectAnswerer
from couplformer.tasks.detection.model import build
from couplformer.tasks.detection.training import Detection
from couplformer.tasks.detection.workload import Boxes

__all__ = ["DEFINITION", "Detection"]

DEFINITION = TaskDefinition(
    "detection", "a detector", ObjectAnswerer(), build, f"{__name__}.onnx_form:FORM", Boxes, ("pycocotools",)
)
