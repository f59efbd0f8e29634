"""What a fit adds to converted weights: a shift for each small tensor, and a low-rank product for each matrix.

They are stored apart from the weights, in float16, so that a pretrained model is Swin's download plus one small file.
"""

import re

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from couplformer.errors import CouplformerError

FORMAT_VERSION = 1
RANK = 8
# How far Adam moves each kind of tensor, in multiples of the learning rate. The first pattern that matches counts.
PACES = {r"_bias$": 30.0, r"\.gain$": 5.0, r"\.value_conv\.": 2.0, r"": 2.0}


class Shift(nn.Module):
    def __init__(self, like: Tensor, pace: float) -> None:
        super().__init__()
        self.pace = pace
        self.steps = nn.Parameter(torch.zeros_like(like))

    def forward(self, weight: Tensor) -> Tensor:
        return weight.add(self.steps, alpha=self.pace)

    def stored(self) -> dict[str, Tensor]:
        return {"shift": self.pace * self.steps}


class LowRank(nn.Module):
    def __init__(self, like: Tensor) -> None:
        super().__init__()
        outputs, inputs = like.shape
        self.up = nn.Parameter(like.new_zeros(outputs, RANK))
        self.down = nn.Parameter(torch.randn(RANK, inputs).to(like) / inputs**0.5)

    def forward(self, weight: Tensor) -> Tensor:
        with torch.autocast(weight.device.type, enabled=False):  # 16 bits would round the weight itself
            return torch.addmm(weight, self.up, self.down)

    def stored(self) -> dict[str, Tensor]:
        return {"up": self.up, "down": self.down}


def attach(model: nn.Module) -> None:
    """Freeze a Couplformer's weights, and give those of its stages and last norm corrections that start at zero."""
    model.requires_grad_(False)
    for name, weight in list(model.named_parameters()):
        if not name.startswith(("stages.", "norm.")):
            continue
        owner, _, attribute = name.rpartition(".")
        if name.endswith(".weight") and weight.ndim == 2:
            correction: nn.Module = LowRank(weight)
        else:
            correction = Shift(weight, next(pace for pattern, pace in PACES.items() if re.search(pattern, name)))
        parametrize.register_parametrization(model.get_submodule(owner), attribute, correction)


def pack(model: nn.Module) -> bytes:
    """Serialise the corrections that `attach` gave to `model`."""
    tensors = {name: value.detach().half().cpu() for name, value in _stored(model).items()}
    return safetensors.torch.save(tensors | {"format_version": torch.tensor(FORMAT_VERSION)})


@torch.no_grad()
def restore(model: nn.Module, packed: bytes) -> None:
    """Set the corrections that `attach` gave to `model` to those that `pack` made, so that a fit can go on."""
    stored = _unpack(packed)
    if _shapes(stored) != _shapes(_stored(model)):
        raise CouplformerError("the corrections were fitted for another Swin, or for another number of coupled stages")
    for name, part in _parts(model).items():
        if isinstance(part, Shift):
            part.steps.copy_(stored[f"{name}/shift"] / part.pace)
        else:
            part.up.copy_(stored[f"{name}/up"])
            part.down.copy_(stored[f"{name}/down"])


def corrected(weights: dict[str, Tensor], packed: bytes) -> dict[str, Tensor]:
    """Add the corrections that `pack` made to the weights that they were fitted for."""
    stored = _unpack(packed)
    result = dict(weights)
    for name, weight in weights.items():
        weight = weight.cpu()  # where the stored ones are, whatever the default device is
        if f"{name}/shift" in stored:
            result[name] = weight + stored[f"{name}/shift"]
        elif f"{name}/up" in stored:
            result[name] = torch.addmm(weight, stored[f"{name}/up"], stored[f"{name}/down"])
    return result


def _parts(model: nn.Module) -> dict[str, Shift | LowRank]:
    """Each correction, by the name of its weight."""
    return {
        name.replace(".parametrizations.", ".").removesuffix(".0"): part
        for name, part in model.named_modules()
        if isinstance(part, Shift | LowRank)
    }


def _stored(model: nn.Module) -> dict[str, Tensor]:
    return {f"{name}/{key}": value for name, part in _parts(model).items() for key, value in part.stored().items()}


def _shapes(tensors: dict[str, Tensor]) -> dict[str, torch.Size]:
    return {name: value.shape for name, value in tensors.items()}


def _unpack(packed: bytes) -> dict[str, Tensor]:
    stored = {key: value.float() for key, value in safetensors.torch.load(packed).items()}
    if (version := int(stored.pop("format_version"))) != FORMAT_VERSION:
        raise CouplformerError(f"the corrections have format {version}; this version reads {FORMAT_VERSION}")
    return stored
