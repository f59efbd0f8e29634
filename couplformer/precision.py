"""The number formats that a model computes in."""

import contextlib
from collections.abc import Iterator

import torch

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def compute_dtype(precision: str, device: torch.device) -> torch.dtype:
    if precision != "auto":
        return DTYPES[precision]
    if device.type != "cuda":
        return torch.float32
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16


def autocast(dtype: torch.dtype, device: torch.device) -> torch.autocast:
    enabled = dtype != torch.float32
    return torch.autocast(device.type if enabled else "cpu", dtype if enabled else None, enabled=enabled)


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    """By default a recent GPU rounds the inputs of float32 convolutions to 10 bits."""
    before, torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.allow_tf32, False
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = before
