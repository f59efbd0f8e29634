import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from couplformer import CouplformerError, coupled_attention
from couplformer.models.attention import MERGES, coupled_maps

MODES = pytest.mark.parametrize(("merge", "scale"), [(m, s) for m in MERGES for s in ("paper", "length")])


def explicit(q, k, v, merge, scale):
    """The definition, with the Kronecker product written out."""
    _, _, height, width, d = q.shape
    if merge == "pool":
        q, k = q.amax(-1, keepdim=True), k.amax(-1, keepdim=True)
    for_rows = for_columns = q, k
    if merge == "mean":
        for_rows, for_columns = ([grid.mean(axis, keepdim=True) for grid in (q, k)] for axis in (3, 2))
        height = width = 1
    channels = q.shape[-1]
    row_scale, column_scale = (
        (d**-0.25,) * 2 if scale == "paper" else ((width * channels) ** -0.5, (height * channels) ** -0.5)
    )
    rows = (torch.einsum("bniwc,bnmwc->bnim", *for_rows) * row_scale).softmax(-1)
    columns = (torch.einsum("bnhjc,bnhlc->bnjl", *for_columns) * column_scale).softmax(-1)
    dense = torch.stack([torch.kron(a, b) for a, b in zip(rows.flatten(0, 1), columns.flatten(0, 1), strict=True)])
    return (dense @ v.flatten(0, 1).flatten(1, 2)).view_as(v)


def grids(*shape, dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, dtype=dtype, generator=generator).requires_grad_() for _ in range(3)]


@MODES
@given(shape=st.tuples(st.integers(1, 2), st.integers(1, 3), st.integers(1, 7), st.integers(1, 7), st.integers(1, 5)))
def test_outputs_and_gradients_equal_the_kronecker_product(merge, scale, shape):
    inputs = grids(*shape)
    ours, expected = coupled_attention(*inputs, merge=merge, scale=scale), explicit(*inputs, merge, scale)
    torch.testing.assert_close(ours, expected, rtol=0, atol=1e-12)
    upstream = torch.randn_like(expected)
    gradients = [torch.autograd.grad(out, inputs, upstream) for out in (ours, expected)]
    torch.testing.assert_close(*gradients, rtol=0, atol=1e-11)


@MODES
def test_padding_does_not_reach_an_images_own_cells(merge, scale):
    q, k, v = grids(1, 2, 6, 7, 3)
    mask = torch.zeros(1, 6, 7, dtype=torch.bool)
    mask[:, :4, :5] = True
    alone = coupled_attention(*(grid[:, :, :4, :5] for grid in (q, k, v)), merge, scale)
    torch.testing.assert_close(coupled_attention(q, k, v, merge, scale, mask=mask)[:, :, :4, :5], alone)


@MODES
def test_no_tensor_is_larger_than_the_input(merge, scale):
    largest = 0

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            nonlocal largest
            out = function(*args, **(kwargs or {}))
            largest = max(largest, out.numel() if isinstance(out, torch.Tensor) else 0)
            return out

    inputs = grids(1, 2, 20, 24, 4)
    with Sizes():
        coupled_attention(*inputs, merge, scale).sum().backward()
    assert largest == inputs[0].numel()


def test_scores_stay_float32_under_autocast():
    q, k, _ = (grid.bfloat16() for grid in grids(1, 2, 20, 333, 32, dtype=torch.float32))
    with torch.autocast("cpu", torch.bfloat16):
        maps = coupled_maps(q, k, "pool", "length")
    torch.testing.assert_close(maps, coupled_maps(q.float(), k.float(), "pool", "length"), rtol=0, atol=0)


def test_dropout_acts_on_the_maps_and_keeps_the_mean():
    q, k, _ = grids(500, 1, 4, 4, 2)
    out = coupled_attention(q, k, torch.ones_like(q), dropout=0.3)
    assert out.std() > 0.1
    assert torch.equal(out[..., 0], out[..., 1])
    assert out.mean().item() == pytest.approx(1, abs=0.06)


def test_wrong_arguments_are_named():
    q, k, v = grids(1, 1, 2, 2, 2)
    with pytest.raises(CouplformerError, match="merge must be one of pool, concat"):
        coupled_attention(q, k, v, merge="sum")
    with pytest.raises(CouplformerError, match="batch, heads, H, W, d"):
        coupled_attention(q[0], k[0], v[0])
