"""The one place where a Triton kernel is launched, and where a function becomes a `torch.library` operator."""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])

_library = torch.library.Library("couplformer", "DEF")
BODIES: dict[Any, Callable[..., Any]] = {}  # each operator's Python function, for those who count what it does


def operator(body: Function) -> Function:
    """Register `body` as an operator, which `torch.compile` keeps whole inside its graph.

    The step is short enough for the host to matter, so this leaves out the layers that `torch.library.custom_op`
    puts around each call. The gradients come from `steps.py`.
    """
    _library.define(body.__name__ + torch.library.infer_schema(body, mutates_args=()))
    _library.impl(body.__name__, torch.compiler.disable(body), "CompositeExplicitAutograd")
    registered = getattr(torch.ops.couplformer, body.__name__).default
    BODIES[registered] = body
    return registered


def shapes_of(registered: Any) -> Callable[[Function], Function]:
    """Give an operator a function that only allocates its results, for tracing."""
    return torch.library.register_fake(registered, lib=_library)


def on_cpu(registered: Any) -> Callable[[Function], Function]:
    """Give an operator another body on a CPU, where the interpreter runs."""

    def register(body: Function) -> Function:
        _library.impl(registered, torch.compiler.disable(body), "CPU")
        return body

    return register


@dataclass(frozen=True)
class Launch:
    kernel: str  # `module.function`, in the package `kernels`
    programs: int
    arguments: tuple[Any, ...]
    constants: dict[str, Any]  # the kernel's compile-time arguments, with `num_warps` and `num_stages`


_receivers: list[Callable[[Launch], None]] = []


def launch(kernel: str, programs: int, *arguments: Tensor | float | None, **constants: Any) -> None:
    if _receivers:
        return _receivers[-1](Launch(kernel, programs, arguments, constants))
    first = next(argument for argument in arguments if isinstance(argument, Tensor))
    with torch.cuda.device(first.get_device()):  # Triton launches on the current GPU; a CPU's -1 changes nothing
        load(kernel)[(programs,)](*arguments, **constants)


@contextlib.contextmanager
def diverted(receive: Callable[[Launch], None]) -> Iterator[None]:
    """Hand the launches to `receive` and run none, so that they can be counted or compiled without a GPU."""
    _receivers.append(receive)
    try:
        yield
    finally:
        _receivers.pop()


def is_diverted() -> bool:
    return bool(_receivers)


@functools.cache
def load(kernel: str) -> Any:
    module, _, function = kernel.partition(".")
    return getattr(importlib.import_module(f"{__package__}.kernels.{module}"), function)


def ceil_div(count: int, size: int) -> int:
    return (count + size - 1) // size


def power_of_two(count: int) -> int:
    """Round `count` up to a power of two."""
    return 1 << (count - 1).bit_length()
