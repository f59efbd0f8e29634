"""The parts of the network around attention. Grids are (B, H, W, C); masks are as in `attention`."""

import math

import torch
import torch.nn.functional as F
from timm.layers import DropPath
from torch import Tensor, nn

from couplformer import kernels
from couplformer.models import lean
from couplformer.models.attention import CoupledAttention, FullAttention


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


def pad_to_multiple(x: Tensor, multiple: int) -> Tensor:
    # Not `-side % multiple`: in this form a tracer's symbolic sizes stay simple, and exporting is much quicker.
    extra_rows, extra_columns = ((side + multiple - 1) // multiple * multiple - side for side in x.shape[1:3])
    if not torch.compiler.is_exporting() and extra_rows == extra_columns == 0:
        return x
    return F.pad(x, (0, 0, 0, extra_columns, 0, extra_rows))


def _convolve(conv: nn.Module, x: Tensor) -> Tensor:
    # A (B, H, W, C) grid seen as (B, C, H, W) is the channels-last format, so neither permute copies.
    return conv(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


class PatchStem(nn.Module):
    def __init__(self, in_chans: int, dim: int, patch_size: int) -> None:
        super().__init__()
        self.patch_size = patch_size
        self.proj = nn.Conv2d(in_chans, dim, patch_size, stride=patch_size)
        self.norm = nn.LayerNorm(dim)

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        return self.norm(_convolve(self.proj, pad_to_multiple(zero_padding(x, mask), self.patch_size)))


class ConvStem(nn.Module):
    """3x3 convolutions, each halving the grid and doubling the width, until the stride is `patch_size`."""

    def __init__(self, in_chans: int, dim: int, patch_size: int) -> None:
        super().__init__()
        steps = max(1, int(math.log2(patch_size)))
        widths = [in_chans] + [max(1, dim >> step) for step in reversed(range(steps))]
        self.stride = min(2, patch_size)
        self.convs = nn.ModuleList(nn.Conv2d(a, b, 3, self.stride, 1) for a, b in zip(widths, widths[1:], strict=False))
        self.norms = nn.ModuleList(nn.LayerNorm(width) for width in widths[1:])

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        for number, (conv, norm) in enumerate(zip(self.convs, self.norms, strict=True)):
            x = norm(_convolve(conv, zero_padding(F.gelu(x) if number else x, mask)))
            mask = shrink(mask, self.stride)
        return x


class SinePositions(nn.Module):
    """Half of the channels encode the row and half the column. A cell's code does not depend on the grid's size."""

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        _, height, width, dim = x.shape
        rows = F.pad(self._waves(height, dim // 2, x), (0, dim - dim // 2))
        columns = F.pad(self._waves(width, dim - dim // 2, x), (dim // 2, 0))
        return x + (rows[:, None] + columns)

    @staticmethod
    def _waves(length: int, channels: int, like: Tensor) -> Tensor:
        dtype = torch.promote_types(like.dtype, torch.float32)
        channel = torch.arange(channels, device=like.device)
        frequency = 10_000.0 ** (-(channel - channel % 2).to(dtype) / max(1, channels))
        angle = torch.arange(length, device=like.device, dtype=dtype)[:, None] * frequency
        return torch.where(channel % 2 == 0, angle.sin(), angle.cos()).to(like.dtype)


class LearnedPositions(nn.Module):
    """A table that is resampled bilinearly to each image's own grid."""

    def __init__(self, dim: int, grid: tuple[int, int]) -> None:
        super().__init__()
        self.table = nn.Parameter(nn.init.trunc_normal_(torch.empty(*grid, dim), std=0.02))

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        if mask is None:
            mask = torch.ones_like(x[:1, :, :, 0], dtype=torch.bool)
        # Two small matrices per image do what `F.interpolate` could only do one image at a time.
        rows = self._resampling(mask[:, :, 0], self.table.shape[0])
        columns = self._resampling(mask[:, 0, :], self.table.shape[1])
        by_rows = (rows @ self.table.flatten(1)).unflatten(-1, self.table.shape[1:])
        return x + columns[:, None] @ by_rows

    def _resampling(self, valid: Tensor, source_length: int) -> Tensor:
        dtype = torch.promote_types(self.table.dtype, torch.float32)
        centres = torch.arange(valid.shape[1], device=valid.device, dtype=dtype) + 0.5
        source = (centres * source_length / valid.sum(1, keepdim=True, dtype=dtype) - 0.5).clamp(0, source_length - 1)
        distance = source[..., None] - torch.arange(source_length, device=valid.device, dtype=dtype)
        return (1 - distance.abs()).clamp(min=0).to(self.table.dtype)


def windows(x: Tensor, mask: Tensor | None) -> Tensor:
    """Each 2x2 window as one cell of four times the width."""
    x = pad_to_multiple(zero_padding(x, mask), 2)
    # Two neighbours in a row are already adjacent in memory, so only the rows need to be interleaved.
    pairs = x.reshape(x.shape[0], x.shape[1], x.shape[2] // 2, 2 * x.shape[3])
    return torch.cat([pairs[:, 0::2], pairs[:, 1::2]], dim=-1)


class PatchMerging(nn.Module):
    """Each 2x2 window becomes one cell of twice the width."""

    implementation = "native"

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(4 * dim)
        self.reduction = nn.Linear(4 * dim, 2 * dim, bias=False)

    def is_standard(self) -> bool:
        return lean.is_untouched(self.norm, nn.LayerNorm, biased=True) and lean.is_untouched(self.reduction, nn.Linear)

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        if self.implementation == "plain" or not self.is_standard():
            return self.reduction(self.norm(windows(x, mask)))
        native = self.implementation == "native" and kernels.takes(x)
        return lean.norm_linear(windows(x, mask), self.norm, self.reduction, native)


class Mlp(nn.Module):
    def __init__(self, dim: int, hidden: int) -> None:
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(dim, hidden), nn.Linear(hidden, dim)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(F.gelu(self.fc1(x)))


class Block(nn.Module):
    implementation = "native"

    def __init__(self, dim: int, attention: nn.Module, mlp_ratio: float, drop_path: float) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(dim)
        self.attn = attention
        self.norm2 = nn.LayerNorm(dim)
        self.mlp = Mlp(dim, max(1, int(dim * mlp_ratio)))
        self.drop_path = DropPath(drop_path)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        if self.implementation != "plain" and self.is_standard():
            return self._lean_forward(x, mask, self.attn)  # type: ignore[arg-type]
        x = x + self.drop_path(self.attn(self.norm1(x), mask))
        return x + self.drop_path(self.mlp(self.norm2(x)))

    def _lean_forward(self, x: Tensor, mask: Tensor | None, attn: CoupledAttention | FullAttention) -> Tensor:
        native = self.implementation == "native" and kernels.takes(x)
        x = x + self.drop_path(lean.attention(lean.norm_linear(x, self.norm1, attn.qkv, native), attn, mask, native))
        hidden = lean.norm_linear(x, self.norm2, self.mlp.fc1, native)
        return x + self.drop_path(lean.gelu_linear(hidden, self.mlp.fc2, native))

    def is_standard(self) -> bool:
        attn, mlp = self.attn, self.mlp
        return (
            lean.is_untouched(attn, CoupledAttention, FullAttention)
            and lean.is_untouched(mlp, Mlp)
            and all(lean.is_untouched(norm, nn.LayerNorm, biased=True) for norm in (self.norm1, self.norm2))
            and all(
                lean.is_untouched(linear, nn.Linear, biased=True) for linear in (attn.qkv, attn.proj, mlp.fc1, mlp.fc2)
            )
        )


class GlobalPool(nn.Module):
    """The mean over an image's cells (`avg`), or a mean with learned softmax weights (`attn`)."""

    def __init__(self, dim: int, kind: str) -> None:
        super().__init__()
        self.kind = kind
        self.score = nn.Linear(dim, 1, bias=False) if kind == "attn" else None  # a softmax would ignore the bias

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        if not self.kind:
            return x
        cells = x.flatten(1, 2)
        scores = torch.zeros_like(cells[..., :1]) if self.score is None else self.score(cells)
        if mask is not None:
            scores = scores.masked_fill(~mask.flatten(1)[..., None], -torch.inf)
        return (scores.softmax(1) * cells).sum(1)
