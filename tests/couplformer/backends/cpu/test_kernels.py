"""The CPU kernels: how they are built, and each product against PyTorch's."""

import functools
import itertools
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from model_pairs import needs_kernels, pair

from couplformer import optimize_for_inference
from couplformer.backends.cpu import library, operators
from couplformer.backends.cpu.packed import PackedLinear


@needs_kernels
def test_the_kernels_build_and_are_what_runs(monkeypatch):
    called, call = set(), operators.call
    monkeypatch.setattr(operators, "call", lambda name, *arguments: called.add(name) or call(name, *arguments))
    monkeypatch.setattr("couplformer.backends.cpu.autograd.HAS_AVX512", False)
    pair()[0](torch.randn(1, 3, 16, 16)).sum().backward()
    assert called == {
        "changing_linear",
        "parameter_gradients",
        "norm",
        "norm_backward",
        "activate",
        "activate_backward",
        "pool",
        "pool_backward",
        "mix",
        "correlate",
    }


@pytest.mark.parametrize("has_avx512", [False, True])
def test_large_products_give_the_same_gradients_on_our_kernel_and_on_onednn(has_avx512, monkeypatch):
    monkeypatch.setattr("couplformer.backends.cpu.autograd.HAS_AVX512", has_avx512)
    monkeypatch.setattr("couplformer.backends.cpu.PIECE_BYTES", 1)  # the first MLP then runs in three pieces
    monkeypatch.setattr("couplformer.backends.cpu.FEWEST_CELLS", 700)
    (model, oracle), images = pair(), torch.randn(9, 3, 64, 64)
    ours, expected = (
        torch.autograd.grad(each(x).sin().sum(), list(each.parameters()))
        for each, x in ((model, images), (oracle, images.double()))
    )
    for one, other in zip(ours, expected, strict=True):
        assert (one - other).norm() <= 1e-3 * max(1, other.norm())


@needs_kernels
@settings(max_examples=60)
@given(
    st.integers(1, 230),
    st.sampled_from([16, 48, 1040]),
    st.sampled_from([16, 112, 208]),
    st.tuples(*[st.booleans()] * 4),
)
def test_a_packed_layer_equals_pytorchs(rows, depth, width, switches):
    normed, gelu, added, int8 = switches
    torch.manual_seed(rows)
    linear, norm = torch.nn.Linear(depth, width), torch.nn.LayerNorm(depth)
    torch.nn.init.uniform_(norm.weight), torch.nn.init.uniform_(norm.bias)
    x, residual = torch.randn(rows, depth) + 1, torch.randn(rows, width) if added else None
    expected = linear(norm(x) if normed else x)
    expected = (F.gelu(expected) if gelu else expected) + (residual if added else 0)
    ours = PackedLinear(linear, norm if normed else None, int8, gelu)(x, residual)
    torch.testing.assert_close(ours, expected, rtol=0, atol=0.05 if int8 else 1e-5)


@needs_kernels
@given(st.integers(1, 900), st.integers(1, 30), st.integers(1, 55), st.integers(1, 5))
def test_trainings_products_equal_pytorchs_on_any_number_of_threads(rows, depth, width, threads):
    torch.manual_seed(rows)
    x, grad = torch.randn(rows, 16 * depth), torch.randn(rows, 16 * width)
    weight, bias = torch.randn(16 * width, 16 * depth), torch.randn(16 * width)
    with mock.patch("torch.get_num_threads", return_value=threads):
        ours = [operators.linear(x, weight, bias), operators.linear(grad, weight.T, None)]
        ours += operators.parameter_gradients(grad, x)
    expected = [F.linear(x, weight, bias), grad @ weight, grad.T @ x, grad.sum(0)]
    torch.testing.assert_close(ours, expected, rtol=0, atol=1e-3)


@needs_kernels
@given(st.integers(1, 200), st.integers(1, 9), st.integers(1, 11))
def test_a_bf16_layer_rounds_both_factors_and_nothing_else(rows, depth, width):
    torch.manual_seed(rows)
    linear, x = torch.nn.Linear(16 * depth, 16 * width), torch.randn(rows, 16 * depth)
    expected = F.linear(x.bfloat16().float(), linear.weight.bfloat16().float(), linear.bias)
    torch.testing.assert_close(PackedLinear(linear, bf16=True)(x), expected, rtol=0, atol=1e-5)


