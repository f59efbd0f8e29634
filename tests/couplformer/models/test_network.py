import subprocess
import sys

import pytest
import timm
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from couplformer import CouplformerError
from couplformer.analysis import measure_locality
from couplformer.models.embedding import LearnedPositions, Whitening

MILLIONS = {"micro": 0.14, "cifar": 4.2, "tiny": 28.3, "small": 49.6, "base": 87.7}


def small(**arguments):
    torch.manual_seed(0)
    model = timm.create_model("couplformer_micro", **{"dim": 8, "depths": [1, 1, 1], "heads": 2} | arguments).double()
    for parameter in model.parameters():  # at their initial size, attention would be too even to show a leak
        parameter.data += 0.3 * torch.randn_like(parameter)
    return model.eval()


@pytest.mark.parametrize("size", MILLIONS)
def test_each_named_model_follows_timms_conventions(size):
    with torch.device("meta"):
        model = timm.create_model(f"couplformer_{size}")
        config = model.pretrained_cfg
        images = torch.empty(2, *config["input_size"])
        assert sum(p.numel() for p in model.parameters()) / 1e6 == pytest.approx(MILLIONS[size], rel=0.02)
        assert model(images).shape == (2, config["num_classes"])
        assert model.forward_features(images).shape == (2, *config["pool_size"], model.num_features)
        assert {config["first_conv"], config["classifier"]} <= dict(model.named_modules()).keys()

        backbone = timm.create_model(f"couplformer_{size}", features_only=True)
        info, side = backbone.feature_info, images.shape[-1]
        expected = [(2, c, side // r, side // r) for c, r in zip(info.channels(), info.reduction(), strict=True)]
        assert [tuple(feature.shape) for feature in backbone(images)] == expected


def test_a_backbone_can_stop_early():
    backbone = timm.create_model("couplformer_micro", depths=[1, 1, 1], features_only=True, out_indices=(0, 1))
    features = backbone(torch.randn(1, 3, 33, 47))
    assert [tuple(feature.shape[1:]) for feature in features] == [(64, 9, 12), (128, 5, 6)]
    sum(feature.square().sum() for feature in features).backward()
    assert all(parameter.grad is not None for parameter in backbone.parameters())


def test_classifier_channels_and_intermediates():
    model, images = small(in_chans=1), torch.randn(2, 1, 20, 9).double()
    final, stages = model.forward_intermediates(images)
    assert torch.equal(final, model.forward_features(images)) and len(stages) == 3
    model.reset_classifier(7)
    assert model(images).shape == (2, 7) and model.get_classifier().out_features == 7
    model.reset_classifier(0, "avg")
    torch.testing.assert_close(model(images), final.mean((1, 2)))
    model.reset_classifier(0, "")
    assert torch.equal(model(images), final)


@given(
    sizes=st.lists(st.tuples(st.integers(1, 37), st.integers(1, 37)), min_size=2, max_size=3),
    arguments=st.fixed_dictionaries(
        {
            "attention": st.sampled_from(["coupled", "coupled", "full"]),
            "merge": st.sampled_from(["pool", "concat", "mean"]),
            "scale": st.sampled_from(["length", "paper"]),
            "stem": st.sampled_from(["patch", "conv", "pooled", "whitened"]),
            "local": st.booleans(),
            "patch_size": st.sampled_from([1, 2, 4]),
            "position": st.sampled_from(["sine", "short_sine", "learned", "none"]),
            "global_pool": st.sampled_from(["attn", "avg"]),
        }
    ),
)
def test_an_image_does_not_depend_on_its_padded_batch(sizes, arguments):
    model = small(**arguments)
    batch = torch.randn(len(sizes), 3, *map(max, zip(*sizes, strict=True))).double()
    logits, stages = model(batch, sizes), model.forward_intermediates(batch, sizes=sizes, intermediates_only=True)
    for number, (height, width) in enumerate(sizes):
        alone = batch[number : number + 1, :, :height, :width]
        torch.testing.assert_close(logits[number], model(alone)[0])
        for padded, own in zip(stages, model.forward_intermediates(alone, intermediates_only=True), strict=True):
            extra = (0, padded.shape[3] - own.shape[3], 0, padded.shape[2] - own.shape[2])
            torch.testing.assert_close(padded[number], F.pad(own, extra)[0])


def test_whitening_leaves_a_photographs_windows_nearly_uncorrelated():
    from sklearn.datasets import load_sample_image

    pixels = torch.tensor(load_sample_image("china.jpg"))[None] / 64 - 2
    both_signs = Whitening(3)(pixels, None)[0, :-1, :-1].flatten(0, 1)
    whitened = both_signs[:, :12] - both_signs[:, 12:]  # gelu(x) - gelu(-x) is x
    windows = F.unfold(pixels.permute(0, 3, 1, 2), 2)[0]
    after, before = (torch.linalg.eigvalsh(x.cov()) for x in (whitened.T, windows))
    assert after[-1] / after.sum() < 0.25 and before[-1] / before.sum() > 0.8


@pytest.mark.parametrize("grid", [(4, 6), (9, 5), (1, 2)])
def test_learned_positions_are_resampled_bilinearly(grid):
    positions = LearnedPositions(3, (4, 6))
    expected = F.interpolate(positions.table.permute(2, 0, 1)[None], grid, mode="bilinear").permute(0, 2, 3, 1)
    torch.testing.assert_close(positions(torch.zeros(1, *grid, 3), None), expected)


def test_short_sines_have_an_amplitude_of_3_and_start_at_a_wave_of_4_cells():
    code = small(position="short_sine").position(torch.zeros(1, 40, 1, 12), None)[0, :, 0]
    for pair, cells in enumerate([4, 8, 16]):
        angle = 2 * torch.pi * torch.arange(40) / cells
        expected = 3 * torch.stack([angle.sin(), angle.cos()], 1)
        torch.testing.assert_close(code[:, 2 * pair : 2 * pair + 2], expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("dim", [32, 256])
@pytest.mark.parametrize("attention", ["full", "coupled"])
def test_subtracting_attention_starts_with_no_local_head(attention, dim):
    """Otherwise a study of locality would find what the initialisation put there."""
    torch.manual_seed(0)
    arguments = {"dim": dim, "depths": 2, "heads": 2, "merge": "concat", "position": "short_sine"}
    model = timm.create_model("couplformer_micro", attention=attention, attention_init="subtract", **arguments)
    heads = measure_locality(model.eval(), [torch.rand(8, 3, 32, 32)])
    assert [head["mad"] for head in heads] == pytest.approx([0.418] * 4, abs=0.02)
    for block in model.stages[0].blocks:
        cell = torch.randn(5, 1, 1, dim)  # alone on its grid, it attends to itself
        torch.testing.assert_close(block.attn(block.norm1(cell)), -2 * F.layer_norm(cell, (dim,)), rtol=0, atol=1e-4)


def test_the_full_twin_differs_only_in_its_attention():
    coupled, full, images = small(), small(attention="full"), torch.randn(1, 3, 16, 16).double()
    torch.testing.assert_close(coupled.state_dict(), full.state_dict())
    assert not torch.allclose(coupled(images), full(images))
    torch.testing.assert_close(coupled(images[..., :4, :4]), full(images[..., :4, :4]))  # one cell attends to itself


def test_gradient_checkpointing_gives_the_same_gradients():
    model, images, gradients = small(drop_path_rate=0.3, attn_drop_rate=0.2).train(), torch.randn(4, 3, 16, 12), []
    for enabled in (False, True):
        model.set_grad_checkpointing(enabled)
        torch.manual_seed(1)
        gradients.append(torch.autograd.grad(model(images.double()).square().sum(), list(model.parameters())))
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"heads": 7}, "7 heads do not divide the width 64"),
        ({"heads": [2, 2]}, "one entry per stage"),
        ({"dim": "wide"}, "dim must be made of positive whole numbers"),
        ({"attention_init": "mimetic"}, "attention_init must be one of"),
        ({"attention_init": "subtract", "attention": "examples.row_attention:RowAttention"}, "a class of your own"),
        ({"position": "rope"}, "position must be one of"),
        ({"drop_path_rate": 1}, "below 1"),
        ({"stem": "conv", "patch_size": 3}, "power of two"),
        ({"pretrained": True}, "no published weights"),
    ],
)
def test_wrong_arguments_are_named(arguments, message):
    with pytest.raises(CouplformerError, match=message):
        timm.create_model("couplformer_micro", **arguments)


def test_sizes_beyond_the_batch_are_refused():
    with pytest.raises(CouplformerError, match="sizes must lie between"):
        small()(torch.zeros(1, 3, 8, 8).double(), [(9, 8)])


def test_the_package_needs_only_torch_torchvision_and_timm():
    code = (
        "import sys, timm; before = set(sys.modules); import couplformer;"
        "print(*{name.split('.')[0] for name in set(sys.modules) - before} - set(sys.stdlib_module_names))"
    )
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert set(loaded) <= {"couplformer", "torch", "safetensors"}  # timm itself requires safetensors
