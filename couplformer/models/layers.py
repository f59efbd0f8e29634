"""A block, and the layers between and after the stages. Grids are (B, H, W, C); masks are as in `attention`."""

import torch
import torch.nn.functional as F
from timm.layers import DropPath
from torch import Tensor, nn

from couplformer import kernels
from couplformer.models import lean
from couplformer.models.attention import CoupledAttention, FullAttention
from couplformer.models.grids import convolve, pad_to_multiple, zero_padding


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


class LocalTerm(nn.Module):
    """Adds a depthwise 3x3 convolution of the grid to it."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(dim, dim, 3, padding=1, groups=dim, bias=False)

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        return x + convolve(self.conv, zero_padding(x, mask))


class Mlp(nn.Module):
    def __init__(self, dim: int, hidden: int) -> None:
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(dim, hidden), nn.Linear(hidden, dim)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(F.gelu(self.fc1(x)))


class Block(nn.Module):
    implementation = "native"

    def __init__(self, dim: int, attention: nn.Module, mlp_ratio: float, drop_path: float, local: bool = False) -> None:
        super().__init__()
        self.local = LocalTerm(dim) if local else None
        self.norm1 = nn.LayerNorm(dim)
        self.attn = attention
        self.norm2 = nn.LayerNorm(dim)
        self.mlp = Mlp(dim, max(1, int(dim * mlp_ratio)))
        self.drop_path = DropPath(drop_path)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        x = x if self.local is None else self.local(x, mask)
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
