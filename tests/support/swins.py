"""A small Swin with random weights, which timm loads from a file as if it were pretrained."""

import warnings

import safetensors.torch
import timm
import torch
from timm.models import PretrainedCfg, build_model_with_cfg, register_model
from timm.models.swin_transformer import SwinTransformer

NAME = "swin_for_tests"
CLASSES = ["blue", "green", "other", "red"]


def register_swin(file):
    """Its first stage has four windows, and each later stage has one."""
    config = PretrainedCfg(
        file=str(file),
        num_classes=len(CLASSES),
        label_names=CLASSES,
        input_size=(3, 32, 32),
        crop_pct=1.0,
        classifier="head.fc",
    )

    def swin_for_tests(pretrained=False, pretrained_cfg=None, **arguments):
        shape = {"img_size": 32, "embed_dim": 16, "depths": (2, 1, 1), "num_heads": (2, 2, 4), "window_size": 4}
        return build_model_with_cfg(SwinTransformer, NAME, pretrained, config, **shape | arguments)

    with warnings.catch_warnings(action="ignore"):  # it replaces the last test's
        register_model(swin_for_tests)
    torch.manual_seed(0)
    weights = timm.create_model(NAME).state_dict()
    for name, weight in weights.items():
        weight += torch.randn_like(weight) * (1 if "table" in name else 0.1)
    safetensors.torch.save_file(weights, file)
