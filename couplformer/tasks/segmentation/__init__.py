"""A class for each pixel."""

from couplformer.tasks.definition import TaskDefinition
from couplformer.tasks.segmentation.answers import MaskAnswerer
from couplformer.tasks.segmentation.model import build
from couplformer.tasks.segmentation.workload import Pixels

DEFINITION = TaskDefinition("segmentation", "a segmenter", MaskAnswerer(), build, f"{__name__}.onnx_form:FORM", Pixels)
