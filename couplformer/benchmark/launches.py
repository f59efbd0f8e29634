"""Count what a GPU would do in a training step, on a machine that has none: launches, bytes and waits.

The model runs on fake tensors, which have sizes and no values. Views and allocations launch nothing. Our own operators
are opened up, and each kernel or PyTorch operator inside them counts. A launch moves each of its tensors once.
"""

import contextlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from couplformer.backends.triton import launching

ALLOCATIONS = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view", "device")
READ_NOTHING = ("zeros_like", "ones_like", "new_zeros", "new_ones", "fill_", "zero_", "bernoulli_")
COPIES = ("copy_", "_foreach_copy_")  # their first argument is the result, and is not read
WAITS = ("_local_scalar_dense", "nonzero", "masked_select", "equal", "is_nonzero")
HOST_COPIES = ("cpu", "numpy", "tolist")  # on the CPU tensors that stand in for a GPU's, these call no operator


@dataclass(frozen=True)
class Operation:
    name: str
    bytes_moved: int
    flops: int  # of matrix products and convolutions; a multiply-add is two


@dataclass
class Work:
    operations: list[Operation] = field(default_factory=list)
    waits: Counter[str] = field(default_factory=Counter)
    triton_launches: list[launching.Launch] = field(default_factory=list)

    def add(self, name: str, tensors: Any, flops: int) -> None:
        size = sum(_size(leaf) for leaf in tree_leaves(tensors) if isinstance(leaf, Tensor))
        self.operations.append(Operation(name, size, flops))

    @property
    def launches(self) -> Counter[str]:
        return Counter(operation.name for operation in self.operations)


def training_work(
    model: nn.Module, shape: tuple[int, ...], dtype: torch.dtype = torch.bfloat16, padded: bool = False
) -> Work:
    """Count a step under a GPU's autocast to `dtype`: forward, backward, clipping and AdamW.

    The model may be on `meta`. `padded` also hands it each image's size.
    """
    with FakeTensorMode():
        weights, inputs = _fakes(model, shape, padded)
        labels = torch.zeros(shape[0], dtype=torch.long)
        parameters = [weight for weight in weights.values() if weight.requires_grad]
        optimizer = torch.optim.AdamW(parameters, fused=True)
        for parameter in parameters:
            parameter.grad = torch.empty_like(parameter)
        optimizer.step()  # only the first step allocates the moments
        optimizer.zero_grad()
        with counting() as work:
            with gpu_autocast(dtype):
                loss = F.cross_entropy(torch.func.functional_call(model, weights, inputs), labels)
            loss.backward()
            nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
            optimizer.step()
    return work


def inference_work(
    model: nn.Module, shape: tuple[int, ...], dtype: torch.dtype = torch.bfloat16, padded: bool = False
) -> Work:
    with FakeTensorMode():
        weights, inputs = _fakes(model, shape, padded)
        with counting() as work, gpu_autocast(dtype), torch.no_grad():
            torch.func.functional_call(model, weights, inputs)
    return work


def _fakes(model: nn.Module, shape: tuple[int, ...], padded: bool) -> tuple[dict[str, Tensor], tuple[Tensor, ...]]:
    tensors = (*model.named_parameters(), *model.named_buffers())
    weights = {name: torch.empty(t.shape, dtype=t.dtype, requires_grad=t.requires_grad) for name, t in tensors}
    images = torch.empty(shape)
    return weights, (images, torch.empty(shape[0], 2, dtype=torch.long)) if padded else (images,)


@contextlib.contextmanager
def counting() -> Iterator[Work]:
    """Count the operators that are called inside. Triton kernels are counted and not run."""
    work = Work()

    def note(launch: launching.Launch) -> None:
        work.add(launch.kernel, launch.arguments, _kernel_flops(launch))
        work.triton_launches.append(launch)

    with launching.diverted(note), _HostCopies(work), _Counter(work):
        yield work


