"""AdamW, its schedule, and the precision that it runs in."""

import math

import torch
from timm.optim import param_groups_weight_decay
from torch import nn

from couplformer.training.settings import TrainSettings

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def make_optimizer(model: nn.Module, settings: TrainSettings) -> torch.optim.Optimizer:
    """Biases, norms and position tables are exempt from weight decay."""
    exempt = model.no_weight_decay() if hasattr(model, "no_weight_decay") else ()  # type: ignore[operator]
    groups = param_groups_weight_decay(model, settings.weight_decay, no_weight_decay_list=exempt)
    return torch.optim.AdamW(groups, settings.lr, fused=True)


def total_steps(settings: TrainSettings, steps_per_epoch: int) -> int:
    steps = settings.epochs * steps_per_epoch
    return min(steps, settings.max_steps or steps)


def learning_rate(settings: TrainSettings, step: int, steps_per_epoch: int) -> float:
    """Linear warm-up, then a cosine or tenfold drops. Warm-up takes at most half of a run that was cut short."""
    total = total_steps(settings, steps_per_epoch)
    warmup = round(settings.warmup_epochs * steps_per_epoch) if settings.warmup_steps is None else settings.warmup_steps
    warmup = min(warmup, total // 2)
    if step < warmup:
        return settings.lr * (step + 1) / warmup
    if settings.lr_drops is not None:
        return max(
            settings.min_lr, settings.lr / 10 ** sum(step >= round(share * total) for share in settings.lr_drops)
        )
    remaining = 0.5 * (1 + math.cos(math.pi * (step - warmup) / (total - warmup)))
    return settings.min_lr + (settings.lr - settings.min_lr) * remaining


def compute_dtype(precision: str, device: torch.device) -> torch.dtype:
    if precision != "auto":
        return DTYPES[precision]
    if device.type != "cuda":
        return torch.float32
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16


def autocast(dtype: torch.dtype, device: torch.device) -> torch.autocast:
    enabled = dtype != torch.float32
    return torch.autocast(device.type if enabled else "cpu", dtype if enabled else None, enabled=enabled)
