"""`optimize_for_inference`: the same float32 function, in the fastest form that we have for the device."""

import copy
import threading
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from couplformer.backends import CPU, Backend
from couplformer.backends.cpu.operators import takes_attention
from couplformer.backends.cpu.packed import NO_STATE, PACKED, PANEL, PackedLinear, PackedMeans, whole_blocks
from couplformer.backends.protocol import takes_means
from couplformer.cuda_graphs import Replayer, is_recordable
from couplformer.errors import CouplformerError
from couplformer.models import layers
from couplformer.models.embedding import SinePositions
from couplformer.models.network import Couplformer, Sizes, Stage

PIECE_BYTES = 5 << 20  # of one first-stage grid; a piece's widest tensor is then still in the last-level cache

# PyTorch 2.11 has one Inductor configuration for all threads, and a process records one CUDA graph at a time.
_frozen_lock = threading.RLock()


def optimize_for_inference(model: nn.Module, int8: bool = False, bf16: bool = False) -> nn.Module:
    """Make a copy of `model` that can only infer. The original is left as it is.

    On a CPU a Couplformer gets packed weights and fused kernels. On a GPU any model is compiled with its weights
    frozen, at its first call, and a Couplformer's kernels are then replayed as a CUDA graph. Anything else comes back
    in eval mode without gradients.

    `int8` gives up exactness: on a CPU, any model's linear layers then multiply 8-bit activations by 7-bit weights.
    `bf16` gives up less: they multiply in bf16, which is faster with AMX, and slower on a processor without bf16.
    """
    if int8 and bf16:
        raise CouplformerError("choose one of int8 and bf16")
    rounding = "int8" if int8 else "bf16" if bf16 else None
    model = detached_copy(model).eval().requires_grad_(False)
    weight = next(model.parameters())
    # A hook expects the whole batch, and expects to be called each time.
    is_ours = type(model) is Couplformer and not any(map(layers.has_hooks, model.modules()))
    if not CPU.declines(weight.data):
        _pack(model, {"int8": int8, "bf16": bf16})
        if rounding and not any(isinstance(module, PackedLinear) for module in model.modules()):
            raise CouplformerError(f"{rounding} found no linear layer whose sides are multiples of {PANEL}")
        if is_ours:
            model.__class__ = _InPieces
    elif int8:
        raise CouplformerError("int8 needs a float32 model on the CPU, AVX2 and g++; `export --int8` works anywhere")
    elif bf16:
        raise CouplformerError("bf16 needs a float32 model on the CPU, AVX2 and g++; elsewhere, use torch.autocast")
    elif weight.is_cuda:
        return Frozen(model, cuda_graphs=is_ours and is_recordable(model))
    return model


class Frozen(nn.Module):
    """`torch.compile` with the weights as constants, which Inductor folds and packs.

    With `cuda_graphs`, a call with nothing but a batch of images on a GPU is replayed from a recording.
    """

    def __init__(self, model: nn.Module, dynamic: bool | None = None, cuda_graphs: bool = False) -> None:
        super().__init__()
        self.model: Any = torch.compile(model, dynamic=dynamic)
        self._replayer = Replayer(self.model) if cuda_graphs else None
        self.eval()

    def __getattr__(self, name: str) -> Any:
        """The model's other attributes and methods, as on a CPU. Only `forward` is compiled."""
        return super().__getattr__(name) if name == "model" or name[0] == "_" else getattr(self.model, name)

    def _apply(self, *arguments: Any, **named: Any) -> Any:
        """Drop the recordings when `to` or its like moves the weights, since they hold the old addresses."""
        if self._replayer is not None:
            self._replayer = Replayer(self.model)
        return super()._apply(*arguments, **named)

    def _save_to_state_dict(self, *arguments: object) -> NoReturn:
        raise CouplformerError(NO_STATE)

    def forward(self, *arguments: Any, **named: Any) -> Any:
        from torch._inductor import config

        # As an option of `torch.compile` this would come too late: tracing has to see it too.
        with _frozen_lock, torch.no_grad(), config.patch(freezing=True):
            if self._replayer is not None and len(arguments) == 1 and not named and arguments[0].is_cuda:
                return self._replayer(arguments[0])
            return self.model(*arguments, **named)


