"""The part of the check that compares each back end's steps with the plain form."""

from typing import Any

import torch

from couplformer import backends, precision
from couplformer.backends import parity
from couplformer.backends.triton import TRIAL
from couplformer.check.processes import FAILED, OK
from couplformer.hardware import choose_device


def parity_of_back_ends(device: torch.device) -> dict[str, Any]:
    """Compare each back end of the device with the plain form, in each number format, at full-size grids too."""
    device = choose_device(str(device))
    kernels, _ = backends.native_choices(device)
    dtypes = precision.DTYPES if device.type == "cuda" else {"fp32": torch.float32}
    rows = []
    for backend in (kernels, backends.LEAN):
        for name, dtype in dtypes.items():
            with precision.autocast(dtype, device):
                reason = backend.declines(torch.zeros(1, 1, 1, 8, device=device))
            if reason:
                # An old card only costs speed. Kernels that should work on this one and do not are a fault.
                status = FAILED if reason.startswith(TRIAL) else "unavailable"
            else:
                # PyTorch's own 16-bit gradients of long sums are too coarse for the tolerance, or overflow.
                full_size = backend is kernels or dtype == torch.float32
                worst = parity.compare(backend, device, dtype, full_size)
                status = OK if worst.is_close else FAILED
                reason = str(worst)
            rows.append({"backend": backend.name, "precision": name, "status": status, "detail": reason})
    return {"rows": rows, "status": FAILED if any(row["status"] == FAILED for row in rows) else OK}
