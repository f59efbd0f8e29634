"""ONNX graphs written as Python expressions, for the steps that no tracer follows: those that depend on a size.

`op.Floor(width / 2)` adds two nodes to the graph that is being built, and returns the `Value` that they compute.
Sizes and places are float64 throughout, in which they are exact and divide as Python's numbers do.
"""

import itertools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

_graph: ContextVar[onnx.GraphProto] = ContextVar("graph")
_numbers: ContextVar["itertools.count[int]"] = ContextVar("numbers")
NETWORK = "network/"  # what the names in an inserted graph start with


def _operator(kind: str, is_reflected: bool = False) -> Callable[["Value", Any], "Value"]:
    def apply(self: "Value", other: Any) -> "Value":
        if not isinstance(other, Value):
            other = op.CastLike(np.asarray(other, np.float64), self)
        return getattr(op, kind)(*((other, self) if is_reflected else (self, other)))

    return apply


class Value:
    """A tensor of the graph. Beside it, Python's numbers and NumPy's arrays become constants of its own type."""

    def __init__(self, name: str | None = None) -> None:
        self.name = name or f"step/{next(_numbers.get())}"

    __add__ = __radd__ = _operator("Add")
    __mul__ = __rmul__ = _operator("Mul")
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", is_reflected=True)
    __truediv__, __rtruediv__ = _operator("Div"), _operator("Div", is_reflected=True)
    __lt__, __le__ = _operator("Less"), _operator("LessOrEqual")
    __gt__, __ge__ = _operator("Greater"), _operator("GreaterOrEqual")
    __and__, __or__ = _operator("And"), _operator("Or")
    __matmul__ = _operator("MatMul")
    at_least, at_most = _operator("Max"), _operator("Min")

    def __getitem__(self, places: Any) -> "Value":
        """Take from the first axis."""
        return op.Gather(self, places.to(np.int64) if isinstance(places, Value) else places)

    def to(self, dtype: Any) -> "Value":
        return op.Cast(self, to=_element_type(dtype))

    def length(self, axis: int = 0) -> "Value":
        return op.Shape(self)[axis].to(np.float64)

    def part(self, start: Any, stop: Any, axis: int = 0) -> "Value":
        return op.Slice(self, integers(start), integers(stop), [axis])

    def where(self, is_kept: "Value") -> "Value":
        """Keep some of the rows."""
        return op.Compress(self, is_kept, axis=0)

    def column(self) -> "Value":
        """Add a last axis."""
        return op.Unsqueeze(self, [-1])


class _Operators:
    """Each attribute is the ONNX operator of that name. It takes the inputs, and the attributes by keyword."""

    def __getattr__(self, kind: str) -> Callable[..., Value]:
        return lambda *inputs, **attributes: node(kind, inputs, 1, **attributes)[0]


op = _Operators()


def node(kind: str, inputs: Sequence[Any], outputs: int, **attributes: Any) -> list[Value]:
    """Add an operator that has this many outputs."""
    names = [(one if isinstance(one, Value) else constant(one)).name for one in inputs]
    results = [Value() for _ in range(outputs)]
    _graph.get().node.append(helper.make_node(kind, names, [result.name for result in results], **attributes))
    return results


def constant(content: Any) -> Value:
    return op.Constant(value=onnx.numpy_helper.from_array(np.asarray(content)))


def integers(*scalars: Any) -> Value:
    """Make the vector that ONNX takes as a shape or as bounds."""
    parts = [op.Reshape(one.to(np.int64), [1]) if isinstance(one, Value) else [one] for one in scalars]
    return op.Concat(*parts, axis=0)


def count_to(stop: Value) -> Value:
    return op.Range(0.0, stop, 1.0)


def descending(scores: Value) -> Value:
    """List a vector's places from the largest number to the smallest. Equal ones keep their order."""
    return node("TopK", [scores, op.Shape(scores)], 2)[1]


def tensor_type(name: str, dtype: Any, shape: Sequence[int | str]) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, _element_type(dtype), shape)


def _element_type(dtype: Any) -> int:
    return TensorProto.STRING if dtype is str else helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def graph_of(
    function: Callable[..., Sequence[Value]],
    inputs: Sequence[onnx.ValueInfoProto],
    outputs: Sequence[onnx.ValueInfoProto],
) -> onnx.GraphProto:
    """Build a model's main graph, from a function that takes a `Value` for each input and returns the outputs."""
    _numbers.set(itertools.count())
    graph = _built(function, inputs)
    for result, output in zip(graph.output, outputs, strict=True):
        graph.node.append(helper.make_node("Identity", [result.name], [output.name]))
        result.CopyFrom(output)
    return graph


def _built(function: Callable[..., Sequence[Value]], inputs: Sequence[onnx.ValueInfoProto] = ()) -> onnx.GraphProto:
    graph = helper.make_graph([], Value().name, inputs, [])
    outer = _graph.set(graph)
    try:
        for result in function(*(Value(one.name) for one in inputs)):
            graph.output.add(name=op.Identity(result).name)  # a graph may not return what an outer one computed
    finally:
        _graph.reset(outer)
    return graph


def either(condition: Value, if_true: Callable[[], Value], if_false: Callable[[], Value]) -> Value:
    """Compute only one of two values."""
    return op.If(condition, then_branch=_built(lambda: [if_true()]), else_branch=_built(lambda: [if_false()]))


def stacked(body: Callable[..., Sequence[Value]], *tensors: Value) -> list[Value]:
    """Call `body` on each row of some tensors, which have at least one, and stack each of its results."""
    return _loop(lambda number: body(*(rows[number] for rows in tensors)), tensors[0], [])


def joined(body: Callable[[Value], Sequence[Value]], rows: Value, dtypes: Sequence[Any], axis: int = 0) -> list[Value]:
    """Call `body` on each row of a tensor, and concatenate each of its results, whose lengths may differ."""
    lists = _loop(lambda number, *so_far: list(map(op.SequenceInsert, so_far, body(rows[number]))), rows, dtypes)
    return [op.ConcatFromSequence(one, axis=axis) for one in lists]


def _loop(step: Callable[..., Sequence[Value]], rows: Value, dtypes: Sequence[Any]) -> list[Value]:
    """Take a step for each row. A step gets its number and a list of each type, and returns those lists first."""
    inputs = [tensor_type(Value().name, np.int64, []), tensor_type(Value().name, bool, [])]
    inputs += [helper.make_tensor_sequence_value_info(Value().name, _element_type(one), None) for one in dtypes]
    body = _built(lambda number, goes_on, *lists: [goes_on, *step(number, *lists)], inputs)
    empty = [op.SequenceEmpty(dtype=_element_type(one)) for one in dtypes]
    return node("Loop", [op.Shape(rows)[0], True, *empty], len(body.output) - 1, body=body)


def inserted(network: onnx.GraphProto, *inputs: Value) -> list[Value]:
    """Copy an exported graph in, with its weights, and return its outputs. A file has room for one such copy."""
    network = onnx.compose.add_prefix_graph(network, NETWORK)
    graph = _graph.get()
    names = [one.name for one in network.input]
    for name, value in zip(names, inputs, strict=True):
        graph.node.append(helper.make_node("Identity", [value.name], [name]))
    graph.node.extend(network.node)
    graph.initializer.extend(weights for weights in network.initializer if weights.name not in names)
    return [Value(one.name) for one in network.output]
