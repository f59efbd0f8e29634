"""The optimisers and their schedule."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import torch
from timm.optim import param_groups_layer_decay, param_groups_weight_decay
from torch import nn

from couplformer import user_code
from couplformer.training.muon import Muon

if TYPE_CHECKING:  # the check trains without pydantic
    from couplformer_settings.training import TrainSettings

DETECTORS_OUTPUTS = ("rpn.head.cls_logits.", "rpn.head.bbox_pred.", "roi_heads.box_predictor.", "box_predictor.")


def make_optimizers(model: nn.Module, settings: TrainSettings) -> list[torch.optim.Optimizer]:
    """Biases, norms and position tables are exempt from weight decay. What Muon does not take stays with AdamW."""
    exempt = model.no_weight_decay() if hasattr(model, "no_weight_decay") else ()  # type: ignore[operator]
    if settings.layer_decay == 1:
        groups = param_groups_weight_decay(model, settings.weight_decay, no_weight_decay_list=exempt)
    else:  # each group gets an `lr_scale`
        decay = settings.layer_decay ** getattr(model, "layer_decay_power", 1)
        groups = param_groups_layer_decay(model, settings.weight_decay, no_weight_decay_list=exempt, layer_decay=decay)
    if user_code.name_of(settings.optimizer):
        return [user_code.build(settings.optimizer, torch.optim.Optimizer, groups, lr=settings.lr)]
    device = next(model.parameters()).device
    if settings.optimizer == "sgd":
        return [_sgd(_with_rates(groups, settings.lr, device), settings)]
    hidden = _hidden_weights(model) if settings.optimizer == "muon" else set()
    for_adamw, for_muon = (
        [group | {"params": [p for p in group["params"] if (p in hidden) == is_hidden]} for group in groups]
        for is_hidden in (False, True)
    )
    for_adamw, for_muon = (_with_rates(some, settings.lr, device) for some in (for_adamw, for_muon))
    adamw = torch.optim.AdamW(for_adamw, settings.lr, fused=True, capturable=device.type == "cuda")
    # A fused step is no slower for being recordable, so PyTorch's warning that it might be does not apply.
    adamw._warned_capturable_if_run_uncaptured = True
    return [adamw, Muon(for_muon, settings.lr)] if hidden else [adamw]


def is_users(optimizer: torch.optim.Optimizer) -> bool:
    return type(optimizer) not in (torch.optim.AdamW, torch.optim.SGD, Muon)


def _with_rates(groups: list[dict[str, Any]], lr: float, device: torch.device) -> list[dict[str, Any]]:
    """On a GPU, a replayed step has to read its learning rate there."""
    if device.type != "cuda":
        return groups
    return [group | {"lr": torch.full((), lr, device=device)} for group in groups]


def _sgd(groups: list[dict[str, Any]], settings: TrainSettings) -> torch.optim.SGD:
    sgd = torch.optim.SGD(groups, settings.lr, momentum=settings.momentum, fused=True)
    # The fused step would make these itself, but leaves them unwritten if fp16 skips the first step.
    for group in sgd.param_groups if settings.momentum else ():
        for parameter in group["params"]:
            sgd.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return sgd


def set_learning_rate(optimizers: list[torch.optim.Optimizer], lr: float) -> None:
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            if isinstance(group["lr"], torch.Tensor):
                group["lr"].fill_(lr * group.get("lr_scale", 1))
            else:
                group["lr"] = lr * group.get("lr_scale", 1)


class Together:
    """Several optimisers as one, so that the loss scaler skips an overflowing step in all of them or in none."""

    def __init__(self, optimizers: list[torch.optim.Optimizer]) -> None:
        self.optimizers = optimizers

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def step(self) -> None:
        for optimizer in self.optimizers:
            optimizer.step()


def _hidden_weights(model: nn.Module) -> set[torch.Tensor]:
    """The matrices from features to features: not the first layer, the outputs, or a depthwise convolution."""
    layers = [
        (f"{name}.", part.weight) for name, part in model.named_modules() if isinstance(part, nn.Linear | nn.Conv2d)
    ]
    inner = (weight for name, weight in layers[1:-1] if not name.startswith(DETECTORS_OUTPUTS))
    return {weight for weight in inner if min(weight.shape[:2]) > 1 and weight.requires_grad}


def total_steps(settings: TrainSettings, steps_per_epoch: int) -> int:
    steps = settings.epochs * steps_per_epoch
    return min(steps, settings.max_steps or steps)


def learning_rate(settings: TrainSettings, step: int, steps_per_epoch: int) -> float:
    """Linear warm-up, then a cosine, a line or tenfold drops. Warm-up takes at most half of the run."""
    total = total_steps(settings, steps_per_epoch)
    warmup = round(settings.warmup_epochs * steps_per_epoch) if settings.warmup_steps is None else settings.warmup_steps
    warmup = min(warmup, total // 2)
    if step < warmup:
        return settings.lr * (step + 1) / warmup
    if settings.lr_drops is not None:
        return max(
            settings.min_lr, settings.lr / 10 ** sum(step >= round(share * total) for share in settings.lr_drops)
        )
    done = (step - warmup) / (total - warmup)
    remaining = 1 - done if settings.schedule == "linear" else 0.5 * (1 + math.cos(math.pi * done))
    return settings.min_lr + (settings.lr - settings.min_lr) * remaining
