"""An exponential moving average of a model's weights."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn

WARM_UP = 10  # the decay at a step is at most (1 + step) / (WARM_UP + step), so the first weights are soon forgotten


class Average:
    """With no `decay` it holds nothing, and leaves the model as it is."""

    def __init__(self, model: nn.Module, decay: float | None) -> None:
        self.decay = decay
        state = model.state_dict() if decay else {}  # these tensors share the model's memory
        self.live = {name: value for name, value in state.items() if value.is_floating_point()}
        self.weights = _copies(self.live)

    def update(self, step: int) -> None:
        if self.decay:
            decay = min(self.decay, (1 + step) / (WARM_UP + step))
            torch._foreach_lerp_(list(self.weights.values()), list(self.live.values()), 1 - decay)

    def restore(self, weights: dict[str, Tensor]) -> None:
        _copy_into(self.weights, weights)

    def put_in_model(self) -> None:
        _copy_into(self.live, self.weights)

    @contextlib.contextmanager
    def in_model(self) -> Iterator[None]:
        own = _copies(self.live)
        self.put_in_model()
        try:
            yield
        finally:
            _copy_into(self.live, own)


def _copies(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: value.clone() for name, value in tensors.items()}


def _copy_into(targets: dict[str, Tensor], sources: dict[str, Tensor]) -> None:
    for name, target in targets.items():
        target.copy_(sources[name])
