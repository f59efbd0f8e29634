"""Loss, speed and memory since the last report. Only `read` waits for the device."""

import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

import torch
from torch import Tensor

from couplformer.errors import CouplformerError
from couplformer.hardware import peak_memory
from couplformer.training.world import World

T = TypeVar("T")


class DivergedError(CouplformerError):
    def __init__(self, what: str, step: int) -> None:
        super().__init__(f"{what} stopped being finite at step {step}; try a lower train.lr, or train.precision=fp32")
        self.what = what
        self.step = step

    def __reduce__(self) -> tuple[type, tuple[str, int]]:
        return DivergedError, (self.what, self.step)


class Meter:
    def __init__(self, world: World, batch_size: int) -> None:
        self.world = world
        self.batch_size = batch_size
        self.restart()

    def restart(self) -> None:
        self.losses: list[Tensor] = []
        self.part_sums: dict[str, Tensor] = {}
        self.waited = 0.0
        self.since = time.perf_counter()

    def add(self, loss: Tensor, parts: dict[str, Tensor]) -> None:
        """Note this rank's share of one step's mean loss, and of that loss's named parts."""
        self.losses.append(loss)
        for name, part in parts.items():
            self.part_sums[name] = self.part_sums.get(name, 0) + part

    def timed(self, batches: Iterable[T]) -> Iterator[T]:
        """Pass `batches` on, counting the time spent waiting for each."""
        asked = time.perf_counter()
        for batch in batches:
            self.waited += time.perf_counter() - asked
            yield batch
            asked = time.perf_counter()

    def read(self, step: int) -> dict[str, float]:
        """Return the loss, speed and memory since `restart`. Every rank must call this at the same step."""
        waited = torch.tensor(self.waited / self.world.size, device=self.world.device)
        sums = self.world.sum(torch.stack([*self.losses, *self.part_sums.values(), waited])).cpu()
        losses = sums[: len(self.losses)]
        part_means = sums[len(self.losses) : -1] / len(losses)
        seconds = time.perf_counter() - self.since
        if not losses.isfinite().all():
            first_step = step - len(losses) + 1
            raise DivergedError("the loss", first_step + int(losses.isfinite().int().argmin()))
        return {
            "loss": float(losses.mean()),
            **{f"loss/{name}": mean for name, mean in zip(self.part_sums, part_means.tolist(), strict=True)},
            "images_per_second": len(losses) * self.batch_size / seconds,
            "data_wait_share": min(1.0, float(sums[-1]) / seconds),
            "peak_memory_mib": peak_memory(self.world.device) / 2**20,
        }
