"""One fine grid from a backbone's levels, for a segmenter or a detector."""

import torch.nn.functional as F
from timm.layers import LayerNorm2d
from torch import Tensor, nn


def enlarged(grid: Tensor, like: Tensor) -> Tensor:
    return F.interpolate(grid, like.shape[2:], mode="bilinear")


class LightHead(nn.Module):
    """Adds the levels up from the coarsest. It looks only nearby, so that tiles agree with the whole image."""

    def __init__(self, widths: list[int], channels: int) -> None:
        super().__init__()
        self.laterals = nn.ModuleList(nn.Conv2d(width, channels, 1) for width in widths)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Conv2d(channels, channels, 3, padding=1), LayerNorm2d(channels), nn.GELU())
            for _ in widths[1:]
        )

    def forward(self, levels: list[Tensor]) -> Tensor:
        *finer, x = (lateral(level) for lateral, level in zip(self.laterals, levels, strict=True))
        for block, level in zip(self.blocks, reversed(finer), strict=True):
            x = level + enlarged(x, level)
            x = x + block(x)
        return x
