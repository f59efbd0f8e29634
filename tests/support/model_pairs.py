"""A small model beside its plain form in float64, and inputs for both."""

import copy
import shutil

import pytest
import timm
import torch
from hypothesis import strategies as st

from couplformer.backends.cpu import library

needs_kernels = pytest.mark.skipif(
    not (library._has_avx2() and shutil.which("g++")), reason="the kernels need Linux, AVX2 and g++"
)
ARGUMENTS = st.fixed_dictionaries(
    {
        "dim": st.sampled_from([48, 48, 24, 12]),
        "heads": st.sampled_from([1, 2, 3, 6]),
        "attention": st.sampled_from(["coupled", "coupled", "full"]),
        "merge": st.sampled_from(["pool", "concat", "mean"]),
        "scale": st.sampled_from(["length", "paper"]),
        "local": st.booleans(),
        "offset_bias": st.sampled_from([0, 0, 1, 5]),
    }
) | st.fixed_dictionaries(
    {
        "attention": st.just(["coupled", "full"]),
        "value_conv": st.sampled_from([3, 5]),
        "offset_bias": st.sampled_from([1, 7]),
        "merge": st.sampled_from(["concat", "mean"]),
        "dim": st.sampled_from([24, 48, 120]),
    }
)
SHAPES = st.tuples(st.integers(1, 3), st.integers(1, 60), st.integers(1, 60))


def pair(**arguments):
    """A model with weights large enough for errors to show, and its plain float64 twin."""
    torch.manual_seed(0)
    model = timm.create_model("couplformer_micro", **{"dim": 48, "depths": [1, 1], "heads": 3} | arguments)
    for parameter in model.parameters():
        parameter.data += 0.08 * torch.randn_like(parameter)
    oracle = copy.deepcopy(model).double()
    oracle.set_implementation("plain")
    return model, oracle


def inputs(shape, padded):
    batch, height, width = shape
    sizes = [(max(1, height - 5 * n), max(1, width // (n + 1))) for n in range(batch)]
    return torch.randn(batch, 3, height, width), sizes if padded else None
