"""timm's pretrained classifiers, described in the same way as our saved models."""

import functools
import logging
import re

import timm
from timm.data import ImageNetInfo, infer_imagenet_subset
from torch import nn

from couplformer.errors import CouplformerError
from couplformer.models import factory
from couplformer.preprocessing import Preprocessing
from couplformer.saved import ModelConfig, attach_config

log = logging.getLogger(__name__)


def is_pretrained_name(name: str) -> bool:
    return "/" not in name and ":" not in name and timm.is_model(name.split(".")[0])


def load_pretrained(name: str) -> nn.Module:
    """Load a pretrained model in eval mode, with its `config`. ImageNet's classes are named by wnid."""
    log.info("Loading %s; the first time, it is downloaded", name)
    try:
        model = factory.create(name, {}, pretrained=True)
    except CouplformerError:
        raise
    except Exception as error:  # the hub's client has many kinds of its own
        raise CouplformerError(f"cannot get the weights of {name}: {error}") from error
    return attach_config(model, describe(name, model)).eval()


def describe(name: str, model: nn.Module) -> ModelConfig:
    data = timm.data.resolve_data_config(model=model)
    if data["crop_mode"] not in ("center", "squash") or data["input_size"][0] != 3:
        raise CouplformerError(f"{name} needs preprocessing that is not supported: {data}")
    fit = "crop" if data["crop_mode"] == "center" else "squash"
    preprocessing = Preprocessing(
        data["input_size"][1:], data["mean"], data["std"], data["crop_pct"], data["interpolation"], fit
    )

    subset = infer_imagenet_subset(model)
    classes = getattr(model, "pretrained_cfg", {}).get("label_names") or (subset and ImageNetInfo(subset).label_names())
    if not classes:
        raise CouplformerError(f"{name} has no classifier with known classes")
    return ModelConfig(name, {}, preprocessing, list(classes))


def readable(label: str) -> str:
    """Add its meaning to an ImageNet wnid, and return any other name as it is."""
    meaning = re.fullmatch(r"n\d{8}", label) and _meanings().get(label)
    return f"{label} ({meaning.split(',')[0]})" if meaning else label


@functools.cache
def _meanings() -> dict[str, str]:
    return ImageNetInfo("imagenet-22k").label_descriptions(as_dict=True) | ImageNetInfo().label_descriptions(
        as_dict=True
    )
