"""No Triton kernel strays outside its tensors, races with itself, or leaves a result unwritten."""

import pytest
import timm
import torch
from sanitizer import kernel_names, sanitized

from couplformer.backends.triton import launching

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(not triton.knobs.runtime.interpret, reason="it watches Triton's interpreter")
OPTIONS = {"offset_bias": 2, "attn_drop_rate": 0.2, "drop_path_rate": 0.3}
# The model's arguments, its grid, and whether the second image is smaller. No size is a multiple of a tile's.
CASES = [
    ({"merge": "pool", "depths": [1, 1]}, (5, 7), False),
    ({"merge": "pool", **OPTIONS}, (2, 67), True),
    ({"merge": "concat", "value_conv": 3, **OPTIONS}, (67, 2), True),
    ({"merge": "mean", "dim": 136, **OPTIONS}, (3, 35), True),
    ({"merge": "mean", "dim": 264}, (1, 1), False),
    ({"attention": "full", "offset_bias": 2}, (9, 11), True),
]


@pytest.fixture
def _nan_in_new_tensors():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def test_every_kernel_is_clean(_nan_in_new_tensors):
    with sanitized() as findings:
        for arguments, (height, width), is_padded in CASES:
            usual = {"dim": 12, "depths": 1, "heads": 2, "patch_size": 1, "mlp_ratio": 1.25}
            model = timm.create_model("couplformer_micro", **usual | arguments)
            model.set_implementation("triton")
            sizes = [(height, width), (height // 2, width // 2)] if is_padded else None
            with torch.autocast("cpu", torch.float16):
                model(torch.randn(2, 3, height, width), sizes).sum().backward()
            assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
    assert findings.kernels == kernel_names()
    # Each launch of `correlate` writes one of a head's two maps.
    assert findings.faults == {("mix.correlate", "leaves a part of a result unwritten")}


@pytest.mark.parametrize(
    ("programs", "rows_read", "rows_written", "in_place", "fault"),
    [
        (3, 5, 6, False, "reads outside its tensors"),
        (3, 6, 5, False, "writes outside its tensors"),
        (2, 6, 6, False, "leaves a part of a result unwritten"),
        (3, 6, 6, True, "reads a number that it writes"),
    ],
)
def test_a_planted_fault_is_found(programs, rows_read, rows_written, in_place, fault):
    x, gain = torch.randn(6, 8), torch.ones(8)
    normed = x if in_place else torch.empty(6, 8)
    tensors = x[:rows_read], None, None, None, gain, gain, None, normed[:rows_written]
    tiles = {"WIDTH": 8, "ROWS": 2, "PADDED": 8, "WINDOWS": False}
    with sanitized() as findings:
        launching.launch("pointwise.add_norm", programs, tensors, (6, 2, 3, 1.0, 1e-5), **tiles)
    assert findings.faults == {("pointwise.add_norm", fault)}
