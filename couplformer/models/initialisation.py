"""The weights that a new network starts from."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from couplformer.models.layers import Block

ATTENTION_INITS = ("small", "subtract")
SUBTRACTED = 2.0  # times the attended features
NORM_GAIN = 3.0
NARROW = 32  # up to this width, q and k of the usual size leave the maps uniform under that gain
RANDOM_FILLS = {nn.init.kaiming_uniform_, nn.init.normal_, nn.init.uniform_, Tensor.normal_, Tensor.uniform_}


class WithoutRandomWeights(TorchFunctionMode):
    """Build a model whose parameters will all be loaded. Unlike the meta device, this still computes its buffers."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in RANDOM_FILLS or func is Tensor.erfinv_:  # the slow step of timm's `trunc_normal_`
            target = args[0] if args else kwargs["tensor"]
            if isinstance(target, nn.Parameter):
                return target
        return func(*args, **kwargs)


def initialise(module: nn.Module) -> None:
    if isinstance(module, nn.Linear):
        nn.init.normal_(module.weight, std=0.02)  # what the usual truncation at ±2 gives, four times as fast
        if module.bias is not None:
            nn.init.zeros_(module.bias)


@torch.no_grad()
def start_subtracting(block: Block) -> None:
    """Make the block's attention subtract the features that it attends to.

    A small, random value path gives the maps almost no gradient. With this one, where a head looks matters from the
    first step. q and k have small, random weights, so the maps start uniform and prefer no offset.
    """
    dim = block.attn.proj.in_features
    rotation = nn.init.orthogonal_(torch.empty_like(block.attn.proj.weight, dtype=torch.float32), SUBTRACTED**0.5)
    block.norm1.weight.fill_(NORM_GAIN)  # the scores then move faster, by its square
    block.attn.qkv.weight[: 2 * dim] *= min(1, NARROW / dim) ** 0.5
    block.attn.qkv.weight[2 * dim :] = rotation / NORM_GAIN
    block.attn.proj.weight.copy_(-rotation.T)
