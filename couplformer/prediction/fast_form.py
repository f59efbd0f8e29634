"""The form of a model that `Predictor` and `evaluate` run: an optimised copy wherever that pays and hides nothing."""

import threading
import weakref
from typing import Any

import torch
from torch import nn

from couplformer.backends import CPU
from couplformer.inference import is_packable, optimize_for_inference
from couplformer.models import layers
from couplformer.models.backbone import timm_part
from couplformer.models.network import Couplformer

LIBRARIES = ("couplformer.", "timm.", "torch.nn.", "torchvision.")

_copies: weakref.WeakKeyDictionary[nn.Module, tuple[nn.Module, "Snapshot"]] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def fast_form(model: nn.Module, may_have_changed: bool = True) -> nn.Module:
    """Return the model's optimised copy, or else the model. The copy is kept until the model changes or is freed.

    On a GPU this is the model, since compiling it takes far longer than most jobs do.
    """
    # In this order, since asking the back end builds its kernels.
    if type(timm_part(model)) is not Couplformer or CPU.declines(next(model.parameters()).data):
        return model
    with _lock:
        if model in _copies and (not may_have_changed or _copies[model][1].is_current()):
            return _copies[model][0]
        _copies.pop(model, None)
        if not _can_be_replaced(model):
            return model
        with torch.inference_mode(False):  # the next caller may be outside it
            _copies[model] = optimize_for_inference(model), Snapshot(model)
        return _copies[model][0]


def _can_be_replaced(model: nn.Module) -> bool:
    """A hook or a user's own layer may keep what it sees, and in a copy the user would never find that."""
    modules = list(model.modules())
    for module in modules:
        is_users = not type(module).__module__.startswith(LIBRARIES) or layers.has_hooks(module)
        has_chosen_back_end = isinstance(module, layers.BackendLayer) and module.implementation != "native"
        if is_users or has_chosen_back_end or module.training:
            return False
    return any(type(module) is layers.Block and is_packable(module) for module in modules)


class Snapshot:
    """Tells quickly whether a model's layers, hooks, attributes and weights are still what they were."""

    def __init__(self, model: nn.Module) -> None:
        self.tables: list[dict[Any, Any]] = []
        for module in model.modules():
            self.tables += vars(module), module._forward_hooks, module._forward_pre_hooks
            self.tables += filter(None, (module._modules, module._parameters, module._buffers))
        self.old_tables = [dict(table) for table in self.tables]
        self.tensors = [*model.parameters(), *model.buffers()]
        self.versioned = [tensor for tensor in self.tensors if not tensor.is_inference()]
        self.old_versions = self._versions()
        # PyTorch counts no write through `.data`, so each tensor's first values are watched too.
        starts = (tensor.detach().flatten()[:8].contiguous() for tensor in self.tensors)
        self.starts = [start.view(torch.uint8).numpy().data for start in starts]
        self.old_starts = b"".join(self.starts)

    def is_current(self) -> bool:
        try:
            has_same_parts = self.tables == self.old_tables
        except (RuntimeError, ValueError):  # a tensor or an array was replaced, and its `==` gives no single answer
            return False
        return has_same_parts and self._versions() == self.old_versions and b"".join(self.starts) == self.old_starts

    def _versions(self) -> tuple[list[int], list[int]]:
        return [tensor.data_ptr() for tensor in self.tensors], [tensor._version for tensor in self.versioned]
