"""Starting a model from the weights of another."""

from dataclasses import replace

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
