"""The named models, registered with timm."""

from typing import Any

from timm.models import build_model_with_cfg, generate_default_cfgs, register_model
from torch import nn

from couplformer.conversion import shipped
from couplformer.errors import CouplformerError
from couplformer.models.network import Couplformer


def _config(side: int, cells: int, num_classes: int, crop_pct: float) -> dict[str, Any]:
    return {
        "url": "",
        "num_classes": num_classes,
        "input_size": (3, side, side),
        "pool_size": (cells, cells),
        "crop_pct": crop_pct,
        "interpolation": "bicubic",
        "fixed_input_size": False,
        "mean": (0.485, 0.456, 0.406),
        "std": (0.229, 0.224, 0.225),
        "first_conv": "stem.proj",
        "classifier": "head",
    }


def _from_swin(description: str) -> dict[str, Any]:
    source = {"hf_hub_id": f"timm/{shipped.SWIN}", "license": "mit", "description": description}
    return _config(224, 7, 1000, 0.9) | source


default_cfgs = generate_default_cfgs(
    {
        "couplformer_micro.untrained": _config(32, 8, 10, 1.0),
        "couplformer_cifar.untrained": _config(32, 8, 10, 1.0),
        "couplformer_tiny.swin_in1k": _from_swin("Converted from Swin-T; the first two stages are coupled"),
        "couplformer_tiny.swin_in1k_all": _from_swin("Converted from Swin-T; all four stages are coupled"),
        "couplformer_tiny.swin_in1k_fast": _from_swin("Converted from Swin-T; two coupled stages, with the mean merge"),
        # With a star, and after those with weights, this is what the name without a tag means.
        "couplformer_tiny.untrained*": _config(224, 7, 1000, 0.875),
        "couplformer_small.untrained": _config(224, 7, 1000, 0.875),
        "couplformer_base.untrained": _config(224, 7, 1000, 0.875),
    }
)


def _create(name: str, pretrained: bool, shape: dict[str, Any], arguments: dict[str, Any]) -> nn.Module:
    if pretrained and not (arguments.get("pretrained_cfg") or arguments.get("pretrained_cfg_overlay")):
        raise CouplformerError(
            f"{name} has no published weights. Take couplformer_tiny.swin_in1k, make some with `couplformer convert`, "
            "or open a trained run with couplformer.load."
        )
    arguments = shape | arguments
    stages = len(arguments["depths"]) if isinstance(arguments["depths"], list | tuple) else 1
    features = {"feature_cls": "getter", "out_indices": arguments.pop("out_indices", tuple(range(stages)))}
    return build_model_with_cfg(Couplformer, name, pretrained, feature_cfg=features, **arguments)


@register_model
def couplformer_micro(pretrained: bool = False, **arguments: Any) -> nn.Module:
    """For the quick start and for tests: about 0.14 M parameters."""
    shape = {"img_size": 32, "dim": 64, "depths": (4,), "heads": 4, "mlp_ratio": 2.0}
    return _create("couplformer_micro", pretrained, shape, arguments)


@register_model
def couplformer_cifar(pretrained: bool = False, **arguments: Any) -> nn.Module:
    """For 32 and 64 pixel images: about 4.2 M parameters."""
    shape = {"img_size": 32, "dim": 256, "depths": (8,), "heads": 8, "mlp_ratio": 2.0}
    return _create("couplformer_cifar", pretrained, shape, arguments)


@register_model
def couplformer_tiny(pretrained: bool = False, **arguments: Any) -> nn.Module:
    """Swin-T's size."""
    shape = {"dim": 96, "depths": (2, 2, 6, 2), "heads": (3, 6, 12, 24)}
    tag = shipped.tag_in(arguments.get("pretrained_cfg"))
    if tag is None:
        return _create("couplformer_tiny", pretrained, shape, arguments)
    converted = shipped.Converted(tag)
    if not pretrained:
        return _create("couplformer_tiny", False, converted.arguments, arguments)
    converted.check_arguments(arguments)
    with converted.explained_download(arguments.get("cache_dir")):
        return _create(
            "couplformer_tiny", True, converted.arguments | {"pretrained_filter_fn": converted.weights}, arguments
        )


@register_model
def couplformer_small(pretrained: bool = False, **arguments: Any) -> nn.Module:
    """Swin-S's size."""
    shape = {"dim": 96, "depths": (2, 2, 18, 2), "heads": (3, 6, 12, 24)}
    return _create("couplformer_small", pretrained, shape, arguments)


@register_model
def couplformer_base(pretrained: bool = False, **arguments: Any) -> nn.Module:
    """Swin-B's size."""
    shape = {"dim": 128, "depths": (2, 2, 18, 2), "heads": (4, 8, 16, 32)}
    return _create("couplformer_base", pretrained, shape, arguments)
