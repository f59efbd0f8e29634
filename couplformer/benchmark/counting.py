"""What can be counted and need not be timed."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from couplformer.backends import PLAIN
from couplformer.models.layers import Block


def multiply_adds(model: nn.Module, shape: tuple[int, ...]) -> int | None:
    """Count those of one image's matrix products and convolutions. None if the model needs real values to run."""
    tensors = (*model.named_parameters(), *model.named_buffers())
    hollow = {name: torch.empty_like(tensor, device="meta") for name, tensor in tensors}
    try:
        with torch.no_grad(), FlopCounterMode(display=False) as counter:
            torch.func.functional_call(model, hollow, torch.empty(1, *shape, device="meta"))
    except (RuntimeError, AssertionError):
        return None
    return counter.get_total_flops() // 2


def kept_for_backward(model: nn.Module, images: Tensor, forward: Callable[[Tensor], object] | None = None) -> int:
    """Count the bytes that a forward pass leaves for the backward one. A view counts whole; weights do not count.

    `forward` stands in for a model that needs more than the images.
    """
    forward = forward or model
    storages: dict[int, torch.UntypedStorage] = {}

    def note(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        forward(images)
    weights = {tensor.untyped_storage().data_ptr() for tensor in (*model.parameters(), *model.buffers())}
    return sum(storage.nbytes() for address, storage in storages.items() if address not in weights)


def backend_of(model: torch.nn.Module, device: torch.device) -> str:
    """Name what the blocks compute on. Other layers, and blocks with a user's attention, run on PyTorch's operators."""
    probe = torch.zeros(1, 1, 1, 1, device=device)
    backends = (block.backend_for(probe) for block in model.modules() if isinstance(block, Block))
    return ", ".join(dict.fromkeys(backend.name if backend else PLAIN.name for backend in backends)) or PLAIN.name
