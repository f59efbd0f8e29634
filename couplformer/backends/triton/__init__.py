"""The back end on our Triton kernels: bf16, fp16 and float32 on an NVIDIA GPU, or on a CPU in Triton's interpreter."""

import functools
import importlib
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import DropPath
from torch import Tensor, nn

from couplformer.backends import parity
from couplformer.backends.eager import Plain
from couplformer.backends.protocol import SWITCHED_OFF, Attention, is_transformed, switched_off, takes_means
from couplformer.backends.triton import coupled, full, launching, steps
from couplformer.backends.triton.coupled import LONGEST_SIDE
from couplformer.models.attention import CoupledAttention, merge_heads, with_term
from couplformer.precision import DTYPES, product_dtype

OLDEST_CARD = (8, 0)  # the first with bf16 and TF32 tensor cores
WIDEST_LAYER = 8192
LARGEST_GRID = 2**31 // 3  # numbers in one image's grid; the kernels address an image's qkv with 32 bits
MOST_CELLS = 2**30  # they count a batch's cells with 32 bits too
TRIAL = "its trial on this device"

_trial_lock = threading.Lock()  # a trial seeds the random generators, which all threads share


class Triton(Plain):
    """Full attention without an offset bias stays with PyTorch's own fused kernel."""

    name = "triton"

    def declines(self, x: Tensor) -> str | None:
        batch, height, width, channels = x.shape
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
        if batch * height * width > MOST_CELLS:
            return f"a batch has more than {MOST_CELLS:,} cells"
        return why_unusable(x.device, product_dtype(x))

    def block(self, x: Tensor, block: Any, mask: Tensor | None) -> Tensor:
        attn, first, second, mlp = block.attn, block.norm1, block.norm2, block.mlp
        qkv, proj, fc1, fc2 = attn.qkv, attn.proj, mlp.fc1, mlp.fc2
        # Each weight is read once, since a parametrised one is computed at each reading.
        before = first.weight, first.bias, qkv.weight, qkv.bias
        after = second.weight, second.bias, proj.bias, fc1.bias, fc2.bias, proj.weight, fc1.weight, fc2.weight
        drop_path = block.drop_path
        fits = type(drop_path) in (DropPath, nn.Identity) and attn.head_dim <= coupled.WIDEST_HEAD
        if not fits or not _have_usual_shapes(x, attn, before + after):
            return super().block(x, block, mask)

        dtype = product_dtype(x)
        sides = _own_sides(mask)
        if takes_means(attn):
            x, product, v = steps.MeansAndValues.apply(x, sides, *before[:2], first.eps, dtype, *before[2:])
            mixed = _coupled(product, v, attn, mask, sides)
        else:
            x, product = steps.NormLinear.apply(x, *before[:2], first.eps, dtype, *before[2:])
            mixed = _mixed(product, attn, mask, sides)
        kept, kept_scale = _kept_images(mixed, drop_path)
        mlp_kept, _ = _kept_images(mixed, drop_path)
        return steps.EndBlock.apply(x, mixed, kept, mlp_kept, kept_scale, second.eps, torch.is_grad_enabled(), *after)

    def norm(self, x: Tensor, norm: nn.LayerNorm) -> Tensor:
        if not norm.weight.shape == norm.bias.shape == x.shape[3:]:  # the kernel would read past their ends
            return super().norm(x, norm)
        dtype = torch.float32 if x.is_cuda and torch.is_autocast_enabled("cuda") else x.dtype  # as autocast has it
        return steps.Norm.apply(x, norm.weight, norm.bias, norm.eps, dtype).view(x.shape)

    def merge_windows(self, x: Tensor, norm: nn.LayerNorm, linear: nn.Linear) -> Tensor:
        if not norm.weight.shape == norm.bias.shape == (4 * x.shape[3],) or 4 * x.shape[3] > WIDEST_LAYER:
            return super().merge_windows(x, norm, linear)
        dtype = product_dtype(x)
        return steps.NormLinear.apply(x, norm.weight, norm.bias, norm.eps, dtype, linear.weight, linear.bias)[1]

    def attention(self, qkv: Tensor, attn: Attention, mask: Tensor | None) -> Tensor:
        if takes_means(attn) or attn.head_dim > coupled.WIDEST_HEAD or qkv.shape[3] != 3 * attn.heads * attn.head_dim:
            return super().attention(qkv, attn, mask)
        return attn.proj(_mixed(qkv, attn, mask, _own_sides(mask)))


def _have_usual_shapes(x: Tensor, attn: Attention, parameters: tuple[Tensor, ...]) -> bool:
    """Whether nobody has resized a block's parameters. The kernels would read past their ends."""
    dim, hidden = x.shape[3], parameters[7].shape[0]
    vectors = [(dim,)] * 3 + [(hidden,), (dim,)]
    usual = [(dim,), (dim,), (3 * dim, dim), (3 * dim,), *vectors, (dim, dim), (hidden, dim), (dim, hidden)]
    return attn.heads * attn.head_dim == dim and [parameter.shape for parameter in parameters] == usual


def _own_sides(mask: Tensor | None) -> Tensor | None:
    return None if mask is None else torch.stack([mask[:, :, 0].sum(1), mask[:, 0, :].sum(1)], 1)


def _mixed(qkv: Tensor, attn: Attention, mask: Tensor | None, sides: Tensor | None) -> Tensor:
    """Attention up to its projection."""
    if isinstance(attn, CoupledAttention):
        return _coupled(qkv, None, attn, mask, sides)
    fits = attn.radius <= full.LARGEST_RADIUS and attn.head_dim <= full.WIDEST_HEAD and not attn.active_dropout
    if attn.radius and fits and qkv.dtype != torch.float32:  # whose tiles would not fit the registers
        return steps.FullAttention.apply(qkv, attn.gain, attn.cell_bias, sides)
    return merge_heads(attn.attend(*attn.split(qkv), mask, attn.active_dropout))


def _coupled(
    product: Tensor, v: Tensor | None, attn: CoupledAttention, mask: Tensor | None, sides: Tensor | None
) -> Tensor:
    needs_v = attn.value_conv is not None and v is None
    rule = steps.Rule(attn.heads, attn.merge, attn.scale, attn.active_dropout, needs_v, torch.is_grad_enabled())
    factors = _dropout_factors(product if v is None else v, attn.heads, rule.dropout)
    offset_bias = attn.offset_bias or (None, None, None)
    mixed, v_copy = steps.CoupledAttention.apply(product, v, *offset_bias, sides, factors, rule)
    return with_term(mixed, attn.value_term(v_copy if v is None else v, mask))


# PyTorch makes the random draws, in the order of the plain form, so that a seed means the same on every back end.
def _dropout_factors(grid: Tensor, heads: int, dropout: float) -> Tensor | None:
    if not dropout:
        return None
    ones = (grid.new_ones(grid.shape[0], heads, side * side, dtype=torch.float32) for side in grid.shape[1:3])
    return torch.cat([F.dropout(one, dropout) for one in ones], -1)


def _kept_images(like: Tensor, drop_path: nn.Module) -> tuple[Tensor | None, float]:
    if not isinstance(drop_path, DropPath) or not drop_path.training or not drop_path.drop_prob:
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
