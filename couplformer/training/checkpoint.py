"""A training state as one safetensors file. Order, augmentation and dropout follow from the step alone."""

import functools
import hashlib
import json
from collections.abc import Iterable
from typing import Any

import safetensors.torch
import torch
from torch import nn
from torch.optim import Optimizer

from couplformer.errors import CouplformerError
from couplformer.training.average import Average
from couplformer.training.best import Best
from couplformer.training.optimisation import is_users

FORMAT_VERSION = 2  # 1 is still written where nothing is left out
OF_THE_RECIPE = ("params", "lr")  # of an optimiser's group


class Frozen:
    """The weights that never change, and that a checkpoint leaves out. To continue from one, a model must have them."""

    def __init__(self, weights: Iterable[tuple[str, torch.Tensor]] = ()) -> None:
        self.weights = {name: weight.detach() for name, weight in weights}

    @functools.cached_property
    def sha256(self) -> str:
        digest = hashlib.sha256()
        for weight in self.weights.values():
            digest.update(weight.cpu().contiguous().numpy().data)
        return digest.hexdigest()


NOTHING_FROZEN = Frozen()


def contents(
    model: nn.Module,
    optimizers: list[Optimizer],
    scaler: torch.amp.GradScaler,
    step: int,
    best: Best,
    average: Average,
    frozen: Frozen = NOTHING_FROZEN,
) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    """Gather the file's tensors, which are still the live ones, and its metadata."""
    tensors = {f"model/{key}": value for key, value in model.state_dict().items()}
    states = {parameter: state for optimizer in optimizers for parameter, state in optimizer.state.items()}
    numbers: dict[str, Any] = {}
    for name, parameter in model.named_parameters():
        for key, value in states.get(parameter, {}).items():
            (tensors if isinstance(value, torch.Tensor) else numbers)[f"optimizer/{name}/{key}"] = value
    tensors |= {f"average/{key}": value for key, value in average.weights.items()}
    about: dict[str, Any] = {"format_version": 1, "step": step, "scaler": scaler.state_dict()}
    if is_users(optimizers[0]):  # it may count in Python's numbers, and in its groups
        groups = optimizers[0].param_groups
        about["numbers"] = numbers
        about["groups"] = [{key: group[key] for key in group if key not in OF_THE_RECIPE} for group in groups]
    if best.weights:
        tensors |= {f"best/{key}": value for key, value in best.weights.items()}
        about["best"] = {"merit": best.merit, "step": best.step, "scores_since": best.scores_since, "loss": best.loss}
    if frozen.weights:
        tensors = {path: value for path, value in tensors.items() if path.partition("/")[2] not in frozen.weights}
        about |= {"format_version": FORMAT_VERSION, "frozen_sha256": frozen.sha256}
    return tensors, {"couplformer": json.dumps(about)}


def model_weights(data: bytes) -> dict[str, torch.Tensor]:
    _about(data)  # refuses what this version cannot read
    stored = safetensors.torch.load(data)
    return {path.removeprefix("model/"): tensor for path, tensor in stored.items() if path.startswith("model/")}


def _about(data: bytes) -> dict[str, Any]:
    try:
        header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
        about = json.loads(header["__metadata__"]["couplformer"])
    except (ValueError, KeyError, TypeError):
        raise CouplformerError("the checkpoint is not a training state in safetensors format") from None
    if (version := about["format_version"]) not in range(1, FORMAT_VERSION + 1):
        raise CouplformerError(f"the checkpoint has format {version}; this version reads {FORMAT_VERSION}. Upgrade it.")
    return about


def restore(
    data: bytes,
    model: nn.Module,
    optimizers: list[Optimizer],
    scaler: torch.amp.GradScaler,
    average: Average,
    frozen: Frozen = NOTHING_FROZEN,
) -> tuple[int, Best]:
    """Load a checkpoint in place. Returns the number of steps that were done, and the best model among them."""
    about = _about(data)
    if about.get("frozen_sha256", frozen.sha256) != frozen.sha256:
        raise CouplformerError("the frozen weights are no longer those that this run began with; start a new run")
    weights = dict(frozen.weights)
    averaged = dict(frozen.weights)
    best = Best(**about["best"], weights=dict(frozen.weights)) if "best" in about else Best()
    moments: dict[str, dict[str, torch.Tensor]] = {}
    for path, tensor in (safetensors.torch.load(data) | about.get("numbers", {})).items():
        part, _, key = path.partition("/")
        if part == "model":
            weights[key] = tensor
        elif part == "best":
            best.weights[key] = tensor
        elif part == "average":
            averaged[key] = tensor
        else:
            name, _, moment = key.rpartition("/")
            moments.setdefault(name, {})[moment] = tensor
    model.load_state_dict(weights)
    average.restore(averaged)

    names = {parameter: name for name, parameter in model.named_parameters()}
    for optimizer in optimizers:
        in_order = [names[parameter] for group in optimizer.param_groups for parameter in group["params"]]
        state = {number: moments[name] for number, name in enumerate(in_order) if name in moments}
        optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
        for group, stored in zip(optimizer.param_groups, about.get("groups", ()), strict=False):
            group.update(stored)
    if about["scaler"]:
        scaler.load_state_dict(about["scaler"])
    return about["step"], best
