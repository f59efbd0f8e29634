"""From pixels to the first grid: the stems and the position codes."""

import itertools
import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from couplformer.models.grids import convolve, pad_to_multiple, shrink, zero_padding


class PatchStem(nn.Module):
    def __init__(self, in_chans: int, dim: int, patch_size: int) -> None:
        super().__init__()
        self.patch_size = patch_size
        self.proj = nn.Conv2d(in_chans, dim, patch_size, stride=patch_size)
        self.norm = nn.LayerNorm(dim)

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        return self.norm(convolve(self.proj, pad_to_multiple(zero_padding(x, mask), self.patch_size)))


class ConvStem(nn.Module):
    """3x3 convolutions, each halving the grid and doubling the width, until the stride is `patch_size`."""

    def __init__(self, in_chans: int, dim: int, patch_size: int) -> None:
        super().__init__()
        widths = _widths(in_chans, dim, patch_size)
        self.stride = min(2, patch_size)
        self.convs = nn.ModuleList(nn.Conv2d(a, b, 3, self.stride, 1) for a, b in itertools.pairwise(widths))
        self.norms = nn.ModuleList(nn.LayerNorm(width) for width in widths[1:])

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        for number, (conv, norm) in enumerate(zip(self.convs, self.norms, strict=True)):
            x = norm(convolve(conv, zero_padding(F.gelu(x) if number else x, mask)))
            mask = shrink(mask, self.stride)
        return x


class PooledStem(nn.Module):
    """Like `ConvStem`, but each convolution sees every position, and max pooling and batch norm follow it."""

    def __init__(self, in_chans: int, dim: int, patch_size: int) -> None:
        super().__init__()
        widths = _widths(in_chans, dim, patch_size)
        self.stride = min(2, patch_size)
        self.convs = nn.ModuleList(nn.Conv2d(a, b, 3, 1, 1, bias=False) for a, b in itertools.pairwise(widths))
        self.batch_norms = nn.ModuleList(nn.BatchNorm2d(width) for width in widths[1:])
        self.norm = nn.LayerNorm(dim)

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        for conv, norm in zip(self.convs, self.batch_norms, strict=True):
            # A window at an odd edge is filled with zeros, as it would be in a padded batch.
            x = pad_to_multiple(zero_padding(convolve(conv, zero_padding(x, mask)), mask), self.stride)
            x = F.gelu(norm(F.max_pool2d(x.permute(0, 3, 1, 2), self.stride))).permute(0, 2, 3, 1)
            mask = shrink(mask, self.stride)
        return self.norm(x)


def _widths(in_chans: int, dim: int, patch_size: int) -> list[int]:
    return [in_chans] + [max(1, dim >> step) for step in reversed(range(max(1, int(math.log2(patch_size)))))]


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
