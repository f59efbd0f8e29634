"""The graph's resizing gives Pillow's very pixels."""

import dataclasses

import numpy as np
import onnx
import pytest
from PIL import Image

from couplformer import onnx_export, onnx_graph, onnx_preprocessing, tiling
from couplformer.preprocessing import Preprocessing

USUAL = Preprocessing((24, 32), (0.4, 0.5, 0.6), (0.2, 0.25, 0.3))
DEEP = {"mean": (0.4,) * 5, "std": (0.2,) * 5, "pixel_range": (-100, 900), "depth": "integer", "bands": 5}
CHANGES = [
    {},
    {"crop_pct": 0.875},
    {"crop_pct": 0.9, "interpolation": "bilinear", "size": (17, 17)},
    {"fit": "squash", "crop_pct": 1.15},
    {"fit": "squash", "mean": (0.4,), "std": (0.2,)},
    {"fit": "pad"},
    {"fit": "whole", "interpolation": "bilinear", "short_side": 9},
    {"fit": "pad", **DEEP},
    {"crop_pct": 0.875, **DEEP},
]
SIZES = [(1, 1), (1, 2), (24, 32), (32, 24), (48, 64), (24, 500), (1, 700), (900, 2), (4001, 41), (701, 1003)]


def session_of(steps, given, results):
    outputs = [onnx.ValueInfoProto(name=f"result{number}") for number in range(results)]
    graph = onnx_graph.graph_of(steps, [given], outputs)
    model = onnx.helper.make_model(graph, ir_version=10, opset_imports=[onnx.helper.make_opsetid("", 20)])
    return onnx_export.open_session(model.SerializeToString())


@pytest.mark.parametrize("changes", CHANGES, ids=str)
def test_the_graph_frames_as_pillow_does(changes):
    preprocessing = dataclasses.replace(USUAL, **changes)
    bands = preprocessing.bands or 3
    dtype = np.float32 if preprocessing.depth else np.uint8

    def steps(pixels):
        framed = onnx_preprocessing.frame(pixels, preprocessing)
        return [framed, onnx_preprocessing.normalised(framed, preprocessing)]

    session = session_of(steps, onnx_graph.tensor_type("pixels", dtype, ["height", "width", bands]), 2)
    random = np.random.default_rng(0)
    for size in [*SIZES, *random.integers(1, 120, (40, 2))]:
        pixels = random.integers(0, 256, (*size, bands)).astype(dtype)
        picture = pixels if preprocessing.depth else Image.fromarray(pixels)
        framed, [normalised] = session.run(None, {"pixels": pixels})
        tolerance = 1e-4 if preprocessing.depth else 0
        np.testing.assert_allclose(framed, preprocessing.frame(picture), rtol=0, atol=tolerance, err_msg=str(size))
        np.testing.assert_allclose(normalised, preprocessing(picture), rtol=0, atol=1e-5)


@pytest.mark.parametrize(("tile", "overlap"), [(64, None), (500, None), (1024, None), (96, 48), (640, 100)])
def test_the_graph_lays_the_same_tiles(tile, overlap):
    given = onnx_graph.tensor_type("length", np.float64, [])
    session = session_of(lambda length: [onnx_preprocessing.spans(length, tile, overlap)], given, 1)
    for length in [1, *range(tile - 2, 4 * tile, 7), tile, tile + 1, 30001]:
        [spans] = session.run(None, {"length": np.array(length, np.float64)})
        assert spans.tolist() == list(map(list, tiling.spans(length, tile, overlap)))
