"""Padding and masks of (B, H, W, C) grids. A mask is as in `attention`."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import statically_known_true


def size_mask(sizes: Tensor, height: int, width: int) -> Tensor:
    """(B, 2) heights and widths as a mask over a padded batch."""
    rows = torch.arange(height, device=sizes.device) < sizes[:, :1]
    columns = torch.arange(width, device=sizes.device) < sizes[:, 1:]
    return rows[:, :, None] & columns[:, None, :]


def shrink(mask: Tensor | None, stride: int) -> Tensor | None:
    """The mask after a strided layer. Keeping each window's first cell rounds valid sizes up."""
    return None if mask is None else mask[:, ::stride, ::stride]


def zero_padding(x: Tensor, mask: Tensor | None) -> Tensor:
    return x if mask is None else x.masked_fill(~mask[..., None], 0)


@torch.compiler.assume_constant_result  # traced, PyTorch 2.11's own answer would be yes under `torch.compile` too
def is_exporting() -> bool:
    return torch.compiler.is_exporting()


def pad_to_multiple(x: Tensor, multiple: int) -> Tensor:
    # Not `-side % multiple`: in this form a tracer's symbolic sizes stay simple, and exporting is much quicker.
    extra_rows, extra_columns = ((side + multiple - 1) // multiple * multiple - side for side in x.shape[1:3])
    fits = extra_rows + extra_columns == 0
    if torch.compiler.is_compiling():  # testing a symbolic size would compile odd and even grids apart, at every stage
        fits = statically_known_true(fits)
    if not is_exporting() and fits:
        return x
    return F.pad(x, (0, 0, 0, extra_columns, 0, extra_rows))


def windows(x: Tensor) -> Tensor:
    """Join each 2x2 window into one cell of four times the width. The grid's sides are even."""
    # Two neighbours in a row are already adjacent in memory, so only the rows need to be interleaved.
    pairs = x.reshape(x.shape[0], x.shape[1], x.shape[2] // 2, 2 * x.shape[3])
    if is_exporting():  # with symbolic sizes, a tracer cannot prove that the reshape below is valid
        return torch.cat([pairs[:, 0::2], pairs[:, 1::2]], dim=-1)
    return pairs.unflatten(1, (-1, 2)).transpose(2, 3).flatten(3)  # one copy, and one in the backward pass


def convolve(conv: nn.Module, x: Tensor) -> Tensor:
    # A (B, H, W, C) grid seen as (B, C, H, W) is the channels-last format, so neither permute copies.
    return conv(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
