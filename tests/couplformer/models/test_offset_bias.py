"""The offset bias, against its definition written as loops. The back ends' own tests compare them with this form."""

import itertools

import pytest
import timm
import torch

from couplformer import CouplformerError
from couplformer.analysis import attention_maps
from couplformer.benchmark.counting import kept_for_backward
from couplformer.models.attention import CoupledAttention, FullAttention, coupled_maps, merge_heads
from couplformer.models.grids import size_mask


def entry(query, key, radius):
    return max(-radius, min(radius, key - query)) + radius


def randomised(module):
    torch.manual_seed(0)
    for parameter in module.parameters():
        parameter.data = torch.randn_like(parameter) / 2
    return module


def test_coupled_scores_are_gain_times_content_plus_the_tables_entry():
    attention = randomised(CoupledAttention(8, 2, offset_bias=2)).double()
    x = torch.randn(1, 6, 3, 8).double()
    q, k, _ = attention.split(attention.qkv(x))
    content = coupled_maps(q, k, "pool", "length")
    tables = attention.row_bias, attention.column_bias
    for ours, unbiased, table in zip(attention.maps(x), content, tables, strict=True):
        scores = unbiased.log()[0] * attention.gain[:, None, None]  # a softmax ignores what log leaves out
        for query, key in itertools.product(range(scores.shape[-1]), repeat=2):
            scores[:, query, key] += table[:, entry(query, key, 2)]
        torch.testing.assert_close(ours[0], scores.softmax(-1))


def test_full_attention_has_one_table_over_both_offsets():
    attention = randomised(FullAttention(8, 2, offset_bias=1))
    x = torch.randn(1, 4, 3, 8)
    q, k, v = (part[0].flatten(1, 2) for part in attention.split(attention.qkv(x)))
    scores = q @ k.mT / 2 * attention.gain[:, None, None]
    for query, key in itertools.product(range(12), repeat=2):
        scores[:, query, key] += attention.cell_bias[:, entry(query // 3, key // 3, 1), entry(query % 3, key % 3, 1)]
    mixed = (scores.softmax(-1) @ v).unflatten(1, (4, 3))[None]
    torch.testing.assert_close(attention(x), attention.proj(merge_heads(mixed)))


def test_a_large_grid_keeps_no_bias_for_the_backward_pass_and_gives_the_same(monkeypatch):
    attention = randomised(FullAttention(8, 2, offset_bias=2))
    x = torch.randn(2, 13, 12, 8)
    mask = size_mask(torch.tensor([[13, 12], [5, 7]]), 13, 12)

    def results():
        out = attention(x, mask)
        return out, torch.autograd.grad(out.sin().sum(), list(attention.parameters()))

    whole = results()
    kept = kept_for_backward(attention, x)
    monkeypatch.setattr("couplformer.models.attention.BIAS_AT_A_TIME", 16_000)
    torch.testing.assert_close(results(), whole, rtol=1e-4, atol=1e-3)
    assert kept_for_backward(attention, x) < kept / 4


def test_the_convolution_of_v_is_added_before_the_projection():
    attention = randomised(CoupledAttention(8, 2, value_conv=3))
    x = torch.randn(1, 4, 5, 8)
    attention.value_conv.weight.data.zero_()
    without = attention(x)
    attention.value_conv.weight.data[:, 0, 2, 1] = 1  # the cell below
    below = attention.qkv(x)[:, 1:, :, 16:] @ attention.proj.weight.T
    torch.testing.assert_close((attention(x) - without)[:, :-1], below)


@torch.no_grad()
def test_a_replaced_convolution_of_v_is_called():
    model = timm.create_model("couplformer_micro", depths=1, value_conv=3).eval()
    model.stages[0].blocks[0].attn.value_conv = torch.nn.Conv2d(64, 64, (5, 1), padding=(2, 0), groups=64)
    images = torch.randn(1, 3, 16, 16)
    logits = model(images)
    model.set_implementation("plain")
    torch.testing.assert_close(logits, model(images))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"attention": ["coupled", "full"]}, "for each of 1 stages"),
        ({"attention": ["examples.row_attention:RowAttention"]}, "coupled or full"),
        ({"value_conv": 4}, "must be 0, 3, 5 or 7"),
        ({"value_conv": 3, "attention": "full"}, "no stage has that"),
    ],
)
def test_a_wrong_list_or_convolution_is_refused(arguments, message):
    with pytest.raises(CouplformerError, match=message):
        timm.create_model("couplformer_micro", **arguments)


@pytest.mark.parametrize("attention", ["coupled", "full"])
def test_a_new_bias_changes_nothing_and_analysis_sees_a_learned_one(attention):
    images = torch.randn(1, 3, 16, 20)
    models = []
    for radius in (0, 2):
        torch.manual_seed(0)
        models.append(timm.create_model("couplformer_micro", depths=1, attention=attention, offset_bias=radius).eval())
    torch.testing.assert_close(models[0](images), models[1](images))

    for name, table in models[1].named_parameters():
        if name in models[1].no_weight_decay():
            table.data[(slice(None), *[3] * (table.ndim - 1))] = 30  # one row down, and one column to the right
    weights = attention_maps(models[1], images)[0].of_query(1, 2)
    assert weights[0, :, 2, 3].min() > 0.99


@pytest.mark.parametrize("radius", [-1, 129, 1.5, True])
def test_a_wrong_radius_is_refused(radius):
    with pytest.raises(CouplformerError, match="offset_bias must be a whole number"):
        timm.create_model("couplformer_micro", offset_bias=radius)
