"""Starting a model from the weights of another."""

from dataclasses import replace

import pytest
import timm
import torch

from couplformer.preprocessing import Preprocessing
from couplformer.saved import ModelConfig, attach_config, build
from couplformer.transfer import starting_weights


def test_a_vit_of_any_size_starts_a_segmenter():
    steps = Preprocessing((32, 32), (0.5,) * 3, (0.5,) * 3)
    config = ModelConfig("test_vit", {"img_size": 32}, steps, ["a", "b"])
    vit = attach_config(timm.create_model("test_vit", img_size=32, num_classes=2), config)
    torch.nn.init.constant_(vit.pos_embed, 0.25)
    config = replace(config, arguments={}, task="segmentation", segmenter={"head": "light", "channels": 16})
    segmenter = build(config)
    table = starting_weights(vit, segmenter, config)["backbone.body.pos_embed"]
    torch.testing.assert_close(table, torch.full_like(segmenter.backbone.body.pos_embed, 0.25))


def started(source, target):
    preprocessing = Preprocessing((32, 32), (0.5,) * 3, (0.5,) * 3)
    attach_config(source, ModelConfig("", {}, preprocessing, ["a", "b"]))
    target.load_state_dict(starting_weights(source, target, source.config))
    return target.eval()


@pytest.mark.parametrize("name", ["test_resnet", "couplformer_micro"])
@pytest.mark.parametrize("channels", [(3, 1), (1, 3)])
def test_with_other_channels_a_grey_image_gives_the_same_logits(name, channels):
    source, target = (timm.create_model(name, in_chans=count, num_classes=2).eval() for count in channels)
    grey = torch.randn(2, 1, 32, 32)
    ours, theirs = started(source, target)(grey.repeat(1, channels[1], 1, 1)), source(grey.repeat(1, channels[0], 1, 1))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-5)


def test_a_fixed_size_model_starts_at_another_size():
    source, target = (timm.create_model("test_vit", img_size=size, num_classes=2) for size in (32, (16, 64)))
    assert started(source, target)(torch.zeros(1, 3, 16, 64)).shape == (1, 2)
    assert torch.equal(source.pos_embed[:, 0], target.pos_embed[:, 0]) and source.pos_embed.shape[1] == 5


@pytest.mark.parametrize("size", [(448, 448), (128, 512)])
def test_a_swin_starts_at_another_size(size):
    shape = {"embed_dim": 24, "depths": (2, 1, 1, 1), "num_classes": 2}
    source, target = (timm.create_model("swin_tiny_patch4_window7_224", img_size=s, **shape) for s in (224, size))
    assert started(source, target)(torch.zeros(1, 3, *size)).shape == (1, 2)
    assert torch.equal(*(model.layers[0].blocks[0].attn.relative_position_bias_table for model in (source, target)))
