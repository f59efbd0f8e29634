"""A block, and the layers between and after the stages. Grids are (B, H, W, C); masks are as in `attention`."""

from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import DropPath
from torch import Tensor, nn
from torch.nn.utils.parametrize import type_before_parametrizations

from couplformer import backends
from couplformer.errors import check_choice
from couplformer.models.attention import CoupledAttention, FullAttention
from couplformer.models.grids import convolve, pad_to_multiple, windows, zero_padding


def has_hooks(part: nn.Module) -> bool:
    hooks = part._forward_hooks or part._forward_pre_hooks or part._backward_hooks or part._backward_pre_hooks
    return bool(hooks) or "forward" in vars(part)


def is_untouched(part: Any, *kinds: type, biased: bool = False) -> bool:
    """Whether a part is as it was built. One that was replaced or given a hook has to be called."""
    is_kind = type(part) in kinds or type_before_parametrizations(part) in kinds  # back ends read its computed weight
    return is_kind and not has_hooks(part) and not (biased and part.bias is None)


def _is_value_conv(conv: Any, channels: int) -> bool:
    if not is_untouched(conv, nn.Conv2d):
        return False
    side = conv.kernel_size[0]
    as_built = (side, side), (side // 2, side // 2), (1, 1), (1, 1), "zeros", channels, channels
    found = (
        conv.kernel_size,
        conv.padding,
        conv.stride,
        conv.dilation,
        conv.padding_mode,
        conv.groups,
        conv.out_channels,
    )
    return found == as_built and conv.bias is None


class BackendLayer(nn.Module):
    """A layer whose arithmetic a back end carries out. A back end reads the weights of the parts, and may call none."""

    implementation = "native"

    def is_standard(self) -> bool:
        raise NotImplementedError

    def backend_for(self, x: Tensor) -> backends.Backend | None:
        """None if the parts themselves have to be called."""
        return backends.for_input(self.implementation, x) if self.is_standard() else None


class BackendNetwork(nn.Module):
    """A model that has such layers."""

    def set_implementation(self, name: str) -> None:
        """Choose the back end that the layers compute on. All give the same results, to rounding.

        `native` (the default) takes our kernels for the input's device, and PyTorch's operators where they decline.
        `triton` and `cpu` insist on those kernels. `lean` uses PyTorch's operators and recomputes the cheap ones in
        the backward pass. `plain` is the textbook form.
        """
        check_choice("the implementation", name, backends.IMPLEMENTATIONS)
        for module in self.modules():
            if isinstance(module, BackendLayer):
                module.implementation = name


class PatchMerging(BackendLayer):
    """Each 2x2 window becomes one cell of twice the width."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(4 * dim)
        self.reduction = nn.Linear(4 * dim, 2 * dim, bias=False)

    def is_standard(self) -> bool:
        return is_untouched(self.norm, nn.LayerNorm, biased=True) and is_untouched(self.reduction, nn.Linear)

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        x = pad_to_multiple(zero_padding(x, mask), 2)
        backend = self.backend_for(x)
        if backend is None:
            return self.reduction(self.norm(windows(x)))
        return backend.merge_windows(x, self.norm, self.reduction)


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
        self.fc1 = nn.Linear(dim, hidden)
        self.fc2 = nn.Linear(hidden, dim)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(F.gelu(self.fc1(x)))


class Block(BackendLayer):
    def __init__(self, dim: int, attention: nn.Module, mlp_ratio: float, drop_path: float, local: bool = False) -> None:
        super().__init__()
        self.local = LocalTerm(dim) if local else None
        self.norm1 = nn.LayerNorm(dim)
        self.attn: Any = attention
        self.norm2 = nn.LayerNorm(dim)
        self.mlp = Mlp(dim, max(1, int(dim * mlp_ratio)))
        self.drop_path = DropPath(drop_path)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        x = x if self.local is None else self.local(x, mask)
        backend = self.backend_for(x)
        if backend is None:
            x = x + self.drop_path(self.attn(self.norm1(x), mask))
            return x + self.drop_path(self.mlp(self.norm2(x)))
        return backend.block(x, self, mask)

    def is_standard(self) -> bool:
        attn = self.attn
        mlp = self.mlp
        return (
            is_untouched(attn, CoupledAttention, FullAttention)
            and (
                getattr(attn, "value_conv", None) is None or _is_value_conv(attn.value_conv, attn.heads * attn.head_dim)
            )
            and is_untouched(mlp, Mlp)
            and all(is_untouched(norm, nn.LayerNorm, biased=True) for norm in (self.norm1, self.norm2))
            and all(is_untouched(part, nn.Linear, biased=True) for part in (attn.qkv, attn.proj, mlp.fc1, mlp.fc2))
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
