"""Attention that lets a test steer a run from outside. It computes what `CoupledAttention` does."""

import os
import time

import torch

from couplformer.models.attention import CoupledAttention


class Paced(CoupledAttention):
    """Slow while the file named by $PACE exists, so that a test can act in the middle of an epoch."""

    def forward(self, x, mask=None):
        if x.requires_grad and os.path.exists(os.environ.get("PACE", "")):
            time.sleep(0.5)
        return super().forward(x, mask)


class Greedy(CoupledAttention):
    def forward(self, x, mask=None):
        if x.requires_grad:
            torch.empty(1 << 50, dtype=torch.uint8)
        return super().forward(x, mask)


class Unstable(CoupledAttention):
    """Turns NaN in its ninth step."""

    steps = 0

    def forward(self, x, mask=None):
        self.steps += x.requires_grad
        return super().forward(x, mask) * (float("nan") if self.steps >= 9 else 1)
