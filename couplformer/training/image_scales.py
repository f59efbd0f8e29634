"""`train.image_scales`: smaller images for parts of a run, whose steps then take less time."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor


def scale_at(scales: Sequence[float] | None, step: int, steps: int) -> float:
    """The scales share the run's steps equally, in their order."""
    return scales[step * len(scales) // steps] if scales else 1.0


def scaled_size(size: Sequence[int], scale: float) -> tuple[int, int]:
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def shrunken(images: Tensor, scale: float) -> Tensor:
    """Resize (B, H, W, bands) images on their own device. The result is float32, in the same units."""
    planes = images.permute(0, 3, 1, 2).float()
    size = scaled_size(planes.shape[2:], scale)
    return F.interpolate(planes, size, mode="bilinear", antialias=True).permute(0, 2, 3, 1)
