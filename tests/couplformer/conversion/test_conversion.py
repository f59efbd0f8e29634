"""From a Swin to a Couplformer, its corrections, and the pretrained names."""

import os
import subprocess
import sys
from importlib import resources

import pytest
import safetensors.torch
import timm
import torch
from PIL import Image
from sklearn.datasets import load_sample_image
from swins import NAME, register_swin

import couplformer
from couplformer import CouplformerError
from couplformer.conversion import blockwise, corrections, shipped
from couplformer.conversion.models import convert, load_swin
from couplformer.tasks.classification.distillation import feature_error

NAMES = [f"couplformer_tiny.{tag}" for tag in shipped.SHAPES]


@pytest.fixture
def swin(tmp_path):
    register_swin(tmp_path / "swin.safetensors")
    return load_swin(NAME, 1)


@torch.no_grad()
def test_all_but_the_windows_carries_over_exactly(swin):
    model = convert(swin, 1)
    images = torch.randn(2, 3, 32, 32)
    grid = swin.patch_embed(images)
    torch.testing.assert_close(model.stem(images.permute(0, 2, 3, 1), None), grid)
    grid = swin.layers[0](grid)
    ours = model.stages[2](*model.stages[1](grid, None))[0]
    theirs = swin.forward_head(swin.norm(swin.layers[1:](grid)))
    torch.testing.assert_close(model.forward_head(model.norm(ours)), theirs, rtol=1e-4, atol=1e-4)
    assert model.config.classes == swin.config.classes and model.config.preprocessing == swin.config.preprocessing


@torch.no_grad()
def test_a_coupled_head_looks_where_swins_bias_points_and_not_beyond_a_window(swin):
    attention = swin.layers[0].blocks[0].attn
    attention.relative_position_bias_table.zero_()
    attention.relative_position_bias_table[attention.relative_position_index[4 * 1 + 2, 4 * 2 + 0], 0] = 15
    rows, columns = convert(swin, 1).stages[0].blocks[0].attn.maps(torch.randn(1, 12, 12, 16))
    assert rows[0, 0, 5, 6] > 0.99 and columns[0, 0, 5, 3] > 0.99  # one row down, two columns to the left
    shares = torch.tensor([0.0, 0, 1, 2, 3, 4, 3, 2, 1, 0, 0, 0]) / 16  # of the windows that hold both rows
    torch.testing.assert_close(rows[0, 1, 5], shares)


@pytest.mark.parametrize("merge", ["concat", "mean"])
def test_fitting_block_by_block_comes_nearer_and_its_corrections_rebuild_the_model(swin, merge):
    model = convert(swin, 3, merge)
    images = list(torch.randn(5, 8, 3, 32, 32))
    unseen = images.pop()
    before = feature_error(model.forward_features(unseen), swin.forward_features(unseen)).mean()
    corrections.attach(model)
    assert model.stages[0].blocks[0].is_standard()  # so the fit runs on the kernels
    blockwise.fit_blocks(model, swin, images, 20)
    assert feature_error(model.forward_features(unseen), swin.forward_features(unseen)).mean() < 0.9 * before

    rebuilt = convert(swin, 3, merge)
    rebuilt.load_state_dict(corrections.corrected(rebuilt.state_dict(), corrections.pack(model)))
    torch.testing.assert_close(rebuilt(unseen), model(unseen), rtol=0, atol=2e-3)


@pytest.mark.parametrize("name", ["resnet18.a1_in1k", "swinv2_tiny_window8_256.ms_in1k", "couplformer_tiny"])
def test_other_families_are_refused(name):
    with pytest.raises(CouplformerError, match="only a Swin .* distill.teacher="):
        load_swin(name, 2)


def test_the_name_without_a_tag_is_what_it_was():
    with torch.device("meta"):
        model = timm.create_model("couplformer_tiny")
    assert model.pretrained_cfg["tag"] == "untrained" and model.arguments["attention"] == "coupled"
    assert timm.list_pretrained("couplformer*") == NAMES
    with pytest.raises(CouplformerError, match="no published weights. Take couplformer_tiny.swin_in1k"):
        timm.create_model("couplformer_tiny", pretrained=True)
    with pytest.raises(CouplformerError, match="need merge='concat', not 'pool'"):
        timm.create_model(NAMES[0], pretrained=True, merge="pool")


def test_the_shipped_corrections_and_their_card_are_small():
    files = list((resources.files("couplformer.conversion") / "fitted").iterdir())
    assert len(files) == len(NAMES) + 1 and sum(len(file.read_bytes()) for file in files) < 4.5e6


@pytest.mark.slow
def test_without_a_network_it_says_what_it_needs_and_where(tmp_path):
    program = f"import couplformer, timm; timm.create_model('{NAMES[0]}', pretrained=True)"
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    error = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True).stderr
    assert f"hf download timm/{shipped.SWIN}" in error.splitlines()[-1] and str(tmp_path) in error.splitlines()[-1]


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
@torch.no_grad()
def test_a_pretrained_name_answers_like_swin_and_is_a_backbone_at_any_size(name, tmp_path):
    model = timm.create_model(name, pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model=model))
    images = torch.stack([transform(Image.fromarray(load_sample_image(file))) for file in ("flower.jpg", "china.jpg")])
    logits = model(images)
    swin = load_swin(shipped.SWIN, 2)
    unfitted = convert(swin, *shipped.SHAPES[model.pretrained_cfg["tag"]])
    wanted = swin(images)
    assert (logits - wanted).norm() < 0.8 * (unfitted(images) - wanted).norm()
    torch.testing.assert_close(couplformer.optimize_for_inference(model)(images), logits, rtol=0, atol=1e-3)

    safetensors.torch.save_file(model.state_dict(), tmp_path / "own.safetensors")
    config = model.pretrained_cfg | {"file": str(tmp_path / "own.safetensors")}
    again = timm.create_model("couplformer_tiny", pretrained=True, pretrained_cfg=config)
    assert torch.equal(again.eval()(images), logits)  # a user's own file is not converted a second time

    backbone = timm.create_model(name, pretrained=True, features_only=True, in_chans=1).eval()
    assert torch.equal(backbone.model.stages[0].blocks[0].attn.gain, model.stages[0].blocks[0].attn.gain)
    shapes = [grid.shape[1:] for grid in backbone(torch.randn(1, 1, 70, 130))]
    assert shapes == [(96, 18, 33), (192, 9, 17), (384, 5, 9), (768, 3, 5)]
