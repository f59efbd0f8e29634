"""ONNX files with dynamic batch, height and width, which carry their preprocessing and class names."""

import contextlib
import copy
import json
import logging
import tempfile
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import onnx
import onnxruntime
import torch
from torch import nn

from couplformer import onnx_blocks
from couplformer.errors import CouplformerError
from couplformer.inference import detached_copy
from couplformer.models import Couplformer
from couplformer.saved import ModelConfig

if TYPE_CHECKING:
    from couplformer.onnx_pixels import PixelForm

FORMAT_VERSION = 1
INPUT = "images"
OUTPUT = "logits"
LABELS = "labels"
TOLERANCE = 1e-4  # of the logits, or of their size where that is above 1

Shape = tuple[int, int, int]  # batch, height, width


def to_onnx(model: nn.Module, size: tuple[int, int], channels: int = 3) -> onnx.ModelProto:
    """Trace a model of normalised (B, channels, H, W) images. Those of timm's that are built for one size keep it."""
    model = traceable_copy(model)
    if type(model) is Couplformer:  # a model around one might give it padded batches
        onnx_blocks.rearrange(model)
    axes = {0: "batch"}
    if takes_any_size(model):
        axes |= {2: "height", 3: "width"}
        if isinstance(model, Couplformer):  # the tracer would take a grid of one cell, or a square one, for a constant
            stride = model.patch_size << (len(model.stages) - 1)
            size = (3 * stride + 1, 5 * stride + 1)
    try:
        with quiet(), torch.no_grad():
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


def traceable_copy(model: nn.Module) -> nn.Module:
    """Copy a model to the CPU, with every Couplformer in it set to use only PyTorch's own operators."""
    model = detached_copy(model).cpu().eval()
    for part in model.modules():
        if isinstance(part, Couplformer):
            part.set_implementation("plain")
    return model


def takes_any_size(model: nn.Module) -> bool:
    return not getattr(model, "pretrained_cfg", {}).get("fixed_input_size", False)


def set_metadata(exported: onnx.ModelProto, config: ModelConfig, **more: object) -> None:
    """Store the preprocessing, the classes and `more` in the file, each as JSON."""
    facts = {
        "format_version": FORMAT_VERSION,
        "preprocessing": config.preprocessing.as_dict(),
        "classes": config.classes,
    }
    onnx.helper.set_model_props(exported, {key: json.dumps(value) for key, value in (facts | more).items()})


def quantised(exported: onnx.ModelProto) -> onnx.ModelProto:
    """Put the linear layers in int8, with activations scaled as they come. Attention scores and norms stay float32."""
    from onnxruntime.quantization import quantize_dynamic

    exported = copy.deepcopy(exported)
    del exported.graph.value_info[:]  # the quantiser transposes weights without updating their recorded shapes
    with tempfile.TemporaryDirectory() as scratch, quiet():
        file = Path(scratch) / "int8.onnx"
        # Without VNNI, full 8-bit weights would overflow the processor's 16-bit partial sums.
        quantize_dynamic(exported, file, op_types_to_quantize=["MatMul"], per_channel=True, reduce_range=True)
        return onnx.load(file)


def open_session(model: bytes | Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 4  # errors are raised, and need not be printed too
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or idle threads slow down what runs next
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def run(session: onnxruntime.InferenceSession, inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
    try:
        return session.run(None, inputs)
    except Exception as error:  # ONNX Runtime's errors share no base class
        shape = next(iter(inputs.values())).shape
        raise CouplformerError(f"the exported model fails on an input of {shape}: {error}") from error


class OnnxModel(nn.Module):
    """An exported file behind a model's interface, to score it."""

    def __init__(self, content: bytes, config: ModelConfig) -> None:
        super().__init__()
        self.session = open_session(content)
        self.config = config

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(self.session.run(None, {INPUT: images.contiguous().numpy()})[0])


def differences(exported: onnx.ModelProto, model: nn.Module, size: tuple[int, int]) -> dict[Shape, float]:
    """Measure how far ONNX Runtime's logits are from the model's, at batch and image sizes that were not traced."""
    height, width = size
    shapes = [(1, height, width), (3, height, width)]
    if takes_any_size(model):
        shapes += [(1, height + 37, width + 10), (3, max(height // 2, min(height, 32)) + 1, width + 3)]
    session = open_session(exported.SerializeToString())
    generator = torch.Generator().manual_seed(0)
    found = {}
    for shape in shapes:
        images = torch.randn(shape[0], session.get_inputs()[0].shape[1], *shape[1:], generator=generator)
        with torch.no_grad():
            expected = model(images).numpy()
        logits = run(session, {INPUT: images.numpy()})[0]
        found[shape] = float(np.abs(logits - expected).max() / max(1, np.abs(expected).max()))
    return found


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Hide the exporters' warnings, which speak of their own insides."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


@dataclass(frozen=True)
class OnnxForm:
    """How a task's models become ONNX files. The defaults are for a plain timm model."""

    outputs: str = "outputs"  # what the file returns, for messages
    describe: Callable[[onnx.ModelProto, ModelConfig], None] = set_metadata  # and adds the outputs that decide
    trace: Callable[[nn.Module, tuple[int, int], int], onnx.ModelProto] = to_onnx  # takes a size and the channels
    differences: Callable[[onnx.ModelProto, nn.Module, tuple[int, int]], dict[Shape, float]] = differences
    tolerance: float = TOLERANCE  # of `differences`, before quantising
    as_model: Callable[[bytes, ModelConfig], nn.Module] = OnnxModel  # wraps the file so that it can be scored
    pixels: "PixelForm | None" = None  # the steps from an image's pixels to its answer


OUTPUTS = OnnxForm()
