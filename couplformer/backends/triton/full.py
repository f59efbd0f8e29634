"""Full attention with an offset bias, in 16 bits: from the packed (B, H, W, 3C) qkv to the mixed values, and back.

PyTorch's fused attention would need the bias written out, with a number for each pair of cells.
"""

from typing import Any

import torch
from torch import Tensor

from couplformer.backends.triton.launching import ceil_div, launch, operator, power_of_two, shapes_of, warps

TILE_SIDE = 8  # as in kernels/full.py
WIDEST_HEAD = 64
LARGEST_RADIUS = 15  # a program holds its part of the table's gradient in registers


@operator
def full_attention(qkv: Tensor, sides: Tensor | None, gain: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mixed values, and what the backward pass needs of each softmax."""
    results = _new_results(qkv, gain)
    _launch("full.attend", (qkv.contiguous(), sides, gain.contiguous(), table.contiguous(), *results))
    return results


@shapes_of(full_attention)
def _(qkv: Tensor, sides: Tensor | None, gain: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
    return _new_results(qkv, gain)


@operator
def full_attention_backward(
    mixed_grad: Tensor, qkv: Tensor, sides: Tensor | None, gain: Tensor, table: Tensor, mixed: Tensor, log_sums: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of qkv, the gain and the table."""
    batch, height, width, channels = mixed.shape
    heads, side, _ = table.shape
    inputs = qkv.contiguous(), sides, gain.contiguous(), table.contiguous()
    mixed_grad = mixed_grad.contiguous()
    qkv_grad = qkv.new_empty(qkv.shape)
    q_grad, kv_grad = qkv_grad.split([channels, 2 * channels], -1)
    drifts = torch.empty_like(log_sums)
    bias_sums = log_sums.new_empty(batch, heads, _tiles(height, width), side * side + 1)
    entries = max(16, power_of_two(side))
    _launch("full.queries_backward", (*inputs, mixed, mixed_grad, log_sums, q_grad, drifts, bias_sums), ENTRIES=entries)
    _launch("full.keys_backward", (*inputs, mixed_grad, log_sums, drifts, kv_grad))
    return qkv_grad, bias_sums[..., -1].sum((0, 2)), bias_sums[..., :-1].sum((0, 2)).view(table.shape)


@shapes_of(full_attention_backward)
def _(mixed_grad: Tensor, qkv: Tensor, sides: Any, gain: Tensor, table: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return qkv.new_empty(qkv.shape), *(part.new_empty(part.shape, dtype=torch.float32) for part in (gain, table))


def _new_results(qkv: Tensor, gain: Tensor) -> tuple[Tensor, Tensor]:
    batch, height, width, channels = qkv.shape
    log_sums = qkv.new_empty(batch, gain.shape[0], height, width, dtype=torch.float32)
    return qkv.new_empty(batch, height, width, channels // 3), log_sums


def _tiles(height: int, width: int) -> int:
    return ceil_div(height, TILE_SIDE) * ceil_div(width, TILE_SIDE)


def _launch(kernel: str, tensors: tuple[Any, ...], **constants: int) -> None:
    """`tensors` start with qkv, sides, gain and table."""
    batch, height, width, channels = tensors[0].shape
    heads, side, _ = tensors[3].shape
    head_dim = channels // (3 * heads)
    launch(
        kernel,
        batch * heads * _tiles(height, width),
        tensors,
        (height, width, head_dim**-0.5),
        HEADS=heads,
        D=head_dim,
        PADDED=max(16, power_of_two(head_dim)),
        RADIUS=side // 2,
        **constants,
        **warps(4),
        num_stages=1,
    )
