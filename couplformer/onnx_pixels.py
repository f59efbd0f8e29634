"""ONNX files that take an image's pixels at any size, and give the answer that `Predictor` gives."""

import inspect
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import onnx
from onnxruntime import InferenceSession
from PIL import Image
from torch import nn

from couplformer import onnx_export, onnx_graph, onnx_preprocessing
from couplformer.onnx_export import Shape
from couplformer.onnx_graph import Value, constant, either, op
from couplformer.prediction.predictor import Predictor
from couplformer.preprocessing import Picture, Preprocessing
from couplformer.saved import ModelConfig, config_of

PIXELS = "pixels"
Outputs = dict[str, tuple[Any, list[int | str]]]  # each one's type and shape


class PixelForm(ABC):
    """The steps that a task puts around its exported network."""

    options: tuple[str, ...] = ()  # those of `Predictor` that are further inputs, which a caller may leave out

    @abstractmethod
    def outputs(self, config: ModelConfig, network: onnx.GraphProto) -> Outputs:
        """Describe what `answer` returns."""

    @abstractmethod
    def answer(self, config: ModelConfig, network: onnx.GraphProto, pixels: Value, /, *options: Value) -> list[Value]:
        """Add the steps from the pixels to the outputs."""

    @abstractmethod
    def difference(self, session: InferenceSession, predictor: Predictor, picture: Picture) -> float:
        """Measure how far the file's answer is from the predictor's."""

    def checked_sizes(self, config: ModelConfig) -> list[tuple[int, int]]:
        """List heights and widths that between them take every branch of the steps."""
        height, width = config.preprocessing.size
        return [
            (height, width),
            (1, 1),
            (7, 13),
            (5 * height + 3, width + 1),
            (2 * height + 1, 3 * width + 2),
            (3, 401),
        ]

    def predictor(self, model: nn.Module) -> Predictor:
        return Predictor(model, device="cpu", top=len(config_of(model).classes))


def around(network: onnx.ModelProto, form: PixelForm, config: ModelConfig) -> onnx.ModelProto:
    """Put a task's steps around a network that its `OnnxForm` has described. The metadata stays."""
    preprocessing = config.preprocessing
    shape: list[int | str] = ["height", "width", onnx_preprocessing.bands_of(preprocessing)]
    inputs = [onnx_graph.tensor_type(PIXELS, np.float32 if preprocessing.depth else np.uint8, shape)]
    optional = onnx.helper.make_optional_type_proto(onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, []))
    inputs += [onnx.helper.make_value_info(name, optional) for name in form.options]
    outputs = [onnx_graph.tensor_type(name, *kind) for name, kind in form.outputs(config, network.graph).items()]

    def answer(pixels: Value, *options: Value) -> list[Value]:
        return form.answer(config, network.graph, pixels, *map(_or_default, options))

    graph = onnx_graph.graph_of(answer, inputs, outputs)
    exported = onnx.helper.make_model(
        graph, ir_version=network.ir_version, opset_imports=network.opset_import, functions=network.functions
    )
    exported.metadata_props.extend(network.metadata_props)
    return exported


def _or_default(option: Value) -> Value:
    """An input with a stored value could be left out too, but ONNX Runtime would warn of it at each start."""
    default = np.float32(inspect.signature(Predictor).parameters[option.name].default)
    return either(op.OptionalHasElement(option), lambda: op.OptionalGetElement(option), lambda: constant(default))


def whole_image_outputs(config: ModelConfig, network: onnx.GraphProto, pixels: Value) -> list[Value]:
    """Run a plain timm model on the framed picture, and return its outputs without the batch's axis."""
    framed = onnx_preprocessing.frame(pixels, config.preprocessing)
    outputs = onnx_graph.inserted(network, onnx_preprocessing.normalised(framed, config.preprocessing))
    return [output[0] for output in outputs]


def class_names(config: ModelConfig, labels: Value) -> Value:
    return op.Gather(np.array(config.classes, object), labels)


def run(session: InferenceSession, picture: Picture, **options: float) -> list[Any]:
    inputs = {name: np.array(value, np.float32) for name, value in options.items()}
    pixels = np.asarray(picture) if isinstance(picture, Image.Image) else picture.astype(np.float32)
    return onnx_export.run(session, {PIXELS: pixels} | inputs)


def differences(content: bytes, form: PixelForm, model: nn.Module) -> dict[Shape, float]:
    """Measure how far the file's answers are from `Predictor`'s, on made-up pictures of many sizes."""
    session = onnx_export.open_session(content)
    predictor = form.predictor(model)
    return {
        (1, height, width): form.difference(session, predictor, _picture(predictor.config.preprocessing, height, width))
        for height, width in form.checked_sizes(predictor.config)
    }


def _picture(preprocessing: Preprocessing, height: int, width: int) -> Picture:
    """Make blotches under noise. Noise alone would shrink to a flat grey, however wrongly it was framed."""
    random = np.random.default_rng([height, width])
    bands = onnx_preprocessing.bands_of(preprocessing)
    blotches = random.integers(0, 192, (9, 9, bands), np.uint8)
    pixels = blotches[np.arange(height) * 9 // height][:, np.arange(width) * 9 // width]
    pixels += random.integers(0, 64, pixels.shape, np.uint8)
    if not preprocessing.depth:
        return Image.fromarray(pixels)
    black, white = preprocessing.pixel_range or (0, 255)
    dtype = {"8-bit": np.uint8, "integer": np.int32, "float": np.float32}[preprocessing.depth]
    return (black + (white - black) / 255 * pixels).astype(dtype)
