"""Exporting a detector or a segmenter with the TorchScript tracer.

torchvision's heads and Swin's windows branch on shapes. They have a form without those branches for this tracer, and
none for `torch.export`.
"""

import contextlib
import io
import os
from collections.abc import Iterator
from typing import Any

import onnx
import torch
from timm.layers import RotaryEmbeddingDinoV3
from torch import Tensor, nn

from couplformer import onnx_export, onnx_operators
from couplformer.errors import CouplformerError

TRACED_SIZE = (150, 250)  # needs padding, and leaves no level of the pyramid square or a single cell


class _TraceableRotation(RotaryEmbeddingDinoV3):
    """DINOv3's positions. timm divides by the grid's sides as Python's floats, which a trace keeps as constants."""

    def get_embed(self, shape: Any = None, dtype: Any = None) -> Tensor:
        centres = [2 * (torch.arange(side) + 0.5 + self.grid_offset) / side - 1 for side in shape]
        grid = torch.stack(torch.meshgrid(centres, indexing="ij"), 2).flatten(0, 1)
        return torch.cat(self._get_pos_embed_from_coords(grid), 1)


def traced(
    function: nn.Module, inputs: dict[str, Tensor], outputs: list[str], axes: dict[str, dict[int, str]]
) -> onnx.ModelProto:
    """Trace one call, on a copy of the model. The caller has to check that the trace holds at other sizes."""
    file: Any = io.BytesIO()
    onnx_operators.register()
    for part in function.modules():
        if type(part) is RotaryEmbeddingDinoV3 and (part.normalize_coords, part.grid_indexing) == ("separate", "ij"):
            part.__class__ = _TraceableRotation
    try:
        with onnx_export.quiet(), _without_output(), torch.no_grad():
            torch.onnx.export(
                function,
                tuple(inputs.values()),
                file,
                dynamo=False,
                opset_version=onnx_operators.OPSET,
                input_names=list(inputs),
                output_names=outputs,
                dynamic_axes=axes,
            )
    except RuntimeError as error:
        raise CouplformerError(f"this model cannot be exported to ONNX: {str(error)[:600]}") from error
    return onnx.load_from_string(file.getvalue())


@contextlib.contextmanager
def _without_output() -> Iterator[None]:
    """When the exporter fails, its C++ side prints the whole graph, where a command's JSON belongs."""
    standard_output = 1
    kept = os.dup(standard_output)
    try:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), standard_output)
        yield
    finally:
        os.dup2(kept, standard_output)
        os.close(kept)
