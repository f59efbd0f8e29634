"""A plain ViT as a backbone."""

import pytest
import timm
import torch
import torch.nn.functional as F

from couplformer import onnx_export
from couplformer.models.backbone import STRIDES, Backbone
from couplformer.tasks.segmentation import onnx_form
from couplformer.tasks.segmentation.model import Segmenter


@pytest.mark.parametrize("patch", [7, 8, 14, 16, 32])
def test_each_level_of_a_plain_vit_lies_over_its_own_pixels(patch):
    backbone = Backbone("test_vit", {"patch_size": patch, "depth": 3}).eval()
    for block in backbone.body.blocks:  # so that a patch sees only itself
        torch.nn.init.zeros_(block.attn.proj.weight)
    plain, marked = torch.zeros(2, 1, 3, 96, 416)
    marked[..., 32:64, 352:384] = torch.randn(3, 32, 32)
    for stride, before, after in zip(STRIDES, backbone.levels(plain), backbone.levels(marked), strict=True):
        assert torch.equal((before != after).any(1), F.max_pool2d(marked.abs(), stride).any(1))


def test_the_finest_level_tells_the_parts_of_a_patch_apart():
    finest = Backbone("test_vit", {"depth": 3}).levels(torch.randn(1, 3, 32, 32))[0]
    assert len(finest[0, 0].unique()) == 64


@pytest.mark.parametrize("patch", [14, 16])
def test_a_vit_backbone_that_version_0_2_stored_keeps_its_features(patch):
    arguments = {"patch_size": patch, "depth": 2}
    stored = {key: value for key, value in Backbone("test_vit", arguments).state_dict().items() if "upsamp" not in key}
    backbone = Backbone("test_vit", arguments)
    backbone.load_state_dict(stored)
    vit = timm.create_model("test_vit", num_classes=0, dynamic_img_size=True, dynamic_img_pad=True, **arguments)
    vit.load_state_dict(backbone.body.state_dict())
    images = torch.randn(1, 3, 64, 96)
    [last] = vit.forward_intermediates(images, indices=1, intermediates_only=True)
    for stride, level in zip(STRIDES, backbone.features(images, None), strict=True):
        assert torch.equal(level, F.interpolate(last, (64 // stride, 96 // stride), mode="area"))
    assert backbone.state_dict().keys() == stored.keys()


@pytest.mark.parametrize("name", ["vit_small_patch16_dinov3", "eva02_tiny_patch14_224"])
def test_rotary_positions_are_exported_for_any_size(name):
    torch.manual_seed(0)
    model = Segmenter(name, {"depth": 1, "embed_dim": 48}, 2, channels=8).eval()
    for weight in model.backbone.body.blocks.parameters():  # so that the positions matter
        torch.nn.init.normal_(weight, std=0.5)
    assert max(onnx_export.differences(onnx_form.to_onnx(model, 3), model, (64, 64)).values()) < 1e-4
