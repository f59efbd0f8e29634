"""The set-up of every process that works for a command: a rank, a trial, a stage or a worker of `predict`."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from couplformer.hardware import reset_peak_memory
from pipelines.runtime.cluster.environment import Portable
from pipelines.runtime.cluster.user_code import UserCode
from pipelines.runtime.tasks.registry import TASKS, register

T = TypeVar("T")


def for_worker(work: Callable[..., T], cpus: int, *code: UserCode) -> Portable[T]:
    """Pack `work` with this process's variables and tasks, the user's code, and the number of cores that it may use."""
    return Portable(functools.partial(_set_up_and_call, work, cpus, code, list(TASKS.values())))


def _set_up_and_call(
    work: Callable[..., T], cpus: int, code: tuple[UserCode, ...], tasks: list[Any], *arguments: Any
) -> T:
    torch.set_num_threads(max(1, cpus))
    register(*tasks)
    for one in code:
        one.install()
    # The process may have worked before. After eight variants of a function, the compiler silently gives up on it.
    torch.compiler.reset()
    reset_peak_memory(torch.device("cpu"))
    return work(*arguments)
