"""The kernels as tensor functions. Inputs are float32 on the CPU; grids are (B, H, W, C), and C is a multiple of 8."""

import torch
from torch import Tensor

from couplformer.backends.cpu.library import LANES, Struct, call
from couplformer.backends.protocol import Attention
from couplformer.models.attention import FullAttention, score_scale

ROWS_PER_PARTIAL = 64  # as in pointwise.cpp
PANEL = 16  # as in products.h
KINDS = ("pool", "concat", "mean", "full")  # as in block.h
CONV_SIDES = (3, 5, 7)


def _rows(x: Tensor) -> tuple[int, int]:
    return x.numel() // x.shape[-1], x.shape[-1]


def _evenly_spaced(*grids: Tensor) -> tuple[tuple[Tensor, ...], int]:
    """Return the grids and the distance between their cells. Slices of wider cells, such as q, are not copied."""
    _, height, width, channels = grids[0].shape
    cell = grids[0].stride(2)
    if all(grid.stride() == (height * width * cell, width * cell, cell, 1) for grid in grids):
        return grids, cell
    return tuple(grid.contiguous() for grid in grids), channels


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Both sides of `weight` are multiples of `PANEL`. It is packed at each call, since training changes it."""
    width, depth = weight.shape
    is_transposed = weight.T.is_contiguous()
    bias = weight.new_zeros(width) if bias is None else bias.contiguous()
    y = x.new_empty(*x.shape[:-1], width)
    stored = weight if is_transposed else weight.contiguous()
    call("changing_linear", x.contiguous(), stored, is_transposed, bias, y, x.numel() // depth, depth, width)
    return y


def parameter_gradients(grad: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of such a layer's weight and bias."""
    width = grad.shape[-1]
    weight, bias = x.new_empty(width, x.shape[-1]), x.new_empty(width)
    call("parameter_gradients", grad.contiguous(), x.contiguous(), weight, bias, *_rows(x), width)
    return weight, bias


def norm(x: Tensor, gain: Tensor, bias: Tensor, eps: float) -> Tensor:
    x = x.contiguous()
    y = torch.empty_like(x)
    call("norm", x, gain.contiguous(), bias.contiguous(), y, *_rows(x), float(eps))
    return y


def norm_backward(x: Tensor, gain: Tensor, bias: Tensor, eps: float, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Turns `grad` into x's gradient in place. Returns the forward result and the gradients of gain and bias."""
    x = x.contiguous()
    rows, width = _rows(x)
    y = torch.empty_like(x)
    partials = x.new_zeros(-(-rows // ROWS_PER_PARTIAL), 2, width)
    call("norm_backward", x, gain.contiguous(), bias.contiguous(), grad, y, partials, rows, width, float(eps))
    gain_grad, bias_grad = partials.sum(0)
    return y, gain_grad, bias_grad


def gelu(x: Tensor) -> Tensor:
    y = torch.empty_like(x := x.contiguous())
    call("activate", x, y, x.numel())
    return y


def gelu_backward(x: Tensor, grad: Tensor) -> Tensor:
    """Turns `grad` into x's gradient in place, and returns the forward result."""
    y = torch.empty_like(x := x.contiguous())
    call("activate_backward", x, grad, y, x.numel())
    return y


def pool(qkv: Tensor, heads: int, keep_places: bool) -> tuple[Tensor, Tensor | None]:
    """Each head's largest channel of q and of k as (2, B, heads, H, W), and which channel that was."""
    batch, height, width, channels = qkv.shape
    pooled = qkv.new_empty(2, batch, heads, height, width)
    places = torch.empty_like(pooled, dtype=torch.uint8) if keep_places else None
    call("pool", qkv.contiguous(), pooled, places, batch, height * width, heads, channels // (3 * heads))
    return pooled, places


def pool_backward(pooled_grad: Tensor, places: Tensor, v_grad: Tensor) -> Tensor:
    batch, height, width, channels = v_grad.shape
    heads = places.shape[2]
    grad = v_grad.new_empty(batch, height, width, 3 * channels)
    sizes = batch, height * width, heads, channels // heads
    call("pool_backward", pooled_grad.contiguous(), places, v_grad.contiguous(), grad, *sizes)
    return grad


def mix(maps: Tensor, x: Tensor, vertical: bool, transposed: bool = False) -> Tensor:
    """Apply each head's map along the rows (`vertical`) or the columns. `x` may be a slice of wider cells."""
    batch, height, width, channels = x.shape
    heads = maps.shape[1]
    (x,), cell = _evenly_spaced(x)
    y = x.new_empty(x.shape)
    call("mix", maps.contiguous(), x, y, batch, height, width, heads, channels // heads, cell, vertical, transposed)
    return y


def correlate(a: Tensor, b: Tensor, heads: int, vertical: bool) -> Tensor:
    """Each head's products of a's rows with b's rows (`vertical`), or of their columns."""
    batch, height, width, channels = a.shape
    length = height if vertical else width
    maps = a.new_zeros(batch, heads, length, length)
    (a, b), cell = _evenly_spaced(a, b)
    call("correlate", a, b, maps, batch, height, width, heads, channels // heads, cell, vertical)
    return maps


def concat_scores(qkv: Tensor, heads: int) -> tuple[Tensor, Tensor]:
    """The rows' and the columns' scores under `concat`, before any scale."""
    q, k, _ = qkv.chunk(3, -1)
    return correlate(q, k, heads, vertical=True), correlate(q, k, heads, vertical=False)


def takes_attention(attn: Attention) -> bool:
    """Whether `attend` and the kernel of a whole block can compute it."""
    if attn.head_dim % LANES or attn.active_dropout:
        return False
    if isinstance(attn, FullAttention):
        return attn.radius > 0  # without a bias, PyTorch's fused kernel serves
    return attn.value_conv is None or attn.value_conv.kernel_size[0] in CONV_SIDES


def attention_struct(attn: Attention, batch: int, height: int, width: int) -> Struct:
    """`Attention` of block.h."""
    dim = attn.head_dim
    bias: tuple[Tensor | None, ...]
    if isinstance(attn, FullAttention):
        kind, scales, bias, conv = "full", [dim**-0.5] * 2, (attn.gain, attn.cell_bias, None), None
    else:
        terms = {"pool": (width, height), "concat": (width * dim, height * dim), "mean": (dim, dim)}[attn.merge]
        scales = [score_scale(attn.scale, dim, count) for count in terms]
        kind, bias, conv = attn.merge, attn.offset_bias or (None, None, None), attn.value_conv
    side, taps = (0, None) if conv is None else (conv.kernel_size[0], conv.weight)
    *tables, taps = (None if weight is None else weight.float().contiguous() for weight in (*bias, taps))
    return KINDS.index(kind), batch, height, width, attn.heads, dim, *scales, attn.radius, *tables, side, taps


def attend(qkv: Tensor, attn: Attention) -> Tensor:
    """Attention up to its last projection, for inference without padding. It does not take `mean`."""
    *grid, channels = qkv.shape
    spare, mixed = (qkv.new_empty(*grid, channels // 3) for _ in range(2))
    call("attend", attention_struct(attn, *grid), qkv.contiguous(), spare, mixed)
    return mixed
