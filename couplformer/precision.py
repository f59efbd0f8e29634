"""The number formats that a model computes in."""

import contextlib
from collections.abc import Iterator
from typing import Any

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


def product_dtype(x: torch.Tensor) -> torch.dtype:
    """The type that a linear layer would multiply `x` in, here and now."""
    kind = x.device.type
    return torch.get_autocast_dtype(kind) if kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind) else x.dtype


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    """Keep float32 products and convolutions from rounding their inputs to 10 bits, as a recent GPU may.

    PyTorch has an older and a newer set of flags for this. Reading an older flag raises if the newer one disagrees,
    so both are set, unless the caller has already made them disagree.
    """
    cudnn = torch.backends.cudnn
    newer: tuple[Any, ...] = (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul, cudnn.conv, cudnn.rnn)  # type: ignore[attr-defined]
    with contextlib.ExitStack() as undo:
        for flags in newer:
            undo.callback(setattr, flags, "fp32_precision", flags.fp32_precision)
        with contextlib.suppress(RuntimeError):
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        with contextlib.suppress(RuntimeError):
            undo.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
            cudnn.allow_tf32 = False
        for flags in newer:
            flags.fp32_precision = "ieee"
        yield
