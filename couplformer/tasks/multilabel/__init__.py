"""Any number of labels on each image."""

from couplformer.tasks.definition import TaskDefinition
from couplformer.tasks.multilabel.answers import MultiLabelAnswerer

DEFINITION = TaskDefinition(
    "multilabel", "a multi-label classifier", MultiLabelAnswerer(), onnx_form=f"{__name__}.onnx_form:FORM"
)
