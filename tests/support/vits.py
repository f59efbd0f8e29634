"""A small ViT like DINOv2 (no classes, patches of 14, built for 518 pixels), which timm loads from a file."""

import warnings

import safetensors.torch
import timm
import torch
from timm.models import PretrainedCfg, register_model
from timm.models.vision_transformer import _create_vision_transformer

NAME = "vit_for_tests"
default_cfgs = {}  # timm looks here for a model's configuration


def register_vit(file):
    default_cfgs[NAME] = PretrainedCfg(
        file=str(file), num_classes=0, input_size=(3, 518, 518), fixed_input_size=True, crop_pct=1.0, classifier="head"
    ).to_dict()

    def vit_for_tests(pretrained=False, **arguments):
        shape = {"patch_size": 14, "embed_dim": 32, "depth": 3, "num_heads": 2}
        return _create_vision_transformer(NAME, pretrained, **shape | arguments)

    with warnings.catch_warnings(action="ignore"):  # it replaces the last test's
        register_model(vit_for_tests)
    torch.manual_seed(0)
    safetensors.torch.save_file(timm.create_model(NAME).state_dict(), file)
