"""Build any timm classifier, or a user's own, from a name and arguments, with errors that name the mistake."""

import inspect
import re
from collections.abc import Mapping
from typing import Any

import timm
import torch
from torch import nn

from couplformer import user_code
from couplformer.errors import CouplformerError, nearest
from couplformer.models.initialisation import WithoutRandomWeights
from couplformer.models.network import Couplformer

FROM_THE_DATA = ("num_classes", "img_size")


def default_config(name: str) -> dict[str, Any]:
    """Look up timm's record of the model's input size, normalisation and classes."""
    if user_code.name_of(name):
        return timm.models.PretrainedCfg().to_dict()
    architecture = name.split(".")[0]
    if not timm.is_model(architecture) or ":" in name:
        raise CouplformerError(f"timm has no model called {name!r}.{nearest(architecture, timm.list_models())}")
    try:
        config = timm.get_pretrained_cfg(name)
    except RuntimeError as error:
        raise CouplformerError(f"{name}: {error}") from error
    return (config or timm.models.PretrainedCfg()).to_dict()


def sized_arguments(name: str, arguments: Mapping[str, Any], size: tuple[int, int]) -> dict[str, Any]:
    """Add `img_size` to the arguments, for the models that are built for one."""
    if user_code.name_of(name):
        wants_size = "img_size" in inspect.signature(user_code.resolve(name)).parameters
    else:
        wants_size = name.startswith("couplformer_") or default_config(name)["fixed_input_size"]
    return {"img_size": list(size), **arguments} if wants_size else dict(arguments)


def create(name: str, arguments: Mapping[str, Any], pretrained: bool = False) -> nn.Module:
    """Call `timm.create_model`, and turn its errors into ones that name the wrong argument."""
    if user_code.name_of(name):
        return user_code.build(name, nn.Module, **arguments)
    default_config(name)  # refuses an unknown name
    try:
        return timm.create_model(name, pretrained=pretrained, **arguments)
    except CouplformerError:
        raise
    except (TypeError, ValueError, AssertionError, KeyError) as error:
        if unknown := re.search(r"unexpected keyword argument '(.+?)'", str(error)):
            suggestion = nearest(unknown[1], _argument_names(name), "model.")
            raise CouplformerError(f"model.{unknown[1]} is not an argument of {name}.{suggestion}") from error
        raise CouplformerError(f"{name} cannot be built with {dict(arguments)}: {error}") from error


def skeleton(name: str, arguments: Mapping[str, Any]) -> nn.Module:
    """Build a model only to look at its shapes, if possible with no memory for its weights."""
    try:
        with torch.device("meta"), WithoutRandomWeights():  # drawing is slow even there
            return create(name, arguments)
    except RuntimeError:  # some of timm's models read values while they are built
        return create(name, arguments)


def any_size_arguments(name: str) -> dict[str, bool]:
    """Find the arguments that free one of timm's fixed-size models, if it has any."""
    if not default_config(name)["fixed_input_size"]:
        return {}
    known = inspect.signature(type(skeleton(name, {}))).parameters
    # Without `always_partition`, Swin would stop shifting its last stage's windows, which at 224 pixels fill the grid.
    freeing = {"strict_img_size": False, "always_partition": True, "dynamic_img_size": True}
    return {key: value for key, value in freeing.items() if key in known}


def patch_side(model: nn.Module) -> int | None:
    """Return the one stride of a plain ViT or its like. A model with several, or a Couplformer, has None."""
    strides = {stage["reduction"] for stage in getattr(model, "feature_info", ())}
    return strides.pop() if len(strides) == 1 and not isinstance(model, Couplformer) else None


def resolved_arguments(model: nn.Module, name: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """List every argument of one of our models, so that a later change of defaults cannot alter a saved one."""
    return dict(model.arguments if isinstance(model, Couplformer) and not user_code.name_of(name) else given)


def check_trainable(model: nn.Module, name: str, shape: tuple[int, int, int, int], grad_checkpointing: bool) -> None:
    """Try here what would otherwise fail in a worker. Our own models take any size, so a small one will do."""
    images, channels, *size = shape
    attention = model.arguments["attention"] if isinstance(model, Couplformer) else None
    has_user_code = bool(user_code.name_of(name) or user_code.name_of(attention))
    tried_size = [2 * model.patch_size] * 2 if isinstance(model, Couplformer) and not has_user_code else size
    try:
        if grad_checkpointing:
            model.set_grad_checkpointing(True)  # type: ignore[operator]
        with torch.set_grad_enabled(has_user_code):
            logits = model.train()(torch.zeros(images, channels, *tried_size))
    except (RuntimeError, AssertionError, ValueError, AttributeError) as error:
        raise CouplformerError(f"{name} cannot train on {images} image(s) of {size[0]} x {size[1]}: {error}") from error
    if not isinstance(logits, torch.Tensor) or logits.ndim != 2:
        raise CouplformerError(f"with these arguments {name} does not give one row of logits per image")
    if has_user_code:
        logits.sum().backward()


def _argument_names(name: str) -> list[str]:
    model_class = Couplformer if name.startswith("couplformer_") else type(timm.create_model(name))
    return ["name", *inspect.signature(model_class).parameters]
