"""Have the ranks of one machine find each other through a file.

Ray Train offers only PyTorch's TCP store, which listens on every interface and asks for no password.
"""

from datetime import timedelta
from typing import Any

import ray
import torch.distributed as dist
from ray.train.torch import TorchConfig


class Config(TorchConfig):
    """Its `init_method` is the file's URL."""

    @property
    def backend_cls(self) -> type:
        return _Backend


class _Backend(TorchConfig().backend_cls):  # type: ignore[misc]
    def on_start(self, workers: Any, config: Config) -> None:
        size = len(workers)
        ray.get([workers.execute_single_async(rank, _join, config, rank, size) for rank in range(size)])


def _join(config: Config, rank: int, size: int) -> None:
    dist.init_process_group(config.backend, config.init_method, timedelta(seconds=config.timeout_s), size, rank)
