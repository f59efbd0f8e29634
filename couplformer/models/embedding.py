"""From pixels to the first grid: the stems and the position codes."""

import itertools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from couplformer.backends import CPU
from couplformer.backends.cpu.convolution import convolve_and_pool, takes_convolution
from couplformer.models.grids import convolve, pad_to_multiple, shrink, zero_padding
from couplformer.models.layers import BackendLayer, is_untouched


class PatchStem(BackendLayer):
    def __init__(self, in_chans: int, dim: int, patch_size: int) -> None:
        super().__init__()
        self.patch_size = patch_size
        self.proj = nn.Conv2d(in_chans, dim, patch_size, stride=patch_size)
        self.norm = nn.LayerNorm(dim)

    def is_standard(self) -> bool:
        return is_untouched(self.norm, nn.LayerNorm, biased=True)

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        x = convolve(self.proj, pad_to_multiple(zero_padding(x, mask), self.patch_size))
        backend = self.backend_for(x)
        return self.norm(x) if backend is None else backend.norm(x, self.norm)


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


class PooledStem(BackendLayer):
    """Like `ConvStem`, but each convolution sees every position, and max pooling and batch norm follow it."""

    def __init__(self, in_chans: int, dim: int, patch_size: int) -> None:
        super().__init__()
        widths, self.strides = self.layout(in_chans, dim, patch_size)
        self.convs = nn.ModuleList(nn.Conv2d(a, b, 3, 1, 1, bias=False) for a, b in itertools.pairwise(widths))
        self.batch_norms = nn.ModuleList(nn.BatchNorm2d(width) for width in widths[1:])
        self.norm = nn.LayerNorm(dim)

    @staticmethod
    def layout(in_chans: int, dim: int, patch_size: int) -> tuple[list[int], list[int]]:
        """The widths before and after the convolutions, and the stride of the pooling after each."""
        widths = _widths(in_chans, dim, patch_size)
        return widths, [min(2, patch_size)] * (len(widths) - 1)

    def is_standard(self) -> bool:
        return all(map(_is_plain_3x3, self.convs))

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        for conv, norm, stride in zip(self.convs, self.batch_norms, self.strides, strict=True):
            x = F.gelu(norm(self._pooled(conv, x, mask, stride))).permute(0, 2, 3, 1)
            mask = shrink(mask, stride)
        return self.norm(x)

    def _pooled(self, conv: Any, x: Tensor, mask: Tensor | None, stride: int) -> Tensor:
        """The convolution after its pooling, as (B, C, H, W)."""
        if mask is None and x.is_cpu and self.backend_for(x) is CPU and x.shape[1] % 2 == x.shape[2] % 2 == 0:
            weight = conv.weight  # once, since a parametrisation such as the spectral norm takes a step at each read
            if takes_convolution(x, weight):
                return convolve_and_pool(x, weight, pools=stride > 1).permute(0, 3, 1, 2)
        # A window at an odd edge is filled with zeros, as it would be in a padded batch.
        x = pad_to_multiple(zero_padding(convolve(conv, zero_padding(x, mask)), mask), stride).permute(0, 3, 1, 2)
        return F.max_pool2d(x, stride) if stride > 1 else x


def _is_plain_3x3(conv: Any) -> bool:
    if not is_untouched(conv, nn.Conv2d):
        return False
    found = conv.kernel_size, conv.padding, conv.stride, conv.dilation, conv.padding_mode, conv.groups
    return found == ((3, 3), (1, 1), (1, 1), (1, 1), "zeros", 1) and conv.bias is None


class Whitening(nn.Module):
    """Turns each 2x2 window into 8 numbers for each channel, in which fine detail is as strong as brightness.

    Cosines across rows, columns and colours are close to the principal components of photographs. So the filters need
    no data, and nothing here is trained: the next layer then needs no gradient of its input.
    """

    filters: Tensor

    def __init__(self, in_chans: int) -> None:
        super().__init__()
        filters = torch.kron(_cosines(in_chans), torch.kron(_cosines(2), _cosines(2))).view(-1, in_chans, 2, 2)
        self.register_buffer("filters", filters)
        self.batch_norm = nn.BatchNorm2d(4 * in_chans, eps=5e-4, affine=False)  # eps keeps noise from growing too

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        if mask is None:
            mask = torch.ones_like(x[:1, :, :, 0], dtype=torch.bool)
        is_inside = F.pad(mask, (0, 1, 0, 1))[:, 1:, 1:]  # a window across the image's edge would look like detail
        windows = F.conv2d(F.pad(x, (0, 0, 0, 1, 0, 1)).permute(0, 3, 1, 2), self.filters)
        x = self.batch_norm(windows * is_inside[:, None]).permute(0, 2, 3, 1)
        return F.gelu(torch.cat([x, -x], -1))


def _cosines(length: int) -> Tensor:
    """The orthonormal cosine basis, with one wave in each row."""
    place = torch.arange(length)
    return F.normalize(torch.cos(math.pi * place[:, None] * (place + 0.5) / length))


class WhitenedStem(PooledStem):
    """`Whitening`, then a `PooledStem` with one more convolution on the final grid. Each starts near the identity."""

    def __init__(self, in_chans: int, dim: int, patch_size: int) -> None:
        super().__init__(8 * in_chans, dim, patch_size)
        self.whitening = Whitening(in_chans)
        for conv in self.convs:
            nn.init.dirac_(conv.weight[: conv.in_channels])  # type: ignore[index]

    @staticmethod
    def layout(in_chans: int, dim: int, patch_size: int) -> tuple[list[int], list[int]]:
        widths, strides = PooledStem.layout(in_chans, dim, patch_size)
        narrowed = [max(1, 2 * width // 3) for width in widths[1:-1]]  # these see the largest grids
        return [in_chans, *narrowed, dim, dim], [*strides, 1]

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        return super().forward(self.whitening(x, mask), mask)


def _widths(in_chans: int, dim: int, patch_size: int) -> list[int]:
    return [in_chans] + [max(1, dim >> step) for step in reversed(range(max(1, int(math.log2(patch_size)))))]


class SinePositions(nn.Module):
    """Half of the channels encode the row and half the column. A cell's code does not depend on the grid's size.

    The frequencies fall from `fastest` radians per cell towards `fastest / span`.
    """

    def __init__(self, fastest: float = 1.0, span: float = 10_000.0, amplitude: float = 1.0) -> None:
        super().__init__()
        self.fastest = fastest
        self.span = span
        self.amplitude = amplitude

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        _, height, width, dim = x.shape
        rows = F.pad(self._waves(height, dim // 2, x), (0, dim - dim // 2))
        columns = F.pad(self._waves(width, dim - dim // 2, x), (dim // 2, 0))
        return x + (rows[:, None] + columns)

    def _waves(self, length: int, channels: int, like: Tensor) -> Tensor:
        dtype = torch.promote_types(like.dtype, torch.float32)
        channel = torch.arange(channels, device=like.device)
        frequency = self.fastest * self.span ** (-(channel - channel % 2).to(dtype) / max(1, channels))
        angle = torch.arange(length, device=like.device, dtype=dtype)[:, None] * frequency
        return (self.amplitude * torch.where(channel % 2 == 0, angle.sin(), angle.cos())).to(like.dtype)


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
