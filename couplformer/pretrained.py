"""timm's pretrained models, described in the same way as our saved models."""

import functools
import logging
import math
from typing import Any

import timm
from timm.data import ImageNetInfo, infer_imagenet_subset
from torch import nn

from couplformer.class_names import in_words
from couplformer.errors import CouplformerError
from couplformer.models import factory
from couplformer.models.initialisation import WithoutRandomWeights
from couplformer.preprocessing import Preprocessing
from couplformer.saved import ModelConfig, attach_config

log = logging.getLogger(__name__)

FITS = {"center": "crop", "squash": "squash", "border": "pad"}
COSTLY_SIDE = 512  # DINOv2's own 518 pixels cost eight times what 224 do
USUAL_SIDE = 224


def is_pretrained_name(name: str) -> bool:
    return "/" not in name and ":" not in name and timm.is_model(name.split(".")[0])


def load_pretrained(name: str) -> nn.Module:
    """Load a pretrained model in eval mode, with its `config`."""
    config = describe(name)
    log.info("Loading %s; the first time, it is downloaded", name)
    try:
        with WithoutRandomWeights():
            model = factory.create(name, config.arguments, pretrained=True)
    except CouplformerError:
        raise
    except Exception as error:  # the hub's client has many kinds of its own
        raise CouplformerError(f"cannot get the weights of {name}: {error}") from error
    return attach_config(model, config).eval()


@functools.lru_cache(maxsize=1)  # checking and planning a run ask several times
def describe(name: str) -> ModelConfig:
    """Describe a pretrained model without downloading it. One that only gives features has no `classes`."""
    model: Any = factory.skeleton(name, {})
    if not hasattr(model, "get_classifier"):
        raise CouplformerError(
            f"{name} gives tokens for a language model, and takes no head; use {name.replace('_enc.', '.')}"
        )
    data = timm.data.resolve_data_config(model=model)
    size = data["input_size"][1:]
    subset = infer_imagenet_subset(model)
    classes = model.pretrained_cfg.get("label_names") or (ImageNetInfo(subset).label_names() if subset else [])
    arguments: dict[str, Any] = {}
    if not classes:
        arguments["num_classes"] = 0  # what timm counts as CLIP's classes is its projection
        if size[0] >= COSTLY_SIDE and str(size[0]) not in name.split(".")[0]:  # whoever names a size wants it
            # The position table stays whole, so that a run at another size resamples it only once.
            arguments |= (freeing := factory.any_size_arguments(name))
            if freeing or not model.pretrained_cfg.get("fixed_input_size"):
                patch = factory.patch_side(model) or 1
                size = (patch * math.ceil(USUAL_SIDE / patch),) * 2
    fit = FITS[data["crop_mode"]]
    preprocessing = Preprocessing(size, data["mean"], data["std"], data["crop_pct"], data["interpolation"], fit)
    return ModelConfig(name, arguments, preprocessing, list(map(in_words, classes)))


def check_has_classes(config: ModelConfig) -> None:
    if not config.classes:
        raise CouplformerError(
            f"{config.name} has no classes, and gives only embeddings (`predict --embeddings`, `Predictor.embed`). "
            f"To teach it yours: couplformer train few-shot model.init={config.name} data.path=IMAGES"
        )


def readable(label: str) -> str:
    """Add its word to a class that a user's folders named by an ImageNet id, and return any other name as it is."""
    word = in_words(label).removesuffix(f" ({label})")
    return label if word == label else f"{label} ({word})"
