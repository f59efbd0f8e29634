"""The pooled stems' convolution kernels against PyTorch's operators."""

import copy
from unittest import mock

import pytest
import timm
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from model_pairs import needs_kernels
from torch.nn.utils.parametrizations import spectral_norm

from couplformer.backends.cpu import convolution
from couplformer.models.embedding import PooledStem, WhitenedStem

pytestmark = needs_kernels
SIDES = st.integers(1, 19).map(lambda windows: 2 * windows)
CHANNELS = st.integers(1, 42)


def whole_numbers(*shape):
    return torch.randint(-3, 4, shape).float()


@settings(max_examples=60)
@given(st.tuples(st.integers(1, 3), SIDES, SIDES, CHANNELS), CHANNELS, st.booleans(), st.integers(1, 4))
def test_results_and_gradients_are_exact_on_whole_numbers_with_their_ties(shape, channels, pools, threads):
    torch.manual_seed(channels)
    inputs = x, weight = (
        whole_numbers(*shape).requires_grad_(),
        whole_numbers(channels, shape[3], 3, 3).requires_grad_(),
    )
    expected = F.max_pool2d(F.conv2d(x.permute(0, 3, 1, 2), weight, padding=1), 1 + pools).permute(0, 2, 3, 1)
    grad = whole_numbers(*expected.shape)
    with mock.patch("torch.get_num_threads", return_value=threads):
        found = convolution.convolve_and_pool(x, weight, pools)
        gradients = torch.autograd.grad(found, inputs, grad)
    torch.testing.assert_close(
        [found, *gradients], [expected, *torch.autograd.grad(expected, inputs, grad)], rtol=0, atol=0
    )


def test_a_nan_reaches_the_same_cells_as_in_pytorch():
    x, weight = whole_numbers(1, 8, 8, 8), whole_numbers(8, 8, 3, 3)
    x[0, 4, 3, 0] = torch.nan
    expected = F.max_pool2d(F.conv2d(x.permute(0, 3, 1, 2), weight, padding=1), 2).permute(0, 2, 3, 1)
    torch.testing.assert_close(convolution.convolve_and_pool(x, weight, True), expected, equal_nan=True)


@pytest.mark.parametrize(
    ("kind", "side", "is_hooked", "calls"),
    [(PooledStem, 16, False, 2), (WhitenedStem, 16, False, 3), (WhitenedStem, 10, False, 1), (PooledStem, 16, True, 0)],
)
def test_a_stem_takes_the_kernel_on_even_grids_unless_a_convolution_has_a_hook(kind, side, is_hooked, calls):
    torch.manual_seed(0)
    stem, x = kind(3, 32, 4), torch.randn(4, side, side, 3)
    for conv in stem.convs:
        conv.reset_parameters()  # the identity would leave ties, which rounding may break either way
    oracle = copy.deepcopy(stem).double()
    if is_hooked:
        stem.convs[0].register_forward_hook(lambda *_: None)
    with mock.patch.object(convolution, "call", wraps=convolution.call) as call:
        found = stem(x, None)
    assert call.call_count == calls
    expected = oracle(x.double(), None)
    ours, exact = (
        [y, *torch.autograd.grad(y.sin().sum(), list(each.parameters()))]
        for y, each in ((found, stem), (expected, oracle))
    )
    torch.testing.assert_close(ours, exact, rtol=1e-3, atol=1e-3, check_dtype=False)


@pytest.mark.parametrize("side", [8, 7])
def test_a_parametrised_weight_is_computed_once(side):
    torch.manual_seed(0)
    stem, x = PooledStem(3, 32, 2), torch.randn(2, side, side, 3)
    spectral_norm(stem.convs[0])
    with mock.patch.object(stem.convs[0].parametrizations.weight[0], "_power_method") as step:
        stem(x, None)
    assert step.call_count == 1


def test_the_resnet_on_the_plain_back_end_has_gradients_of_gradients():
    torch.manual_seed(0)
    model, x = timm.create_model("whitened_resnet", dim=24), torch.randn(2, 3, 8, 8, requires_grad=True)
    model.set_implementation("plain")
    (gradient,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
    gradient.square().sum().backward()
    assert model.stem.convs[0].weight.grad.any()
