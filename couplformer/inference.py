"""`optimize_for_inference`: the same float32 function, in the fastest form that we have for the device."""

import copy
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from couplformer import kernels
from couplformer.errors import CouplformerError
from couplformer.kernels.packed import NO_STATE, PANEL, PackedLinear
from couplformer.models import layers, lean
from couplformer.models.network import Couplformer, Sizes

PIECE_BYTES = 5 << 20  # of one first-stage grid; a piece's widest tensor is then still in the last-level cache


def optimize_for_inference(model: nn.Module, int8: bool = False) -> nn.Module:
    """A copy of `model` that can only infer. The original is left as it is.

    On a CPU a Couplformer gets packed weights and fused kernels. On a GPU any model is compiled with its weights
    frozen, at its first call. Anything else comes back in eval mode without gradients.

    `int8` gives up exactness: on a CPU, any model's linear layers then multiply 8-bit activations by 7-bit weights.
    """
    model = detached_copy(model).eval().requires_grad_(False)
    weight = next(model.parameters())
    if kernels.takes(weight.data):
        _pack_children(model, int8)
        if int8 and not any(isinstance(module, PackedLinear) for module in model.modules()):
            raise CouplformerError(f"int8 found no linear layer whose sides are multiples of {PANEL}")
        if type(model) is Couplformer and not any(
            map(lean.has_hooks, model.modules())
        ):  # a hook expects the whole batch
            model.__class__ = _InPieces
    elif int8:
        raise CouplformerError("int8 needs a float32 model on the CPU, AVX2 and g++; `export --int8` works anywhere")
    elif weight.is_cuda:
        return Frozen(model)
    return model


class Frozen(nn.Module):
    """`torch.compile` with the weights as constants, which Inductor folds and packs."""

    def __init__(self, model: nn.Module, dynamic: bool | None = None) -> None:
        super().__init__()
        self.model: Any = torch.compile(model, dynamic=dynamic)
        self.eval()

    def __getattr__(self, name: str) -> Any:
        """The model's other attributes and methods, as on a CPU. Only `forward` is compiled."""
        return super().__getattr__(name) if name == "model" or name[0] == "_" else getattr(self.model, name)

    def _save_to_state_dict(self, *arguments: object) -> NoReturn:
        raise CouplformerError(NO_STATE)

    def forward(self, *arguments: Any, **named: Any) -> Any:
        from torch._inductor import config

        # As an option of `torch.compile` this would come too late: tracing has to see it too.
        with torch.no_grad(), config.patch(freezing=True):
            return self.model(*arguments, **named)


def detached_copy(model: nn.Module) -> nn.Module:
    """`deepcopy` refuses computed tensors, such as a pruned layer's weight."""
    attributes = [value for module in model.modules() for value in vars(module).values() if isinstance(value, Tensor)]
    return copy.deepcopy(model, {id(value): value.detach().clone() for value in attributes if not value.is_leaf})


def _pack_children(parent: nn.Module, int8: bool) -> None:
    for name, child in parent.named_children():
        if (packed := _packed_form(child, int8)) is None:
            _pack_children(child, int8)
        else:
            setattr(parent, name, packed)


class _InPieces(Couplformer):
    @torch.no_grad()
    def forward(self, x: Tensor, sizes: Sizes = None) -> Tensor:
        grid_bytes = 4 * self.arguments["dim"] * x[:1, :1].numel() // self.patch_size**2
        count = max(1, PIECE_BYTES // max(1, grid_bytes))
        if len(x) <= count or (sizes is not None and len(sizes) != len(x)):
            return super().forward(x, sizes)
        pieces = (slice(first, first + count) for first in range(0, len(x), count))
        return torch.cat(
            [Couplformer.forward(self, x[part], None if sizes is None else sizes[part]) for part in pieces]
        )


def _packed_form(module: nn.Module, int8: bool) -> nn.Module | None:
    linears = [part for part in module.modules() if isinstance(part, nn.Linear)]
    fits = all(side % PANEL == 0 for linear in linears for side in linear.weight.shape)
    if not linears or not fits or lean.has_hooks(module) or not all(kernels.takes(p.data) for p in module.parameters()):
        return None
    if type(module) is layers.Block and module.is_standard():
        return _Block(module, int8)
    if type(module) is layers.PatchMerging and module.is_standard():
        return _Merging(module, int8)
    # Only for int8: in float32 a lone layer would gain little, and some of timm's models read its `weight`.
    return PackedLinear(module, None, int8) if int8 and type(module) is nn.Linear else None


class _Merging(nn.Module):
    def __init__(self, merging: layers.PatchMerging, int8: bool) -> None:
        super().__init__()
        self.reduction = PackedLinear(merging.reduction, merging.norm, int8)

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        return self.reduction(layers.windows(x, mask))


class _Block(nn.Module):
    def __init__(self, block: Any, int8: bool) -> None:
        super().__init__()
        self.qkv, self.proj = PackedLinear(block.attn.qkv, block.norm1, int8), PackedLinear(block.attn.proj, None, int8)
        self.fc1, self.fc2 = PackedLinear(block.mlp.fc1, block.norm2, int8), PackedLinear(block.mlp.fc2, None, int8)
        self.local, self.attn = block.local, block.attn
        del self.attn.qkv, self.attn.proj

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        x = x if self.local is None else self.local(x, mask)
        x = self.proj(lean.mixed_without_gradients(self.qkv(x), self.attn, mask), residual=x)
        return self.fc2(self.fc1(x, gelu=True), residual=x)
