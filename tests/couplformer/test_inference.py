"""The copy that `optimize_for_inference` makes, against the model."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from model_pairs import ARGUMENTS, SHAPES, inputs, needs_kernels, pair

from couplformer import CouplformerError, optimize_for_inference
from couplformer.inference import Frozen
from couplformer.models.grids import pad_to_multiple
from couplformer.precision import without_tf32


@given(ARGUMENTS, SHAPES, st.booleans())
def test_inference_equals_the_plain_form(arguments, shape, padded):
    (model, oracle), (images, sizes) = pair(**arguments), inputs(shape, padded)
    with torch.no_grad():
        expected = oracle.eval()(images.double(), sizes).float()
        for form in (optimize_for_inference(model), model.eval()):
            torch.testing.assert_close(form(images, sizes), expected, rtol=0, atol=1e-4)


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
def test_int8_keeps_a_models_decisions_and_leaves_the_original_alone():
    model, images = pair()[0], torch.randn(64, 3, 16, 16)
    before, quantised = copy.deepcopy(model.state_dict()), optimize_for_inference(model, int8=True)
    assert 0 < (quantised(images) - model(images)).abs().mean() < 0.05 * model(images).std()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.training
    with pytest.raises(CouplformerError, match="use the original model"):
        quantised.double()(images.double())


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


def test_the_optimised_copy_keeps_hooks_and_pruning(monkeypatch):
    from torch.nn.utils import prune

    monkeypatch.setattr("couplformer.inference.PIECE_BYTES", 1)
    model, images = pair()[0].eval(), torch.randn(3, 3, 16, 16)
    prune.l1_unstructured(model.stages[1].blocks[0].mlp.fc1, "weight", 0.5)
    model.stages[0].blocks[0].register_forward_hook(lambda module, inputs, out: out - out.mean(0))
    torch.testing.assert_close(optimize_for_inference(model)(images), model(images), rtol=0, atol=1e-4)


@pytest.mark.parametrize("merge", ["mean", "pool"])
def test_stages_of_several_blocks_take_one_size_after_another(merge):
    shape = {"depths": [3, 2], "attention": ["coupled", "full"], "offset_bias": 2, "value_conv": 7}
    model = pair(merge=merge, **shape)[0].eval()
    optimised = optimize_for_inference(model)
    for size in [(16, 40), (16, 40), (40, 16), (3, 3)]:
        images = torch.randn(2, 3, *size)
        torch.testing.assert_close(optimised(images), model(images), rtol=0, atol=1e-4)


def test_the_compiled_copy_has_the_models_attributes_and_no_state():
    frozen, images = Frozen(model := pair()[0].eval()), torch.randn(1, 3, 16, 16)
    assert frozen.num_classes == 10 and not hasattr(frozen, "config") and not frozen.training
    assert torch.equal(frozen.forward_features(images), model.forward_features(images))
    with pytest.raises(CouplformerError, match="save the original"):
        frozen.state_dict()