@needs_kernels
@given(st.integers(1, 400), st.integers(1, 9), st.integers(1, 15))
def test_a_bf16_layer_fuses_its_neighbours_and_a_nan_stays_in_its_row(rows, depth, width):
    torch.manual_seed(rows)
    linear, norm = torch.nn.Linear(16 * depth, 16 * width), torch.nn.LayerNorm(16 * depth)
    x, residual = 3 * torch.randn(rows, 16 * depth) + 1, torch.randn(rows, 16 * width)
    x[rows // 2, 0] = torch.nan
    found = PackedLinear(linear, norm, gelu=True, bf16=True)(x, residual)
    torch.testing.assert_close(found, F.gelu(linear(norm(x))) + residual, rtol=0, atol=0.02, equal_nan=True)


@needs_kernels
def test_the_products_compile_for_a_processor_with_bf16():
    flags = [*library.FLAGS, *library.WIDE_FLAGS, *library.BF16_FLAGS, *library.AMX_FLAGS]
    command = ["g++", *flags, "-S", *library.AS_ONE_UNIT, "-o", "-"]
    assembly = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "vdpbf16ps" in assembly.stdout and "tdpbf16ps" in assembly.stdout
    assert library._assembles(assembly.stdout) == library._assembles("tilerelease\n")
    assert library._assembles("nop\n") and not library._assembles("no_such_instruction\n")


@needs_kernels
def test_the_kernels_are_built_with_amx_exactly_where_it_can_run():
    tilerelease = bytes.fromhex("c4e27849c0")
    has_amx = torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.cpu.get_capabilities().get("amx_bf16")
    built = Path(library._library()._name).read_bytes()
    assert (tilerelease in built) == bool(has_amx and library._assembles("tilerelease\n"))


@needs_kernels
def test_gelu_is_the_exact_one_and_nan_stays_nan():
    x = torch.cat([torch.linspace(-12, 12, 79_996), torch.tensor([-1e4, 1e4, 0, 1e-30])])
    exact, slope = x.double().requires_grad_(), torch.ones_like(x)
    torch.testing.assert_close(operators.gelu_backward(x, slope), F.gelu(exact).float(), rtol=3e-7, atol=5e-7)
    torch.testing.assert_close(slope, torch.autograd.grad(F.gelu(exact).sum(), exact)[0].float(), rtol=0, atol=1e-6)
    model, images = pair()[0], torch.full((1, 3, 8, 8), torch.nan)
    model(images).sum().backward()
    assert all(form(images).isnan().all() for form in (model, optimize_for_inference(model, int8=True)))


@needs_kernels
def test_without_a_compiler_the_model_warns_and_runs(tmp_path):
    code = (
        "import timm, torch, couplformer; print(timm.create_model('couplformer_micro')(torch.ones(1, 3, 8, 8)).shape)"
    )
    bare = os.environ | {"PATH": str(tmp_path), "COUPLFORMER_CACHE": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", code], env=bare, capture_output=True, text=True, check=True)
    assert "[1, 10]" in done.stdout and "could not be built" in done.stderr


@pytest.mark.skipif(library._flags() == library.FLAGS or not shutil.which("g++"), reason="needs AVX-512 and g++")
def test_avx2_and_avx512_products_agree_bit_for_bit(monkeypatch):
    torch.manual_seed(0)
    cases = [
        (PackedLinear(torch.nn.Linear(48, 16 * panels), torch.nn.LayerNorm(48), int8, True), torch.randn(rows, 48))
        for panels, rows, int8 in itertools.product(range(1, 12), (1, 5, 13, 200), (False, True))
    ]
    wide = [layer(x) for layer, x in cases]
    monkeypatch.setattr(library, "_flags", lambda: library.FLAGS)
    monkeypatch.setattr(library, "_library", functools.cache(library._library.__wrapped__))
    torch.testing.assert_close([layer(x) for layer, x in cases], wide, rtol=0, atol=0)
