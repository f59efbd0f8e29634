"""A classifier as an ONNX file."""

import numpy as np
import onnx
from onnxruntime import InferenceSession

from couplformer import onnx_pixels
from couplformer.onnx_export import LABELS, OUTPUT, OnnxForm, set_metadata
from couplformer.onnx_graph import Value, op
from couplformer.prediction.predictor import Predictor
from couplformer.preprocessing import Picture
from couplformer.saved import ModelConfig


def describe(exported: onnx.ModelProto, config: ModelConfig) -> None:
    """Add the metadata, and a second output with each image's label, so that no caller can forget the threshold."""
    set_metadata(exported, config, threshold=config.threshold, negative_class=config.negative_class)
    graph = exported.graph
    graph.initializer.append(onnx.numpy_helper.from_array(np.array(config.offsets, np.float32), "threshold_offsets"))
    graph.node.append(onnx.helper.make_node("Sub", [OUTPUT, "threshold_offsets"], ["offset_logits"]))
    graph.node.append(onnx.helper.make_node("ArgMax", ["offset_logits"], [LABELS], axis=1, keepdims=0))
    graph.output.append(onnx.helper.make_tensor_value_info(LABELS, onnx.TensorProto.INT64, ["batch"]))


class _FromPixels(onnx_pixels.PixelForm):
    def outputs(self, config: ModelConfig, network: onnx.GraphProto) -> onnx_pixels.Outputs:
        return {"label": (str, []), "score": (np.float32, []), "scores": (np.float32, [len(config.classes)])}

    def answer(self, config: ModelConfig, network: onnx.GraphProto, pixels: Value, *_: Value) -> list[Value]:
        logits, label = onnx_pixels.whole_image_outputs(config, network, pixels)
        scores = op.Softmax(logits)
        return [onnx_pixels.class_names(config, label), scores[label], scores]

    def difference(self, session: InferenceSession, predictor: Predictor, picture: Picture) -> float:
        label, score, scores = onnx_pixels.run(session, picture)
        answer = predictor(picture)
        if label != answer.label:
            return 1.0
        expected = [answer.score, *(one.score for one in answer.top)]
        return float(np.abs(np.array([score, *sorted(scores, reverse=True)]) - expected).max())


FORM = OnnxForm("logits", describe, pixels=_FromPixels())
