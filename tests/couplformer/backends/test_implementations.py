"""A model on the lean form and on the CPU kernels, against the plain form in float64."""

import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from model_pairs import ARGUMENTS, SHAPES, inputs, needs_kernels, pair
from torch.utils.flop_counter import FlopCounterMode

from couplformer import CouplformerError, optimize_for_inference
from couplformer.benchmark.counting import kept_for_backward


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


def test_dropout_draws_are_the_plain_forms():
    model, plain = pair(attn_drop_rate=0.3, drop_path_rate=0.3)
    images, results = torch.randn(4, 3, 20, 28), []
    for each in (model, plain.float()):
        torch.manual_seed(1)
        results.append(torch.autograd.grad(each(images).sin().sum(), list(each.parameters())))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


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


def test_a_backward_pass_inside_autocast_stays_float32():
    model, images = pair()[0], torch.randn(2, 3, 16, 16)
    weight = model.stages[0].blocks[0].attn.qkv.weight
    expected, loss = torch.autograd.grad(model(images).sum(), weight)[0], model(images).sum()
    with torch.autocast("cpu", torch.bfloat16):
        gradient = torch.autograd.grad(loss, weight)[0]
    assert (gradient - expected).norm() < 0.05 * expected.norm()
