"""This process's place among the workers. Without a process group it is the only one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    size: int = 1

    @classmethod
    def current(cls, device: torch.device | str) -> "World":
        if dist.is_initialized():
            return cls(torch.device(device), dist.get_rank(), dist.get_world_size())
        return cls(torch.device(device))

    def sum(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, in their order, on the first rank; nothing on the others."""
        if self.size == 1:
            return [value]
        values = [None] * self.size if self.rank == 0 else None
        dist.gather_object(value, values)
        return values or []

    def share(self, value: Any) -> list[Any]:
        """Every rank's value, in their order, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def first_ranks(self, question: Callable[[], float]) -> float:
        """The first rank's answer, on every rank."""
        answer = float(question()) if self.rank == 0 else 0.0
        if self.size == 1:
            return answer
        device = self.device if self.device.type == "cuda" else "cpu"  # NCCL needs the GPU; Apple's has no float64
        return float(self.sum(torch.tensor(answer, dtype=torch.float64, device=device)))

    def share_buffers(self, model: nn.Module) -> None:
        """Give every rank the first one's batch-norm statistics, which are the ones that get saved."""
        if self.size > 1:
            for buffer in model.buffers():
                dist.broadcast(buffer, 0)