def detached_copy(model: nn.Module) -> nn.Module:
    """Copy a model, even one with computed tensors (a pruned layer's weight), which `deepcopy` refuses."""
    attributes = [value for module in model.modules() for value in vars(module).values() if isinstance(value, Tensor)]
    return copy.deepcopy(model, {id(value): value.detach().clone() for value in attributes if not value.is_leaf})


def _pack(parent: nn.Module, form: dict[str, Any]) -> None:
    """Replace the linear layers below `parent` by packed ones, where they fit."""
    for name, child in parent.named_children():
        fits = is_packable(child)
        if fits and type(child) is layers.Block and child.is_standard():
            _PackedBlock.convert(child, form)
        elif fits and type(child) is layers.PatchMerging and child.is_standard():
            _PackedMerging.convert(child, form)
        elif fits and type(child) is SinePositions:
            child.__class__ = _KeptPositions
        # Not in float32: there a lone layer would gain little, and some of timm's models read its `weight`.
        elif fits and any(form.values()) and type(child) is nn.Linear:
            setattr(parent, name, PackedLinear(child, None, **form))
        else:
            _pack(child, form)
        if type(child) is Stage:
            child.__class__ = _PackedStage


def is_packable(module: nn.Module) -> bool:
    linears = [part for part in module.modules() if isinstance(part, nn.Linear)]
    return (
        all(side % PANEL == 0 for linear in linears for side in linear.weight.shape)
        and not layers.has_hooks(module)
        and not any(CPU.declines(parameter.data) for parameter in module.parameters())
    )


class _Packed(layers.BackendLayer):
    def backend_for(self, x: Tensor) -> Backend:
        return PACKED


class _PackedMerging(_Packed, layers.PatchMerging):
    @classmethod
    def convert(cls, merging: Any, form: dict[str, Any]) -> None:
        merging.reduction = PackedLinear(merging.reduction, merging.norm, **form)
        merging.__class__ = cls


class _PackedBlock(_Packed, layers.Block):
    @classmethod
    def convert(cls, block: Any, form: dict[str, Any]) -> None:
        packed_qkv: Any = PackedMeans if takes_means(block.attn) else PackedLinear
        block.attn.qkv = packed_qkv(block.attn.qkv, block.norm1, **form)
        block.attn.proj = PackedLinear(block.attn.proj, None, **form)
        block.mlp.fc1 = PackedLinear(block.mlp.fc1, block.norm2, gelu=True, **form)
        block.mlp.fc2 = PackedLinear(block.mlp.fc2, None, **form)
        block.__class__ = cls


class _PackedStage(Stage):
    """Runs all its blocks in one call of the kernels, where they can."""

    def forward(self, x: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
        blocks = list(self.blocks)
        if mask is not None or not blocks or not all(map(_runs_whole, blocks)):
            return super().forward(x, mask)
        return whole_blocks(x if self.downsample is None else self.downsample(x, None), blocks), None


def _runs_whole(block: Any) -> bool:
    is_packed = type(block) is _PackedBlock and not layers.has_hooks(block)
    return is_packed and block.local is None and takes_attention(block.attn)


class _KeptPositions(SinePositions):
    """Keeps the codes of the last grid. Making them takes many small operators, a hundredth of an image's time."""

    codes = torch.empty(0)

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        codes = self.codes  # another thread may replace them
        if (codes.shape[1:], codes.dtype, codes.device) != (x.shape[1:], x.dtype, x.device):
            self.codes = codes = super().forward(x.new_zeros(1, *x.shape[1:]), None)
        return x + codes


class _InPieces(Couplformer):
    @torch.no_grad()
    def forward_features(self, x: Tensor, sizes: Sizes = None) -> Tensor:
        grid_bytes = 4 * self.arguments["dim"] * x[:1, :1].numel() // self.patch_size**2
        count = max(1, PIECE_BYTES // max(1, grid_bytes))
        if len(x) <= count or (sizes is not None and len(sizes) != len(x)):
            return super().forward_features(x, sizes)
        pieces = (slice(first, first + count) for first in range(0, len(x), count))
        return torch.cat(
            [Couplformer.forward_features(self, x[part], None if sizes is None else sizes[part]) for part in pieces]
        )
