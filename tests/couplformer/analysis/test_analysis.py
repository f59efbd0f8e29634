import math

import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st

import couplformer
from couplformer.analysis import attention_maps, coupled_locality, dense_locality, maps, measure_locality


def measures(locality):
    return torch.stack([locality.mad, locality.entropy, locality.self_weight])


def kron(rows, columns):
    return torch.stack(
        [torch.kron(a, b) for a, b in zip(rows.flatten(0, 1), columns.flatten(0, 1), strict=True)]
    ).unflatten(0, rows.shape[:2])


def sharpened(model):
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    return model.double().eval()


@given(st.integers(1, 9), st.integers(1, 9), st.sampled_from([0.1, 3, 300]))
def test_factored_and_dense_measures_agree(height, width, sharpness):
    torch.manual_seed(0)
    rows, columns = ((sharpness * torch.randn(3, 2, side, side).double()).softmax(-1) for side in (height, width))
    dense = measures(dense_locality(kron(rows, columns), grid=(height, width)))
    torch.testing.assert_close(measures(coupled_locality(rows, columns)), dense, rtol=0, atol=1e-9)


EYE, UNIFORM = torch.eye(8).double(), torch.full((8, 8), 1 / 8).double()
NEIGHBOUR = EYE[[1, 0, 3, 2, 5, 4, 7, 6]]


@pytest.mark.parametrize(
    ("rows", "columns", "expected"),
    [
        (EYE, EYE, [0, 0, 1]),
        (UNIFORM, UNIFORM, [0.41785, 1, 1 / 64]),
        (EYE, NEIGHBOUR, [1 / math.hypot(7, 7), 0, 0]),
        (EYE.roll(4, 1), NEIGHBOUR, [math.hypot(4, 1) / math.hypot(7, 7), 0, 0]),
        (EYE, UNIFORM, [2.625 / math.hypot(7, 7), 0.5, 1 / 8]),
    ],
)
def test_known_patterns(rows, columns, expected):
    rows, columns = rows[None, None], columns[None, None]
    for locality in (couplformer.analysis.coupled_locality(rows, columns), dense_locality(kron(rows, columns), (8, 8))):
        assert measures(locality).flatten().tolist() == pytest.approx(expected, abs=1e-5)


def test_a_class_token_is_dropped_and_rows_are_renormalised():
    scores = torch.randn(2, 3, 13, 13).double()
    with_token, without = (measures(dense_locality(s.softmax(-1), (3, 4))) for s in (scores, scores[..., 1:, 1:]))
    torch.testing.assert_close(with_token, without)


def test_both_kinds_of_maps_answer_alike_however_the_queries_are_cut(monkeypatch):
    monkeypatch.setattr(maps, "WEIGHTS_AT_A_TIME", 1000)
    rows, columns = (torch.randn(2, 3, side, side).double().softmax(-1) for side in (5, 7))
    whole = kron(rows, columns)
    factored, dense = maps.FactoredMaps(rows, columns, 4), maps.DenseMaps(lambda part: whole[:, :, part], (5, 7), 4)
    for ask in (lambda m: measures(m.locality()), lambda m: m.of_query(3, 2), lambda m: m.overview(3)):
        torch.testing.assert_close(ask(factored), ask(dense))
    torch.testing.assert_close(factored.overview(16), whole)


@pytest.mark.parametrize("arguments", [{"local": True}, {"merge": "concat", "scale": "paper"}, {"attention": "full"}])
def test_captured_maps_are_the_ones_that_the_model_applies(arguments):
    model, seen = sharpened(timm.create_model("couplformer_micro", dim=8, depths=[1, 1], heads=2, **arguments)), {}
    images, attention = torch.randn(2, 3, 21, 30).double(), model.stages[1].blocks[0].attn
    found = attention_maps(model, images)
    assert [(layer.grid, layer.stride) for layer in found] == [((6, 8), 4), ((3, 4), 8)]
    attention.register_forward_hook(lambda module, inputs, out: seen.update(x=inputs[0], out=out))
    model(images)
    mixed = found[1].overview(16) @ attention.split(attention.qkv(seen["x"]))[2].flatten(2, 3)
    torch.testing.assert_close(attention.proj(mixed.transpose(1, 2).flatten(2)), seen["out"].flatten(1, 2))


def test_timms_vit_is_measured_from_its_own_attention_weights():
    model = sharpened(timm.create_model("vit_tiny_patch16_224", img_size=(48, 64), embed_dim=12, depth=2, qk_norm=True))
    images, weights = torch.randn(5, 3, 48, 64).double(), []
    rows = measure_locality(model, images.split(3))
    model.blocks[1].attn.fused_attn = False
    model.blocks[1].attn.attn_drop.register_forward_hook(lambda module, inputs, out: weights.append(out))
    model(images)
    expected = dense_locality(weights[0], (3, 4))
    assert [row["entropy"] for row in rows[3:]] == pytest.approx(expected.entropy.tolist())
    assert [row["mad_pixels"] for row in rows[3:]] == pytest.approx((expected.mad * math.hypot(2, 3) * 16).tolist())


def test_measuring_leaves_the_model_as_it_was_and_other_models_are_refused():
    model = timm.create_model("couplformer_micro")
    measure_locality(model, [torch.randn(1, 3, 8, 8)])
    assert model.training and not any(module._forward_pre_hooks for module in model.modules())
    with pytest.raises(couplformer.CouplformerError, match="not in ResNet"):
        measure_locality(timm.create_model("test_resnet"), [torch.randn(1, 3, 32, 32)])


def test_a_subclass_that_attends_differently_is_not_measured_as_its_parent():
    from couplformer.models.attention import CoupledAttention

    class Doubled(CoupledAttention):
        def attend(self, q, k, v, mask, dropout):
            return super().attend(2 * q, k, v, mask, dropout)

    model = timm.create_model("couplformer_micro", depths=1)
    model.stages[0].blocks[0].attn = Doubled(64, 4)
    with pytest.raises(couplformer.CouplformerError, match="method of its own"):
        measure_locality(model, [torch.randn(1, 3, 8, 8)])


def test_frozen_norms_stay_frozen_through_a_measurement():
    model = timm.create_model("couplformer_micro", stem="pooled", depths=1).train()
    model.stem.eval()
    before = [part.training for part in model.modules()]
    measure_locality(model, [torch.randn(2, 3, 16, 16)])
    assert [part.training for part in model.modules()] == before
