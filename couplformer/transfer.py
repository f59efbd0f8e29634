"""Starting a model from another one's weights."""

import torch.nn.functional as F
from torch import Tensor, nn

from couplformer.errors import CouplformerError
from couplformer.models.detector import Detector
from couplformer.saved import config_of

BODY = "backbone.body."


def starting_weights(source: nn.Module, target: nn.Module, classes: list[str]) -> dict[str, Tensor]:
    """What `target` can take over from `source`, under its own names. What depends on other classes stays new."""
    given, own = source.state_dict(), target.state_dict()
    if config_of(source).classes != classes:
        given = {key: value for key, value in given.items() if not key.startswith(_class_layers(source))}
    if isinstance(target, Detector) and not isinstance(source, Detector):
        given = {BODY + key: value for key, value in given.items()}
    elif isinstance(source, Detector) and not isinstance(target, Detector):
        raise CouplformerError("a classifier cannot start from a detector")

    weights = {key: _fitted(key, value, own[key]) for key, value in given.items() if key in own}
    needed = BODY if isinstance(target, Detector) else ""
    trained = (key for key, _ in target.named_parameters() if key.startswith(needed))
    if missing := [key for key in trained if key not in weights and not key.startswith(_class_layers(target))]:
        raise CouplformerError(f"the model to start from has no {missing[0]}; its architecture must stay the same")
    return weights


def _class_layers(model: nn.Module) -> tuple[str, ...]:
    if isinstance(model, Detector):
        return "roi_heads.box_predictor.", "roi_heads.mask_predictor.mask_fcn_logits."
    heads = model.get_classifier()  # type: ignore[operator]
    heads = heads if isinstance(heads, tuple) else (heads,)
    return tuple(f"{name}." for name, module in model.named_modules() if module in heads)


def _fitted(key: str, value: Tensor, like: Tensor) -> Tensor:
    if value.shape == like.shape:
        return value
    if key.endswith("position.table") and value.shape[2] == like.shape[2]:
        return F.interpolate(value.permute(2, 0, 1)[None], like.shape[:2], mode="bilinear")[0].permute(1, 2, 0)
    raise CouplformerError(
        f"{key} is {tuple(value.shape)} in the model to start from, and {tuple(like.shape)} in this one"
    )
