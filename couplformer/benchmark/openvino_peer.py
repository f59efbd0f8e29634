"""OpenVINO as a peer, at its best. It is optional, and nothing but the benchmark uses it."""

import contextlib
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from couplformer.benchmark import timing
from couplformer.errors import CouplformerError

PACKAGES = {"openvino": ("openvino",), "openvino-int8": ("openvino", "nncf", "tabulate")}  # by mode
INSTALL = "pip install --no-deps openvino nncf tabulate"  # their dependencies include openvino-telemetry
CALIBRATION_IMAGES = 4  # their number changes the scales, and not the speed
LARGEST_ERROR = {"openvino": 1e-4, "openvino-int8": 0.25}  # of the outputs, as a share of their size


def is_missing(mode: str) -> bool:
    """Whether this is a mode of OpenVINO's whose packages are not installed."""
    return not all(map(importlib.util.find_spec, PACKAGES.get(mode, ())))


def _openvino() -> Any:
    # Where it can import this package, importing OpenVINO or NNCF sends a usage report.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    import openvino

    return openvino


def convert(model: nn.Module, shape: tuple[int, ...], file: Path, onnx_file: Path | None) -> None:
    """Write a model of (channels, H, W) images in float32, and beside it an image and PyTorch's output for that.

    OpenVINO traces the model itself, unless it is given an ONNX file.
    """
    from couplformer.onnx_export import quiet

    openvino, images = _openvino(), torch.randn(2, *shape)
    source, example = (model, images) if onnx_file is None else (onnx_file, None)
    with torch.no_grad(), quiet():
        np.savez(file.with_name("example"), image=images[:1], output=model(images[:1]))
        converted = openvino.convert_model(source, example_input=example, input=[-1, *shape])
    openvino.save_model(converted, file, compress_to_fp16=False)


def quantise(source: Path, file: Path) -> None:
    """Put weights and activations in int8, with NNCF's defaults. Its setting for transformers is slower on Swin-T."""
    openvino = _openvino()
    import nncf

    model = openvino.Core().read_model(source)
    shape = np.load(source.with_name("example.npz"))["image"].shape
    images = nncf.Dataset([torch.randn(shape).numpy() for _ in range(CALIBRATION_IMAGES)])
    with contextlib.redirect_stdout(sys.stderr):  # its progress bars would land in a command's JSON
        quantised = nncf.quantize(model, images, subset_size=CALIBRATION_IMAGES)
    openvino.save_model(quantised, file, compress_to_fp16=False)


def fastest_call(file: Path, mode: str, batch: int) -> Callable[[], object]:
    """Take the faster way through a batch: one request on all threads, or a request for each image, side by side."""
    example = np.load(file.with_name("example.npz"))
    calls: list[Any] = [_call(file, mode, example["image"].repeat(batch, 0), count) for count in {1, batch}]
    for call in calls:
        output, expected = np.concatenate(call()), example["output"].repeat(batch, 0)
        error = np.linalg.norm(output - expected) / np.linalg.norm(expected)
        if not error <= LARGEST_ERROR[mode]:
            raise CouplformerError(f"OpenVINO's output differs from PyTorch's by {error:.2g} of its size")
    if len(calls) == 1:
        return calls[0]
    rounds: list[Any] = timing.time_in_turn(calls, 2, torch.device("cpu"))
    return calls[np.argmin([min(map(min, turns)) for turns in rounds])]


def _call(file: Path, mode: str, images: np.ndarray, count: int) -> Callable[[], list[np.ndarray]]:
    """Compile the model for the batch in `count` requests, with every size fixed."""
    core = _openvino().Core()
    pieces = np.split(images, count)
    model = core.read_model(file)
    model.reshape(list(pieces[0].shape))
    threads = torch.get_num_threads()
    settings: dict[str, Any] = {"INFERENCE_NUM_THREADS": threads, "NUM_STREAMS": min(count, threads)}
    if mode == "openvino":  # by default it computes in bf16 where the processor has that
        settings["INFERENCE_PRECISION_HINT"] = "f32"
    compiled = core.compile_model(model, "CPU", settings)
    if count == 1:
        return lambda: [compiled(images)[0]]
    requests = [compiled.create_infer_request() for _ in pieces]

    def side_by_side() -> list[np.ndarray]:
        for request, piece in zip(requests, pieces, strict=True):
            request.start_async(piece, share_inputs=True)
        for request in requests:
            request.wait()
        return [request.get_output_tensor().data for request in requests]

    return side_by_side
