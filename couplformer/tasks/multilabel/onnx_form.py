"""A multi-label model as an ONNX file."""

import numpy as np
import onnx

from couplformer.onnx_export import LABELS, OUTPUT, OnnxForm, set_metadata
from couplformer.saved import ModelConfig, margin_of


def describe(exported: onnx.ModelProto, config: ModelConfig) -> None:
    """Add the metadata, and a second output that says for each label whether the image has it."""
    set_metadata(exported, config, thresholds=config.thresholds)
    graph = exported.graph
    margins = np.array(list(map(margin_of, config.thresholds or ())), np.float32)
    graph.initializer.append(onnx.numpy_helper.from_array(margins, "threshold_offsets"))
    graph.node.append(onnx.helper.make_node("Greater", [OUTPUT, "threshold_offsets"], [LABELS]))
    graph.output.append(onnx.helper.make_tensor_value_info(LABELS, onnx.TensorProto.BOOL, ["batch", len(margins)]))


FORM = OnnxForm("logits", describe)
