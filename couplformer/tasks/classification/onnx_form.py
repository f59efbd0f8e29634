"""A classifier as an ONNX file."""

import numpy as np
import onnx

from couplformer.onnx_export import LABELS, OUTPUT, OnnxForm, set_metadata
from couplformer.saved import ModelConfig


def describe(exported: onnx.ModelProto, config: ModelConfig) -> None:
    """Add the metadata, and a second output with each image's label, so that no caller can forget the threshold."""
    set_metadata(exported, config, threshold=config.threshold, negative_class=config.negative_class)
    graph = exported.graph
    graph.initializer.append(onnx.numpy_helper.from_array(np.array(config.offsets, np.float32), "threshold_offsets"))
    graph.node.append(onnx.helper.make_node("Sub", [OUTPUT, "threshold_offsets"], ["offset_logits"]))
    graph.node.append(onnx.helper.make_node("ArgMax", ["offset_logits"], [LABELS], axis=1, keepdims=0))
    graph.output.append(onnx.helper.make_tensor_value_info(LABELS, onnx.TensorProto.INT64, ["batch"]))


FORM = OnnxForm("logits", describe)
