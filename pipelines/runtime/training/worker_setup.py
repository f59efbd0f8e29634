"""The set-up of every process that works for a command: a rank, a trial, a stage or a worker of `predict`."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from couplformer.hardware import reset_peak_memory
from couplformer.user_code import Code, using
from pipelines.runtime.cluster.environment import Portable
from pipelines.runtime.tasks.registry import TASKS, register
from pipelines.runtime.tracking.code_version import COMMIT, project_commit

T = TypeVar("T")


def for_worker(work: Callable[..., T], cpus: int, *code: Code) -> Portable[T]:
    """Pack `work` with this process's variables and tasks, the user's code, and the number of cores that it may use."""
    portable = Portable(functools.partial(_set_up_and_call, work, cpus, code, list(TASKS.values())))
    portable.variables[COMMIT] = project_commit()  # the worker runs in another folder
    return portable


def _set_up_and_call(work: Callable[..., T], cpus: int, code: tuple[Code, ...], tasks: list[Any], *arguments: Any) -> T:
    torch.set_num_threads(max(1, cpus))
    register(*tasks)
    # The process may have worked before. After eight variants of a function, the compiler silently gives up on it.
    torch.compiler.reset()
    reset_peak_memory(torch.device("cpu"))
    with contextlib.ExitStack() as held:
        for one in code:
            held.enter_context(using(one))
        return work(*arguments)
