"""Attention that lets a test steer a run from outside. It computes what `CoupledAttention` does."""

import multiprocessing
import os
import time
import warnings

import torch

from couplformer.models.attention import CoupledAttention


class Paced(CoupledAttention):
    """Slow while the file named by $PACE exists, so that a test can act in the middle of an epoch."""

    def forward(self, x, mask=None):
        if x.requires_grad and os.path.exists(os.environ.get("PACE", "")):
            time.sleep(0.5)
        return super().forward(x, mask)


class Telling(Paced):
    """Warns of the settings that its process's libraries have taken from the environment."""

    def forward(self, x, mask=None):
        if x.requires_grad and len(x) > 2:  # the driver tries the class on two images
            import huggingface_hub
            from torch._inductor import config

            seen = [
                huggingface_hub.constants.HF_HUB_CACHE,
                len(huggingface_hub.get_token() or ""),
                config.compile_threads,
            ]
            seen += [os.environ.get(name) for name in ("TRITON_PRINT_AUTOTUNING", "TORCH_CUDNN_V8_API_DEBUG")]
            warnings.warn(f"it sees {seen} in process {os.getpid()}", stacklevel=1)
        return super().forward(x, mask)


class Greedy(CoupledAttention):
    """Runs out of memory. But first, if it can remove the file named by $COUPLFORMER_HANG, the second rank hangs."""

    steps = 0

    def forward(self, x, mask=None):
        self.steps += x.requires_grad
        if self.steps == 1:
            warnings.warn(f"NCCL_DEBUG is {os.environ.get('NCCL_DEBUG')}", stacklevel=1)
        if self.steps == 3 and not os.path.exists(os.environ["COUPLFORMER_HANG"]):
            torch.empty(1 << 50, dtype=torch.uint8)
        if self.steps == 4 and torch.distributed.get_rank() == 1:
            os.remove(os.environ["COUPLFORMER_HANG"])
            time.sleep(1000)
        return super().forward(x, mask)


class Unstable(CoupledAttention):
    """Turns NaN in its ninth step."""

    steps = 0

    def forward(self, x, mask=None):
        self.steps += x.requires_grad
        return super().forward(x, mask) * (float("nan") if self.steps >= 9 else 1)


class Cramped(CoupledAttention):
    """Has memory for five images, or after some steps for only three if $FAULT ends in "later"."""

    def forward(self, x, mask=None):
        self.passes = getattr(self, "passes", 0) + x.requires_grad
        is_later = os.environ["FAULT"].endswith("later") and self.passes > 20
        if x.requires_grad and len(x) > (3 if is_later else 5):
            torch.empty(1 << 50, dtype=torch.uint8)
        return super().forward(x, mask)


class LoaderKiller(CoupledAttention):
    """Kills the loader's processes in its seventh step, if it can remove the file named by $FAULT."""

    steps = 0

    def forward(self, x, mask=None):
        self.steps += x.requires_grad
        if self.steps == 7 and os.path.exists(os.environ.get("FAULT", "")):
            os.remove(os.environ["FAULT"])
            (loader,) = (child for child in multiprocessing.active_children() if child.name.startswith("ForkProcess"))
            loader.kill()
        return super().forward(x, mask)
