"""ONNX forms of the operators that PyTorch's TorchScript exporter lacks or gets wrong."""

from typing import Any

import torch

OPSET = 20


def register() -> None:
    """Teach them to the exporter. Each function takes the graph and then the operator's own arguments."""
    torch.onnx.register_custom_op_symbolic("aten::mT", _swap_last_axes, OPSET)
    torch.onnx.register_custom_op_symbolic("aten::unflatten", _unflatten, OPSET)
    torch.onnx.register_custom_op_symbolic("aten::_upsample_bicubic2d_aa", _smooth_bicubic, OPSET)
    torch.onnx.register_custom_op_symbolic("aten::repeat_interleave", _repeat_each, OPSET)


def _swap_last_axes(graph: Any, x: Any) -> Any:
    rank = x.type().dim()
    return graph.op("Transpose", x, perm_i=[*range(rank - 2), rank - 1, rank - 2])


def _unflatten(graph: Any, x: Any, axis: Any, sizes: Any) -> Any:
    """The exporter's own form loses track of the other axes, and then takes their traced lengths for constants."""
    rank = x.type().dim()
    axis = int(axis.node().t("value")) % rank
    shape = graph.op("Shape", x)
    parts = [graph.op("Gather", shape, graph.op("Constant", value_t=torch.tensor([n]))) for n in range(rank)]
    parts[axis] = sizes
    return graph.op("Reshape", x, graph.op("Concat", *parts, axis_i=0))


def _repeat_each(graph: Any, x: Any, repeats: Any, axis: Any, *_: Any) -> Any:
    """For one number of repeats, as in rotary positions. The exporter's own form changes every -1 in the graph."""
    zero, one = (graph.op("Constant", value_t=torch.tensor(number)) for number in (0, 1))
    length = graph.op("Mul", graph.op("Gather", graph.op("Shape", x), axis), repeats)
    places = graph.op("Div", graph.op("Range", zero, length, one), repeats)
    return graph.op("Gather", x, places, axis_i=int(axis.node().t("value")))


def _smooth_bicubic(graph: Any, x: Any, size: Any, *_: Any) -> Any:
    """timm's ViTs resample their position table in this way."""
    leading = graph.op("Gather", graph.op("Shape", x), graph.op("Constant", value_t=torch.tensor([0, 1])))
    unused = graph.op("Constant", value_t=torch.empty(0))
    shape = graph.op("Concat", leading, size, axis_i=0)
    options = {"mode_s": "cubic", "antialias_i": 1, "cubic_coeff_a_f": -0.5, "exclude_outside_i": 1}
    return graph.op("Resize", x, unused, unused, shape, **options)
