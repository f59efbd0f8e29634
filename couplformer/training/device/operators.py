"""Pillow's image operations on uint8 (B, 3, H, W) batches, with one row of arguments for each image.

They follow Pillow's arithmetic, down to its rounding. None of them waits for the device.
"""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

FIXED_POINT_BITS = 16


def look_up(images: Tensor, tables: Tensor) -> Tensor:
    """Map the values through (B, 256) tables, or through (B, 3, 256) ones with a table for each channel."""
    tables = tables.to(torch.uint8).view(len(images), -1, 256).expand(-1, 3, -1)
    return tables.gather(2, images.flatten(2).long()).view(images.shape)


def auto_contrast(images: Tensor, _: Tensor) -> Tensor:
    low, high = (limit.double() for limit in images.flatten(2).aminmax(dim=2, keepdim=True))
    levels = torch.arange(256, dtype=torch.float64, device=images.device)
    scale = torch.full_like(low, 255) / (high - low).clamp(min=1)  # `255 / x` would multiply by a rounded reciprocal
    stretched = (levels * scale - low * scale).clamp(0, 255)
    return look_up(images, torch.where(high > low, stretched, levels))


def equalize(images: Tensor, _: Tensor) -> Tensor:
    values = images.flatten(2).long()
    counts = torch.zeros(len(images), 3, 256, dtype=torch.int32, device=images.device)
    counts.scatter_add_(2, values, counts.new_ones(()).expand(values.shape))  # integers add up the same in any order
    brightest = counts.gather(2, images.flatten(2).amax(2, keepdim=True).long())
    step = (values.shape[2] - brightest) // 255
    darker = counts.cumsum(2) - counts
    spread = ((darker + step // 2) // step.clamp(min=1)).clamp(max=255)
    tables = torch.where(step > 0, spread, torch.arange(256, device=images.device))
    return tables.to(torch.uint8).gather(2, values).view(images.shape)


def color(images: Tensor, factors: Tensor) -> Tensor:
    return _blend(_grey(images), images, factors)


def contrast(images: Tensor, factors: Tensor) -> Tensor:
    pixels = images.shape[2] * images.shape[3]
    mean = (2 * _grey(images).sum((2, 3), keepdim=True) + pixels) // (2 * pixels)
    return _blend(mean, images, factors)


def sharpness(images: Tensor, factors: Tensor) -> Tensor:
    wide = images.short()
    rows = wide[..., :-2] + wide[..., 1:-1] + wide[..., 2:]
    neighbours = rows[:, :, :-2] + rows[:, :, 1:-1] + rows[:, :, 2:]
    smooth = images.clone()  # the border stays as it is
    smooth[:, :, 1:-1, 1:-1] = (neighbours + 4 * wide[:, :, 1:-1, 1:-1] + 6) // 13
    return _blend(smooth, images, factors)


def box_blurs(images: Tensor, radii: Tensor) -> Tensor:
    """Pillow's Gaussian blur: three box blurs along each axis, with a radius that is below 2 and need not be whole."""
    radii = radii.view(-1, 1, 1, 1)
    weights = [(radii + 1 - abs(offset)).clamp(0, 1) / (2 * radii + 1) for offset in range(-2, 3)]
    blurred = images.float()
    for axis, padding in ((3, (2, 2, 0, 0)), (2, (0, 0, 2, 2))):
        for _ in range(3):
            padded = F.pad(blurred, padding, mode="replicate")
            taps = [weight * padded.narrow(axis, tap, images.shape[axis]) for tap, weight in enumerate(weights)]
            blurred = functools.reduce(torch.add, taps).round()
    return blurred.to(torch.uint8)


def warp_nearest(images: Tensor, arguments: Tensor) -> Tensor:
    """The arguments are an affine map in fixed point, from a pixel's column and row to its source, and a fill."""
    height, width = images.shape[2:]
    x, y = (_affine(arguments[:, :6], height, width, 0) >> FIXED_POINT_BITS).unbind(1)
    sources = (y.clamp(0, height - 1) * width + x.clamp(0, width - 1)).view(len(images), 1, -1)
    warped = images.flatten(2).gather(2, sources.expand(-1, 3, -1)).view(images.shape)
    return _filled(warped, x, y, arguments[:, 6:])


def warp_smooth(mode: str, images: Tensor, arguments: Tensor) -> Tensor:
    """The arguments are an affine map from a pixel's centre to its source, and a fill.

    PyTorch's cubic is a little softer than Pillow's.
    """
    height, width = images.shape[2:]
    x, y = _affine(arguments[:, :6], height, width, 0.5).unbind(1)
    grid = torch.stack([x * (2 / width) - 1, y * (2 / height) - 1], 3)
    warped = F.grid_sample(images.float(), grid, mode, padding_mode="border", align_corners=False)
    # Pillow rounds down. Without the margin, float32's error would darken half of a flat area by a level.
    return _filled(warped.add_(0.01).clamp_(0, 255).to(torch.uint8), x, y, arguments[:, 6:])


def _affine(matrices: Tensor, height: int, width: int, first: float) -> Tensor:
    """Return the (B, 2, H, W) coordinates x and y that each pixel is taken from."""
    across, down, shift = matrices.view(-1, 2, 3, 1, 1).unbind(2)
    columns, rows = (torch.arange(first, side, device=matrices.device) for side in (width, height))
    return across * columns + (down * rows[:, None] + shift)


def _filled(warped: Tensor, x: Tensor, y: Tensor, fills: Tensor) -> Tensor:
    is_inside = (x >= 0) & (x < warped.shape[3]) & (y >= 0) & (y < warped.shape[2])
    return torch.where(is_inside[:, None], warped, fills.to(torch.uint8)[:, :, None, None])


def _grey(images: Tensor) -> Tensor:
    red, green, blue = images.int().split(1, dim=1)
    return (red * 19595 + green * 38470 + blue * 7471 + (1 << 15)) >> 16  # the luma, in 65,536ths


def _blend(plain: Tensor, images: Tensor, factors: Tensor) -> Tensor:
    """Go from `plain` at a factor of 0 to `images` at 1, and beyond."""
    plain = plain.float()
    return (images - plain).mul_(factors.view(-1, 1, 1, 1)).add_(plain).clamp_(0, 255).to(torch.uint8)


OPERATORS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "look_up": look_up,
    "auto_contrast": auto_contrast,
    "equalize": equalize,
    "color": color,
    "contrast": contrast,
    "sharpness": sharpness,
    "box_blurs": box_blurs,
    "warp_nearest": warp_nearest,
    "warp_bilinear": functools.partial(warp_smooth, "bilinear"),
    "warp_bicubic": functools.partial(warp_smooth, "bicubic"),
}
