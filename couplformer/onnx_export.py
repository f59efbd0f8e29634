"""ONNX files with dynamic batch, height and width, which carry their preprocessing and class names."""

import contextlib
import copy
import json
import logging
import tempfile
import warnings
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from torch import nn

from couplformer.errors import CouplformerError
from couplformer.inference import detached_copy
from couplformer.models import Couplformer
from couplformer.saved import ModelConfig

FORMAT_VERSION = 1
INPUT, OUTPUT, LABELS = "images", "logits", "labels"
TOLERANCE = 1e-4  # of the logits, or of their size where that is above 1

Shape = tuple[int, int, int]  # batch, height, width


def to_onnx(model: nn.Module, size: tuple[int, int], channels: int = 3) -> onnx.ModelProto:
    """`model` takes normalised (B, channels, H, W) images. Those of timm's that are built for one size keep it."""
    model = detached_copy(model).cpu().eval()
    axes = {0: "batch"}
    if takes_any_size(model):
        axes |= {2: "height", 3: "width"}
        if isinstance(model, Couplformer):  # the tracer would take a grid of one cell, or a square one, for a constant
            stride = model.patch_size << (len(model.stages) - 1)
            size = (3 * stride + 1, 5 * stride + 1)
    if isinstance(model, Couplformer):
        model.set_implementation("plain")
    try:
        with _quiet(), torch.no_grad():
            example = torch.zeros(2, channels, *size)
            program = torch.onnx.export(
                model, (example,), input_names=[INPUT], output_names=[OUTPUT], dynamic_shapes=(axes,), verbose=False
            )
    except torch.onnx.OnnxExporterError as error:
        raise CouplformerError(
            f"this model cannot be exported to ONNX: {str(error.__cause__ or error)[:600]}"
        ) from error
    assert program is not None
    exported = program.model_proto
    for node in exported.graph.node:
        del node.metadata_props[:]  # stack traces, with this machine's paths
    return exported


def takes_any_size(model: nn.Module) -> bool:
    return not getattr(model, "pretrained_cfg", {}).get("fixed_input_size", False)


def describe(exported: onnx.ModelProto, config: ModelConfig) -> None:
    """Add the metadata, and a second output with each image's label, so that no caller can forget the threshold."""
    facts = {"format_version": FORMAT_VERSION, "preprocessing": asdict(config.preprocessing), "classes": config.classes}
    facts["threshold"] = config.threshold
    onnx.helper.set_model_props(exported, {key: json.dumps(value) for key, value in facts.items()})
    graph, make = exported.graph, onnx.helper
    graph.initializer.append(onnx.numpy_helper.from_array(np.array(config.offsets, np.float32), "threshold_offsets"))
    graph.node.append(make.make_node("Sub", [OUTPUT, "threshold_offsets"], ["offset_logits"]))
    graph.node.append(make.make_node("ArgMax", ["offset_logits"], [LABELS], axis=1, keepdims=0))
    graph.output.append(make.make_tensor_value_info(LABELS, onnx.TensorProto.INT64, ["batch"]))


def quantised(exported: onnx.ModelProto) -> onnx.ModelProto:
    """Linear layers in int8, with activations scaled as they come. Attention scores and norms stay float32."""
    from onnxruntime.quantization import quantize_dynamic

    exported = copy.deepcopy(exported)
    del exported.graph.value_info[:]  # the quantiser transposes weights without updating their recorded shapes
    with tempfile.TemporaryDirectory() as scratch, _quiet():
        file = Path(scratch) / "int8.onnx"
        # Without VNNI, full 8-bit weights would overflow the processor's 16-bit partial sums.
        quantize_dynamic(exported, file, op_types_to_quantize=["MatMul"], per_channel=True, reduce_range=True)
        return onnx.load(file)


def open_session(model: bytes | Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or idle threads slow down what runs next
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


class OnnxModel(nn.Module):
    """An exported file behind a model's interface, to score it."""

    def __init__(self, content: bytes, config: ModelConfig) -> None:
        super().__init__()
        self.session, self.config = open_session(content), config

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(self.session.run(None, {INPUT: images.contiguous().numpy()})[0])


def differences(exported: onnx.ModelProto, model: nn.Module, size: tuple[int, int]) -> dict[Shape, float]:
    """How far ONNX Runtime's logits are from the model's, at batch and image sizes other than the traced ones."""
    height, width = size
    shapes = [(1, height, width), (3, height, width)]
    if takes_any_size(model):
        shapes += [(1, height + 37, width + 10), (3, max(height // 2, min(height, 32)) + 1, width + 3)]
    session, generator, found = open_session(exported.SerializeToString()), torch.Generator().manual_seed(0), {}
    for shape in shapes:
        images = torch.randn(shape[0], session.get_inputs()[0].shape[1], *shape[1:], generator=generator)
        with torch.no_grad():
            expected = model(images).numpy()
        try:
            logits = session.run(None, {INPUT: images.numpy()})[0]
        except Exception as error:  # ONNX Runtime's errors share no base class
            raise CouplformerError(f"the exported model fails on a batch of {shape}: {error}") from error
        found[shape] = float(np.abs(logits - expected).max() / max(1, np.abs(expected).max()))
    return found


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
