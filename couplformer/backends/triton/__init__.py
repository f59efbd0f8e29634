"""The back end on our Triton kernels: bf16, fp16 and float32 on an NVIDIA GPU, or on a CPU in Triton's interpreter."""

import functools
import importlib
import threading
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.nn.functional as F
from timm.layers import DropPath
from torch import Tensor, nn

from couplformer.backends import parity
from couplformer.backends.eager import Plain
from couplformer.backends.protocol import SWITCHED_OFF, Attention, is_transformed, switched_off
from couplformer.backends.triton import launching, steps
from couplformer.backends.triton.attention import LONGEST_SIDE, WIDEST_HEAD
from couplformer.models.attention import CoupledAttention
from couplformer.precision import DTYPES, product_dtype

OLDEST_CARD = (8, 0)  # the first with bf16 and TF32 tensor cores
WIDEST_LAYER = 8192
LARGEST_GRID = 2**31 // 3  # numbers in one image's grid; the kernels address an image's qkv with 32 bits
TRIAL = "its trial on this device"

_trial_lock = threading.Lock()  # a trial seeds the random generators, which all threads share


class Triton(Plain):
    """Full attention stays with PyTorch's own fused kernel."""

    name = "triton"

    def declines(self, x: Tensor) -> str | None:
        _, height, width, channels = x.shape
        if x.dtype not in DTYPES.values():
            return f"it has no kernels for {x.dtype}"
        if is_transformed():
            return "exporters and torch.func do not know its operators"
        if x.numel() == 0:
            return "the batch is empty"
        if height > LONGEST_SIDE or width > LONGEST_SIDE:
            return f"a grid has more than {LONGEST_SIDE} cells a side"
        if channels > WIDEST_LAYER or height * width * channels > LARGEST_GRID:
            return f"a layer has more than {WIDEST_LAYER} channels, or {LARGEST_GRID:,} numbers for one image"
        return why_unusable(x.device, product_dtype(x))

    def norm_linear(self, x: Tensor, norm: nn.LayerNorm, linear: nn.Linear) -> tuple[Tensor, Tensor]:
        if not norm.weight.shape == norm.bias.shape == x.shape[-1:]:  # the kernel would read past their ends
            return super().norm_linear(x, norm, linear)
        dtype = product_dtype(x)
        return steps.NormLinear.apply(x, norm.weight, norm.bias, norm.eps, dtype, linear.weight, linear.bias)

    def add_attention(
        self, x: Tensor, qkv: Tensor, attn: Attention, mask: Tensor | None, drop_path: nn.Module
    ) -> Tensor:
        if not isinstance(attn, CoupledAttention) or attn.head_dim > WIDEST_HEAD or not _fits(x, attn.proj, drop_path):
            return super().add_attention(x, qkv, attn, mask, drop_path)
        rule = steps.Rule(attn.heads, attn.merge, attn.scale, attn.active_dropout, torch.is_grad_enabled())
        offset_bias = attn.offset_bias or (None, None, None)
        factors = _dropout_factors(qkv, attn.heads, rule.dropout)
        kept, kept_scale = _kept_images(qkv, drop_path)
        term = attn.value_term(qkv, mask)
        return steps.AddAttention.apply(
            x, qkv, term, *offset_bias, mask, factors, rule, kept, kept_scale, attn.proj.weight, attn.proj.bias
        )

    def add_gelu_linear(self, x: Tensor, hidden: Tensor, linear: nn.Linear, drop_path: nn.Module) -> Tensor:
        if not _fits(x, linear, drop_path):
            return super().add_gelu_linear(x, hidden, linear, drop_path)
        return steps.AddGeluLinear.apply(x, hidden, *_kept_images(hidden, drop_path), linear.weight, linear.bias)


def _fits(x: Tensor, linear: nn.Linear, drop_path: nn.Module) -> bool:
    """Whether the residual kernel can end this branch."""
    return type(drop_path) is DropPath and linear.bias.shape == linear.weight.shape[:1] == x.shape[-1:]


# PyTorch makes the random draws, in the order of the plain form, so that a seed means the same on every back end.
def _dropout_factors(qkv: Tensor, heads: int, dropout: float) -> Tensor | None:
    if not dropout:
        return None
    ones = (qkv.new_ones(qkv.shape[0], heads, side * side, dtype=torch.float32) for side in qkv.shape[1:3])
    return torch.cat([F.dropout(one, dropout) for one in ones], -1)


def _kept_images(like: Tensor, drop_path: DropPath) -> tuple[Tensor | None, float]:
    if not drop_path.training or not drop_path.drop_prob:
        return None, 1.0
    share = 1 - drop_path.drop_prob
    return like.new_empty(like.shape[0]).bernoulli_(share), 1 / share if share and drop_path.scale_by_keep else 1.0


@torch.compiler.assume_constant_result  # so that it is called while tracing, and is no part of the graph
def why_unusable(device: torch.device, dtype: torch.dtype) -> str | None:
    """Say what is wrong with the kernels on this device. They are tried once for each device and type."""
    if switched_off():
        return SWITCHED_OFF
    if launching.is_diverted():
        return None
    with _trial_lock:
        return _verdict(device, dtype)


@functools.cache
def _verdict(device: torch.device, dtype: torch.dtype) -> str | None:
    try:
        is_interpreted = importlib.import_module("triton").knobs.runtime.interpret
        if device.type != "cuda" and not (device.type == "cpu" and is_interpreted):
            return "it needs an NVIDIA GPU, or TRITON_INTERPRET=1 on a CPU"
        if device.type == "cuda" and (card := torch.cuda.get_device_capability(device)) < OLDEST_CARD:
            return (
                f"it needs compute capability {OLDEST_CARD[0]}.{OLDEST_CARD[1]}, and this GPU has {card[0]}.{card[1]}"
            )
        # A new thread has none of the caller's modes: no_grad, autocast, a checkpoint's hooks, a tracer.
        with ThreadPoolExecutor(1) as thread:
            worst = thread.submit(parity.compare, TRITON, device, dtype).result()
    except ModuleNotFoundError as error:
        return f"{error.name} is not installed"
    except torch.OutOfMemoryError:  # no verdict on the kernels, so none is kept
        raise
    except Exception as error:  # Triton may lack a C compiler, or fail to compile for this card
        return f"{TRIAL} failed with {type(error).__name__}: {' '.join(str(error).split())[-300:]}"
    return None if worst.is_close else f"{TRIAL} gave a wrong result: {worst}"


TRITON = Triton()
