"""A multi-label model as an ONNX file."""

import numpy as np
import onnx
from onnxruntime import InferenceSession

from couplformer import onnx_pixels
from couplformer.onnx_export import LABELS, OUTPUT, OnnxForm, set_metadata
from couplformer.onnx_graph import Value, descending, op
from couplformer.prediction.predictor import Predictor
from couplformer.preprocessing import Picture
from couplformer.saved import ModelConfig, margin_of


def describe(exported: onnx.ModelProto, config: ModelConfig) -> None:
    """Add the metadata, and a second output that says for each label whether the image has it."""
    set_metadata(exported, config, thresholds=config.thresholds)
    graph = exported.graph
    margins = np.array(list(map(margin_of, config.thresholds or ())), np.float32)
    graph.initializer.append(onnx.numpy_helper.from_array(margins, "threshold_offsets"))
    graph.node.append(onnx.helper.make_node("Greater", [OUTPUT, "threshold_offsets"], [LABELS]))
    graph.output.append(onnx.helper.make_tensor_value_info(LABELS, onnx.TensorProto.BOOL, ["batch", len(margins)]))


class _FromPixels(onnx_pixels.PixelForm):
    def outputs(self, config: ModelConfig, network: onnx.GraphProto) -> onnx_pixels.Outputs:
        return {LABELS: (str, ["given"]), "scores": (np.float32, [len(config.classes)])}

    def answer(self, config: ModelConfig, network: onnx.GraphProto, pixels: Value, *_: Value) -> list[Value]:
        logits, is_given = onnx_pixels.whole_image_outputs(config, network, pixels)
        scores = op.Sigmoid(logits)
        order = descending(scores)
        return [onnx_pixels.class_names(config, order.where(is_given[order])), scores]

    def difference(self, session: InferenceSession, predictor: Predictor, picture: Picture) -> float:
        labels, scores = onnx_pixels.run(session, picture)
        answer = predictor(picture)
        if set(labels) != set(answer.labels):  # rounding may swap two that are nearly as likely
            return 1.0
        return float(np.abs(scores - list(answer.scores.values())).max())


FORM = OnnxForm("logits", describe, pixels=_FromPixels())
