"""Starting a model from another one's weights."""

import copy
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from timm.data import infer_imagenet_subset
from timm.models import adapt_input_conv
from timm.models.swin_transformer import SwinTransformer
from torch import Tensor, nn

from couplformer.class_names import IMAGENET_ID, places_in
from couplformer.errors import CouplformerError
from couplformer.models.backbone import BODY, OnBackbone, timm_part
from couplformer.saved import ModelConfig, config_of

MOST_CHANNELS = 16
NEW_CLASS_MARGIN = 1.0


def starting_weights(source: nn.Module, target: nn.Module, config: ModelConfig) -> dict[str, Tensor]:
    """Select the weights that `target` can take from `source`, under its names. `config` describes the target."""
    given = _at_size_of(source, timm_part(target)).state_dict()
    own = target.state_dict()
    old = config_of(source)
    if old.classes != config.classes:
        by_class = {key: given.pop(key) for key in list(given) if key.startswith(class_layers(source))}
        if old.task == config.task and kept_classes(old, config.classes):
            given |= {key: _rows_by_name(value, source, config.classes) for key, value in by_class.items()}
    if isinstance(target, OnBackbone) and not isinstance(source, OnBackbone):
        given = {BODY + key: value for key, value in given.items()}
    elif isinstance(source, OnBackbone) and not isinstance(target, OnBackbone):
        raise CouplformerError(f"a classifier cannot start from a {type(source).__name__.lower()}")
    elif isinstance(source, OnBackbone) and _head_of(source) != _head_of(target):
        given = {key: value for key, value in given.items() if key.startswith(BODY)}

    weights = {key: _fitted(key, value, own[key]) for key, value in given.items() if key in own}
    needed = BODY if isinstance(target, OnBackbone) else ""
    trained = (key for key, _ in target.named_parameters() if key.startswith(needed))
    if missing := [key for key in trained if key not in weights and not key.startswith(class_layers(target))]:
        raise CouplformerError(f"the model to start from has no {missing[0]}; its architecture must stay the same")
    return weights


def kept_classes(old: ModelConfig, classes: list[str]) -> dict[str, int]:
    """Find the classes that a model to start from already has, and their places in it."""
    is_imagenets = not old.data_fingerprint and infer_imagenet_subset({"num_classes": len(old.classes)})
    if is_imagenets and old.classes != classes:  # a user's `mouse` or `nail` need not be ImageNet's; an id is
        classes = list(filter(IMAGENET_ID.fullmatch, classes))
    return places_in(old.classes, classes)


def _rows_by_name(value: Tensor, source: nn.Module, classes: list[str]) -> Tensor:
    """Keep the rows of the classes that remain. A new class starts just below their mean, so it changes no answer."""
    old = config_of(source)
    background = getattr(source, "background_rows", 0)
    rows = value.unflatten(0, (background + len(old.classes), -1))  # a detector has four for each class's box
    places = {name: background + place for name, place in kept_classes(old, classes).items()}
    new = rows[[places[name] for name in classes if name in places]].mean(0)
    if new.shape == (1,):  # a logit's bias
        new = new - NEW_CLASS_MARGIN
    return torch.cat([*rows[:background], *(rows[places[name]] if name in places else new for name in classes)])


def freeze_backbone(model: nn.Module) -> list[nn.Module]:
    """Leave only the classifier, or the heads on a backbone, to learn. Returns the norms to hold still."""
    for parameter in frozen_parameters(model).values():
        parameter.requires_grad_(False)
    is_frozen = _frozen_test(model)
    return [part for name, part in model.named_modules() if hasattr(part, "running_mean") and is_frozen(f"{name}.")]


def frozen_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """Select the parameters that `freeze_backbone` freezes. `starting_weights` has them all."""
    is_frozen = _frozen_test(model)
    return {name: parameter for name, parameter in model.named_parameters() if is_frozen(name)}


def _frozen_test(model: nn.Module) -> Callable[[str], bool]:
    if isinstance(model, OnBackbone):
        return lambda name: name.startswith(BODY)
    if not hasattr(model, "get_classifier"):
        raise CouplformerError(f"to freeze all but its head, {type(model).__name__} needs timm's get_classifier()")
    heads = class_layers(model)
    return lambda name: not name.startswith(heads)


def _at_size_of(source: nn.Module, target: nn.Module) -> nn.Module:
    """Resample the position tables of a timm model that is built for another image size than the target's."""
    sizes = [getattr(getattr(model, "patch_embed", None), "img_size", None) for model in (source, target)]
    if not hasattr(source, "set_input_size") or None in sizes or sizes[0] == sizes[1]:
        return source
    resized: Any = copy.deepcopy(source)
    # Left alone, a Swin would scale its windows with the image, and the target was built with the usual ones.
    windows = [layer.blocks[0].window_size for layer in target.layers] if isinstance(target, SwinTransformer) else None
    resized.set_input_size(img_size=sizes[1], **{"window_size": windows} if windows else {})
    return resized


def _head_of(model: nn.Module) -> tuple[type, type]:
    return type(model), type(getattr(model, "head", None))


def class_layers(model: nn.Module) -> tuple[str, ...]:
    if isinstance(model, OnBackbone):
        return model.class_layers
    if not hasattr(model, "get_classifier"):  # a user's own; if this is not its head, the weights' shapes will say so
        return tuple(f"{name}." for name, module in model.named_modules() if isinstance(module, nn.Linear))[-1:]
    heads = model.get_classifier()  # type: ignore[operator]
    heads = heads if isinstance(heads, tuple) else (heads,)
    return tuple(f"{name}." for name, module in model.named_modules() if module in heads)


def _fitted(key: str, value: Tensor, like: Tensor) -> Tensor:
    if value.shape == like.shape:
        return value
    if key.endswith("position.table") and value.shape[2] == like.shape[2]:
        return F.interpolate(value.permute(2, 0, 1)[None], like.shape[:2], mode="bilinear")[0].permute(1, 2, 0)
    is_first_layer = value.ndim == 4 and value[:, :1].shape == like[:, :1].shape
    if is_first_layer and value.shape[1] == 3:
        return adapt_input_conv(like.shape[1], value)
    if (
        is_first_layer and max(value.shape[1], like.shape[1]) <= MOST_CHANNELS
    ):  # a grey image then gives what it would have given before
        return value.sum(1, keepdim=True).expand_as(like) / like.shape[1]
    raise CouplformerError(
        f"{key} is {tuple(value.shape)} in the model to start from, and {tuple(like.shape)} in this one"
    )
