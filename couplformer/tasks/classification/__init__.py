"""One label for each image."""

from couplformer.tasks.classification.answers import ClassAnswerer
from couplformer.tasks.classification.training import Classification
from couplformer.tasks.definition import TaskDefinition

__all__ = ["DEFINITION", "Classification"]

DEFINITION = TaskDefinition("classification", "a classifier", ClassAnswerer(), onnx_form=f"{__name__}.onnx_form:FORM")
