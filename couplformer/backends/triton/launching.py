"""The one place where a Triton kernel is launched, and where a function becomes a `torch.library` operator."""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])

ALIGNMENT = 16  # bytes; Triton compiles another kernel for a pointer that is not a multiple of this
MOST_KNOWN_LAUNCHES = 20_000  # each size of input adds about a hundred

_library = torch.library.Library("couplformer", "DEF")
BODIES: dict[Any, Callable[..., Any]] = {}  # each operator's Python function, for those who count what it does


def operator(body: Function) -> Function:
    """Register `body` as an operator, which `torch.compile` keeps whole inside its graph.

    PyTorch's dispatcher would take the host longer than a kernel takes the GPU. So unless something is tracing the
    operators, the result calls `body` itself. The gradients come from `steps.py`.
    """
    _library.define(body.__name__ + torch.library.infer_schema(body, mutates_args=()))
    _library.impl(body.__name__, torch.compiler.disable(body), "CompositeExplicitAutograd")
    registered = getattr(torch.ops.couplformer, body.__name__).default
    BODIES[registered] = body

    @functools.wraps(body)
    def call(*arguments: Any) -> Any:
        is_traced = torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack()
        return registered(*arguments) if is_traced else body(*arguments)

    return cast(Function, call)


def shapes_of(function: Callable[..., Any]) -> Callable[[Function], Function]:
    """Give an operator a function that only allocates its results, for tracing."""
    return torch.library.register_fake(f"couplformer::{function.__name__}", lib=_library)


@dataclass(frozen=True)
class Launch:
    kernel: str  # `module.function`, in the package `kernels`
    programs: int
    arguments: tuple[Any, ...]
    constants: dict[str, Any]  # the kernel's compile-time arguments, with `num_warps` and `num_stages`


_receivers: list[Callable[[Launch], None]] = []
# What Triton made of each launch: the compiled kernel, its handles, and the constants in the kernel's order.
_known_launches: dict[tuple[Any, ...], tuple[Any, tuple[Any, ...], list[Any]]] = {}


def launch(
    kernel: str, programs: int, tensors: tuple[Tensor | None, ...], numbers: tuple[float, ...], **constants: Any
) -> None:
    """Launch a kernel whose arguments are `tensors`, `numbers` and `constants`, on the device of the first tensor.

    Triton takes far longer to find a compiled kernel than to launch it. It chooses by the constants, the numbers, and
    each tensor's type and alignment, so a launch that is the same in all of these skips the search.
    """
    if _receivers:
        return _receivers[-1](Launch(kernel, programs, tensors + numbers, constants))
    device = tensors[0].get_device()  # type: ignore[union-attr]
    if device >= 0 and device != torch._C._cuda_getDevice():  # Triton launches on the current GPU
        with torch.cuda.device(device):
            return launch(kernel, programs, tensors, numbers, **constants)

    key: list[Any] = [kernel, device, programs, *numbers, *constants.values()]
    addresses = 0
    for tensor in tensors:
        if tensor is None:
            key.append(None)
        else:
            key.append(tensor.dtype)
            addresses |= tensor.data_ptr()
    is_aligned = addresses % ALIGNMENT == 0
    if is_aligned and (known := _known_launches.get(tuple(key))):
        compiled, handles, ordered = known
        stream = torch._C._cuda_getCurrentRawStream(device)
        return compiled.run(programs, 1, 1, stream, *handles, *tensors, *numbers, *ordered)

    source = load(kernel)
    compiled = source[(programs,)](*tensors, *numbers, **constants)
    if is_aligned and device >= 0:  # on a CPU, the interpreter compiles nothing
        if len(_known_launches) >= MOST_KNOWN_LAUNCHES:
            _known_launches.clear()
        handles = compiled.function, compiled.packed_metadata, None, None, None  # no hooks, as Inductor launches
        ordered = [constants[name] for name in source.arg_names[len(tensors) + len(numbers) :]]
        _known_launches[tuple(key)] = compiled, handles, ordered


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


def contiguous(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous()


def warps(count: int) -> dict[str, int]:
    """Launch options for that many warps. Told no limit, the assembler may spill a register to fit more programs."""
    return {"num_warps": count, "maxnreg": min(255, 2048 // count)}


def ceil_div(count: int, size: int) -> int:
    return (count + size - 1) // size


def power_of_two(count: int) -> int:
    """Round `count` up to a power of two."""
    return 1 << (count - 1).bit_length()
