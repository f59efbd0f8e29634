"""Attention that meets a fault, to be named in a recipe. $COUPLFORMER_FAULTS is a folder that notes whom it struck."""

import os
import time
import warnings
from pathlib import Path

from couplformer.models.attention import CoupledAttention
from couplformer.training import pulse


class Flaky(CoupledAttention):
    """With one head it has an ECC error once, with two a device-side assert, and with four it hangs once."""

    def forward(self, x, mask=None):
        struck = Path(os.environ["COUPLFORMER_FAULTS"]) / str(self.heads)
        if x.requires_grad and pulse.latest().step == 2 and (self.heads == 2 or not struck.exists()):
            warnings.warn(f"{self.heads} heads see GPUs {os.environ.get('CUDA_VISIBLE_DEVICES')!r}", stacklevel=1)
            with struck.open("a") as file:
                print(os.getpid(), file=file)
            if self.heads == 4:
                time.sleep(600)
            cause = "uncorrectable ECC error encountered" if self.heads == 1 else "device-side assert triggered"
            raise RuntimeError(f"Triton Error [CUDA]: {cause}\nFor debugging consider passing CUDA_LAUNCH_BLOCKING=1")
        return super().forward(x, mask)
