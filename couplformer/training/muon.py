"""Muon (Jordan and others, 2024): momentum whose update is made nearly orthogonal, matrix by matrix.

The update is `torch.optim.Muon`'s with `adjust_lr_fn="match_rms_adamw"`, so AdamW's learning rate and decay carry
over. That class takes no convolutions, and multiplies one matrix at a time in bf16, which most CPUs have to emulate.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

MOMENTUM = 0.95
POLYNOMIAL = (3.4445, -4.775, 2.0315)
ITERATIONS = 5
ADAMW_RMS = 0.2


class Muon(torch.optim.Optimizer):
    def __init__(self, groups: Iterable[dict[str, Any]], lr: float) -> None:
        super().__init__(groups, {"lr": lr, "weight_decay": 0.0})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            alike: dict[torch.Size, list[Tensor]] = {}
            for weight in group["params"]:
                if weight.grad is not None:
                    alike.setdefault(weight.shape, []).append(weight)
            for weights in alike.values():
                self._update(weights, group["lr"], group["weight_decay"])

    def _update(self, weights: list[Any], lr: float | Tensor, decay: float) -> None:
        for weight in weights:
            if not self.state[weight]:
                self.state[weight]["momentum"] = torch.zeros_like(weight)
        momenta = [self.state[weight]["momentum"] for weight in weights]
        gradients = [w.grad for w in weights]
        torch._foreach_lerp_(momenta, gradients, 1 - MOMENTUM)
        ahead = torch.stack(torch._foreach_lerp(gradients, momenta, MOMENTUM))  # Nesterov's look-ahead
        updates = orthogonalised(ahead.flatten(2))
        torch._foreach_mul_(weights, 1 - lr * decay)
        rate = lr * ADAMW_RMS * max(updates.shape[1:]) ** 0.5
        updates = updates.reshape(ahead.shape).to(ahead.dtype)
        if isinstance(rate, Tensor):  # on a GPU
            torch._foreach_sub_(weights, (rate * updates).unbind())
        else:
            torch._foreach_add_(weights, updates.unbind(), alpha=-rate)


def orthogonalised(matrices: Tensor) -> Tensor:
    """Move the singular values of each matrix in a stack close to 1, by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalised(matrices.mT).mT
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    if x.is_cuda:
        x = x.bfloat16()
    a, b, c = POLYNOMIAL
    for _ in range(ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x