@contextlib.contextmanager
def gpu_autocast(dtype: torch.dtype) -> Iterator[None]:
    """A GPU's autocast for CPU tensors. Fake GPU tensors have the real one, but cannot take a backward pass."""
    with torch.autocast("cpu", dtype) if dtype != torch.float32 else contextlib.nullcontext(), _Float32Reductions():
        yield


class _Float32Reductions(TorchFunctionMode):
    """What autocast adds on a GPU: norms, softmax and sums give float32."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(function, "__name__", "")
        if (
            torch.is_autocast_enabled("cpu")
            and name in ("layer_norm", "softmax", "sum")
            and args[0].is_floating_point()
        ):
            args = (args[0].float(), *args[1:])
        return function(*args, **kwargs)


class _HostCopies(TorchFunctionMode):
    def __init__(self, work: Work) -> None:
        super().__init__()
        self.work = work

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := getattr(function, "__name__", "")) in HOST_COPIES:
            self.work.waits[name] += 1
        return function(*args, **kwargs or {})


class _Counter(TorchDispatchMode):
    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # a compiled model then stays compiled, and its calls to cuBLAS and cuDNN are counted

    def __init__(self, work: Work) -> None:
        super().__init__()
        self.work = work

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operator in launching.BODIES:
            with self:
                return launching.BODIES[operator](*args, **kwargs)
        name = operator.overloadpacket.__name__
        if name in WAITS:
            self.work.waits[name] += 1
        result = operator(*args, **kwargs)
        has_tensors = any(isinstance(leaf, Tensor) for leaf in tree_leaves((args, result)))
        if has_tensors and not operator.is_view and name not in ALLOCATIONS:
            moved = () if name in READ_NOTHING else args, () if name in COPIES else result
            self.work.add(name, moved, _operator_flops(operator, args, result))
        return result


def _operator_flops(operator: Any, args: Any, result: Any) -> int:
    formula = flop_registry.get(operator.overloadpacket)
    if operator.overloadpacket is torch.ops.aten.mm:
        args = args[:2]  # the formula does not know `out_dtype`
    return formula(*args, out_val=result) if formula else 0


def _kernel_flops(launch: launching.Launch) -> int:
    """The products of a kernel's whole tiles, with their padding. Those of `pool` and `mean` are too small to count."""
    sizes = launch.constants
    numbers = [argument for argument in launch.arguments if isinstance(argument, int)]
    if launch.kernel == "mlp.end_block":
        multiply_adds = sizes["ROWS"] * sizes["PADDED"] * (sizes["PADDED"] + 2 * sizes["HIDDEN"])
    elif launch.kernel.startswith("mlp."):
        recomputes = launch.kernel.endswith("backward") and launch.arguments[2] is None
        multiply_adds = sizes["ROWS"] * sizes["COLUMNS"] * sizes["WIDTH"] * (1 + recomputes)
    elif launch.kernel == "mix.mix":
        length = numbers[0 if sizes["VERTICAL"] else 1]
        multiply_adds = sizes["PLACES"] ** 2 * sizes["TERMS"] * launching.ceil_div(length, sizes["PLACES"])
    elif launch.kernel == "mix.correlate":
        multiply_adds = sizes["PLACES"] ** 2 * sizes["D"] * max(numbers) * (2 if sizes["TARGET_CELL"] else 1)
    elif launch.kernel.startswith("full."):
        keys = 64 * launching.ceil_div(numbers[0], 8) * launching.ceil_div(numbers[1], 8)
        multiply_adds = 64 * keys * sizes["PADDED"] * (2 if launch.kernel == "full.attend" else 4)
    else:
        return 0
    return 2 * multiply_adds * launch.programs


def _size(tensor: Tensor) -> int:
    """Count a tensor's bytes. A broadcast axis is read once."""
    size = tensor.element_size()
    for length, stride in zip(tensor.shape, tensor.stride(), strict=True):
        size *= length if stride else 1
    return size
