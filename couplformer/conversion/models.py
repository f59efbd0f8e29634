"""From the name of a pretrained Swin to a Couplformer that is described like any saved model."""

from dataclasses import replace
from typing import Any

import torch
from timm.models.swin_transformer import SwinTransformer
from torch import nn

from couplformer import saved
from couplformer.conversion.swin import arguments_like, converted_weights
from couplformer.errors import CouplformerError
from couplformer.models import factory
from couplformer.pretrained import load_pretrained

EXAMPLE = "swin_tiny_patch4_window7_224.ms_in1k"


def load_swin(name: str, coupled_stages: int) -> SwinTransformer:
    """Load a pretrained Swin with its `config`. What cannot be converted is refused before any download."""
    factory.default_config(name)  # refuses an unknown name
    if not name.startswith("swin_"):
        raise CouplformerError(
            f"only a Swin (version 1), such as {EXAMPLE}, has a Couplformer's shape. "
            f"To learn from {name}, train with distill.teacher={name}."
        )
    with torch.device("meta"):
        stages = len(factory.create(name, {}).layers)  # type: ignore[arg-type]
    if coupled_stages > stages:
        raise CouplformerError(f"{name} has {stages} stages, so {coupled_stages} cannot be coupled")
    return load_pretrained(name)


def convert(swin: Any, coupled_stages: int, merge: str = "concat") -> nn.Module:
    """Make the Couplformer of a Swin that has a `config`. Its first `coupled_stages` are coupled."""
    source = saved.config_of(swin)
    arguments = arguments_like(swin, coupled_stages, merge) | {"num_classes": len(source.classes)}
    name = _size_name(arguments)
    model = factory.create(name, factory.sized_arguments(name, arguments, source.preprocessing.size))
    model.load_state_dict(converted_weights(swin, swin.state_dict(), arguments))
    config = replace(source, name=name, arguments=factory.resolved_arguments(model, name, arguments))
    return saved.attach_config(model, config).eval()


def _size_name(arguments: dict[str, Any]) -> str:
    """The nearest of our names. The arguments give the exact shape."""
    if arguments["dim"] > 96:
        return "couplformer_base"
    return "couplformer_small" if sum(arguments["depths"]) > 12 else "couplformer_tiny"
