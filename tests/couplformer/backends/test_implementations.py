"""The lean form, the CPU kernels and the optimised copy, each against the plain form in float64."""

import copy
import functools
import itertools
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import timm
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from couplformer import CouplformerError, optimize_for_inference
from couplformer.backends.cpu import library, operators
from couplformer.backends.cpu.packed import PackedLinear
from couplformer.benchmark.counting import kept_for_backward
from couplformer.inference import Frozen
from couplformer.models.grids import pad_to_multiple
from couplformer.precision import without_tf32

needs_kernels = pytest.mark.skipif(
    not (library._has_avx2() and shutil.which("g++")), reason="the kernels need Linux, AVX2 and g++"
)
ARGUMENTS = st.fixed_dictionaries(
    {
        "dim": st.sampled_from([48, 48, 24, 12]),
        "heads": st.sampled_from([1, 2, 3, 6]),
        "attention": st.sampled_from(["coupled", "coupled", "full"]),
        "merge": st.sampled_from(["pool", "pool", "concat"]),
        "scale": st.sampled_from(["length", "paper"]),
        "local": st.booleans(),
        "offset_bias": st.sampled_from([0, 0, 1, 5]),
    }
) | st.fixed_dictionaries(
    {
        "attention": st.just(["coupled", "full"]),
        "value_conv": st.sampled_from([3, 5]),
        "offset_bias": st.sampled_from([1, 7]),
        "merge": st.just("concat"),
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


@pytest.mark.parametrize("implementation", ["native", "lean"])
@given(ARGUMENTS, SHAPES, st.booleans())
def test_logits_and_gradients_equal_the_plain_forms(implementation, arguments, shape, padded):
    (model, oracle), (images, sizes) = pair(**arguments), inputs(shape, padded)
    model.set_implementation(implementation)
    results = []
    for each, x in ((model, images), (oracle, images.double())):
        logits = each(x.requires_grad_(), sizes)
        results.append([logits, *torch.autograd.grad(logits.sin().sum(), [x, *each.parameters()])])
    for ours, expected in zip(*results, strict=True):
        assert (ours - expected).abs().max() <= 1e-4 * max(1, expected.abs().max())


@pytest.mark.parametrize("has_avx512", [False, True])
def test_large_products_give_the_same_gradients_on_our_kernel_and_on_onednn(has_avx512, monkeypatch):
    monkeypatch.setattr("couplformer.backends.cpu.autograd.HAS_AVX512", has_avx512)
    (model, oracle), images = pair(), torch.randn(9, 3, 64, 64)
    ours, expected = (
        torch.autograd.grad(each(x).sin().sum(), list(each.parameters()))
        for each, x in ((model, images), (oracle, images.double()))
    )
    for one, other in zip(ours, expected, strict=True):
        assert (one - other).norm() <= 1e-3 * max(1, other.norm())


def test_dropout_draws_are_the_plain_forms():
    model, plain = pair(attn_drop_rate=0.3, drop_path_rate=0.3)
    images, results = torch.randn(4, 3, 20, 28), []
    for each in (model, plain.float()):
        torch.manual_seed(1)
        results.append(torch.autograd.grad(each(images).sin().sum(), list(each.parameters())))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


@given(ARGUMENTS, SHAPES, st.booleans())
def test_inference_equals_the_plain_form(arguments, shape, padded):
    (model, oracle), (images, sizes) = pair(**arguments), inputs(shape, padded)
    with torch.no_grad():
        expected = oracle.eval()(images.double(), sizes).float()
        for form in (optimize_for_inference(model), model.eval()):
            torch.testing.assert_close(form(images, sizes), expected, rtol=0, atol=1e-4)


def test_the_full_size_model_in_pieces_and_its_gradients(monkeypatch):
    monkeypatch.setattr("couplformer.inference.PIECE_BYTES", 1)
    torch.manual_seed(0)
    model, images = timm.create_model("couplformer_tiny").eval(), torch.randn(2, 3, 224, 224)
    weight, sizes = model.stages[0].blocks[0].mlp.fc2.weight, [(224, 224), (101, 187)]
    optimised, logits = optimize_for_inference(model), model(images)
    gradient = torch.autograd.grad(logits.sin().sum(), weight)
    model.set_implementation("plain")
    expected = model(images)
    torch.testing.assert_close([logits, optimised(images)], [expected, expected], rtol=0, atol=1e-4)
    torch.testing.assert_close(optimised(images, sizes), model(images, sizes), rtol=0, atol=1e-4)
    torch.testing.assert_close(gradient, torch.autograd.grad(expected.sin().sum(), weight), rtol=1e-3, atol=1e-3)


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
        ours += operators.parameter_gradients(grad, x, (weight.clone(), bias.clone()))
    sums = grad.T @ x, grad.sum(0)
    expected = [F.linear(x, weight, bias), grad @ weight, *sums, sums[0] + weight, sums[1] + bias]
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
def test_a_bf16_copy_is_closer_to_the_model_than_autocast_is():
    model, images = pair()[0].eval(), torch.randn(32, 3, 16, 16)
    with torch.no_grad(), torch.autocast("cpu"):
        usual = model(images).float()
    exact, copied = model(images), optimize_for_inference(model, bf16=True)
    assert 0 < (copied(images) - exact).abs().mean() < (usual - exact).abs().mean()
    assert copied(torch.full_like(images, torch.nan)).isnan().all()
    with pytest.raises(CouplformerError, match="one of int8 and bf16"):
        optimize_for_inference(model, int8=True, bf16=True)


@needs_kernels
def test_the_products_compile_for_a_processor_with_bf16():
    source = next(file for file in library.SOURCES if file.name == "linear.cpp")
    flags = [*library.FLAGS, *library.WIDE_FLAGS, *library.BF16_FLAGS, *library.AMX_FLAGS]
    assembly = subprocess.run(["g++", *flags, "-S", source, "-o", "-"], capture_output=True, text=True, check=True)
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
def test_int8_keeps_a_models_decisions_and_leaves_the_original_alone():
    model, images = pair()[0], torch.randn(64, 3, 16, 16)
    before, quantised = copy.deepcopy(model.state_dict()), optimize_for_inference(model, int8=True)
    assert 0 < (quantised(images) - model(images)).abs().mean() < 0.05 * model(images).std()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.training
    with pytest.raises(CouplformerError, match="use the original model"):
        quantised.double()(images.double())


@pytest.mark.parametrize(
    ("implementation", "saving"), [pytest.param("native", 0.575, marks=needs_kernels), ("lean", 0.55)]
)
def test_less_is_kept_than_by_swin(implementation, saving):
    images, ours = torch.randn(1, 3, 224, 224), timm.create_model("couplformer_tiny")
    ours.set_implementation(implementation)
    swin = timm.create_model("swin_tiny_patch4_window7_224", drop_path_rate=0.0)
    assert kept_for_backward(ours, images) < (1 - saving) * kept_for_backward(swin, images)


def test_the_lean_form_recomputes_no_linear_layer():
    model, counts = pair()[0], []
    for name in ("plain", "lean"):
        model.set_implementation(name)
        with FlopCounterMode(display=False) as counter:
            model(torch.randn(2, 3, 16, 16)).sum().backward()
        counts.append([counter.get_flop_counts()["Global"][op] for op in (torch.ops.aten.mm, torch.ops.aten.addmm)])
    assert counts[0] == counts[1]


@needs_kernels
def test_the_native_form_recomputes_no_linear_layer():
    loss = pair()[0](torch.randn(2, 3, 16, 16)).sum()
    with FlopCounterMode(display=False) as counter:  # in the forward pass it would switch the kernels off
        loss.backward()
    assert torch.ops.aten.mm in counter.get_flop_counts()["Global"]
    assert torch.ops.aten.addmm not in counter.get_flop_counts()["Global"]  # a linear layer's forward product


def test_hooks_replaced_layers_and_tracers_see_the_operations():
    (model, oracle), images, seen = pair(), torch.randn(2, 3, 16, 16), []
    counts = []
    for each, x in ((model, images), (oracle, images.double())):
        with torch.no_grad(), FlopCounterMode(display=False) as counter:
            each(x)
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1]
    for each in (model, oracle):
        each.stages[0].blocks[0].norm2.register_forward_hook(lambda *_: seen.append(1))
        mlp = each.stages[1].blocks[0].mlp
        mlp.fc2 = torch.nn.Sequential(mlp.fc2, torch.nn.Tanh())
    for form in (model, optimize_for_inference(model)):
        torch.testing.assert_close(form(images), oracle(images.double()).float(), rtol=0, atol=1e-4)
    assert len(seen) == 4


@needs_kernels
def test_gradients_of_gradients_name_their_remedy():
    model, images = pair()[0], torch.randn(1, 3, 8, 8, requires_grad=True)
    with pytest.raises(CouplformerError, match="set_implementation"):
        torch.autograd.grad(model(images).sum(), images, create_graph=True)


@needs_kernels
def test_without_a_compiler_the_model_warns_and_runs(tmp_path):
    code = (
        "import timm, torch, couplformer; print(timm.create_model('couplformer_micro')(torch.ones(1, 3, 8, 8)).shape)"
    )
    bare = os.environ | {"PATH": str(tmp_path), "COUPLFORMER_CACHE": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", code], env=bare, capture_output=True, text=True, check=True)
    assert "[1, 10]" in done.stdout and "could not be built" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments", [{}, {"merge": "concat", "position": "learned", "stem": "conv", "attn_drop_rate": 0.1}]
)
def test_training_compiles_to_one_graph(arguments):
    torch.compiler.reset()
    model, (images, sizes) = pair(**arguments)[0], inputs((2, 20, 28), padded=bool(arguments))
    results = []
    for runner in (torch.compile(model, fullgraph=True, backend="aot_eager"), model):
        torch.manual_seed(0)
        logits = runner(images, sizes and torch.tensor(sizes))
        results.append([logits, *torch.autograd.grad(logits.sin().sum(), list(model.parameters()))])
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("position", ["sine", "learned"])
def test_no_stray_cpu_tensor_and_no_read_of_a_value(position):
    """The meta device has no values, so anything that would make the host wait for a GPU fails on it."""
    model, sizes = (
        pair(position=position, attn_drop_rate=0.1, drop_path_rate=0.1)[0].to("meta"),
        torch.ones(2, 2).long(),
    )
    model(torch.empty(2, 3, 21, 30, device="meta"), sizes.to("meta")).sum().backward()
    assert all(parameter.grad.is_meta for parameter in model.parameters())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_bf16_stays_close_and_its_products_are_16_bit(device):
    (model, oracle), images = pair(), torch.randn(4, 3, 32, 40)
    with torch.autocast(device, torch.bfloat16):
        logits = model.to(device)(images.to(device))
    logits.float().sum().backward()
    assert logits.dtype == torch.bfloat16 and all(parameter.grad.isfinite().all() for parameter in model.parameters())
    torch.testing.assert_close(logits.cpu().double(), oracle(images.double()), rtol=0, atol=0.08)


@pytest.mark.gpu
def test_the_optimised_copy_on_a_gpu():
    model, oracle = pair()
    fast = optimize_for_inference(model.cuda())
    batches = [torch.randn(4, 3, 32, width) for width in (40, 40, 24, 40)]
    with torch.no_grad(), without_tf32():
        results = [fast(images.cuda()) for images in batches]
    for logits, images in zip(results, batches, strict=True):
        torch.testing.assert_close(logits.cpu().double(), oracle(images.double()), rtol=0, atol=1e-4)


def test_odd_and_even_sizes_share_a_compiled_graph():
    graphs = []
    torch.compiler.reset()
    pad = torch.compile(pad_to_multiple, dynamic=True, backend=lambda graph, _: graphs.append(graph) or graph)
    assert {pad(torch.zeros(3, *sides, 5), 2).shape[1:3] for sides in [(8, 10), (7, 10), (8, 9), (7, 9)]} == {(8, 10)}
    assert len(graphs) == 1


def test_a_backward_pass_inside_autocast_stays_float32():
    model, images = pair()[0], torch.randn(2, 3, 16, 16)
    weight = model.stages[0].blocks[0].attn.qkv.weight
    expected, loss = torch.autograd.grad(model(images).sum(), weight)[0], model(images).sum()
    with torch.autocast("cpu", torch.bfloat16):
        gradient = torch.autograd.grad(loss, weight)[0]
    assert (gradient - expected).norm() < 0.05 * expected.norm()


def test_the_optimised_copy_keeps_hooks_and_pruning(monkeypatch):
    from torch.nn.utils import prune

    monkeypatch.setattr("couplformer.inference.PIECE_BYTES", 1)
    model, images = pair()[0].eval(), torch.randn(3, 3, 16, 16)
    prune.l1_unstructured(model.stages[1].blocks[0].mlp.fc1, "weight", 0.5)
    model.stages[0].blocks[0].register_forward_hook(lambda module, inputs, out: out - out.mean(0))
    torch.testing.assert_close(optimize_for_inference(model)(images), model(images), rtol=0, atol=1e-4)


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


def test_the_compiled_copy_has_the_models_attributes_and_no_state():
    frozen, images = Frozen(model := pair()[0].eval()), torch.randn(1, 3, 16, 16)
    assert frozen.num_classes == 10 and not hasattr(frozen, "config") and not frozen.training
    assert torch.equal(frozen.forward_features(images), model.forward_features(images))
    with pytest.raises(CouplformerError, match="save the original"):
        frozen.state_dict()
