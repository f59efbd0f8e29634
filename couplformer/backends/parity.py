"""Compare a back end with the plain form on small inputs, forward and backward.

The inputs are ones that their type holds exactly. `pool` is compared from its qkv on: in a whole block, a rounding
could change which channel it takes, and the gradients would then differ for no fault of the back end's.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from couplformer import precision
from couplformer.backends.eager import PLAIN
from couplformer.backends.protocol import Backend
from couplformer.models.attention import CoupledAttention, FullAttention
from couplformer.models.grids import size_mask, zero_padding

TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 5e-2}
HEAD_DIM = 32  # as in every shipped model but the smallest; Triton compiles other kernels for each
WIDTH = 2 * HEAD_DIM
MOST_SUMMED = 1000  # cells at full strength; PyTorch sums some gradients in fp16, which would overflow


@dataclass(frozen=True)
class Difference:
    where: str
    size: float  # the norm of the error over the norm of the plain form's result
    tolerance: float

    @property
    def is_close(self) -> bool:
        return self.size <= self.tolerance

    def __str__(self) -> str:
        return f"{self.where} is off by {self.size:.1e}, and {self.tolerance:.0e} is allowed"


@dataclass(frozen=True)
class Case:
    name: str
    step: Callable[[Backend, Tensor, Any, Tensor | None], Tensor]  # of the input, the module and the mask
    module: nn.Module
    shape: tuple[int, int, int, int]
    own_sides: list[tuple[int, int]] | None = None


def compare(backend: Backend, device: torch.device, dtype: torch.dtype, full_size: bool = False) -> Difference:
    """Return the largest difference from the plain form in float32. The caller's random streams stay where they are.

    `full_size` adds the grids of real models, which have other tiles and enough programs for a race to show.
    """
    differences = []
    with torch.random.fork_rng([device] if device.type == "cuda" else []), precision.without_tf32():
        for case in _cases(full_size):
            _seed(device)  # the numbers are drawn on the host, so every device gets those that the tests have tried
            for weight in case.module.to("cpu").parameters():
                weight.data = torch.randn_like(weight) * (weight.shape[-1] ** -0.5 if weight.ndim == 2 else 0.5)
            case.module.to(device)
            x = torch.randn(case.shape).to(device, dtype)
            ours = _results(case, backend, x if case.step is _attention else x.float(), dtype)
            expected = _results(case, PLAIN, x.float(), torch.float32)
            differences += [
                difference(f"{case.name}: {what}", ours.get(what), value, TOLERANCES[dtype])
                for what, value in expected.items()
            ]
    return max(differences, key=lambda difference: difference.size)


def difference(where: str, ours: Tensor | None, expected: Tensor, tolerance: float) -> Difference:
    size = math.inf if ours is None else float((ours - expected).norm() / expected.norm().clamp(min=1e-30))
    return Difference(where, math.inf if math.isnan(size) else size, tolerance)


def _block(backend: Backend, x: Tensor, block: Any, mask: Tensor | None) -> Tensor:
    return backend.block(x, block, mask)


def _attention(backend: Backend, qkv: Tensor, attn: Any, mask: Tensor | None) -> Tensor:
    return backend.attention(qkv, attn, mask)


def _norm_and_merge(backend: Backend, x: Tensor, parts: Any, mask: Tensor | None) -> Tensor:
    return backend.merge_windows(backend.norm(x, parts[0]), parts[1], parts[2])


def _cases(full_size: bool) -> Iterator[Case]:
    from couplformer.models.layers import Block  # which imports the back ends

    def mean_block(heads: int, drop_path: float = 0.0) -> Block:
        return Block(heads * HEAD_DIM, CoupledAttention(heads * HEAD_DIM, heads, merge="mean"), 1.5, drop_path)

    pool = CoupledAttention(WIDTH, 2, dropout=0.25, merge="pool", offset_bias=2)
    concat = Block(WIDTH, CoupledAttention(WIDTH, 2, merge="concat", offset_bias=2, value_conv=3), 1.5, 0.0)
    full = Block(9 * HEAD_DIM, FullAttention(9 * HEAD_DIM, 9, offset_bias=3), 0.5, 0.0)
    merging = nn.ModuleList([nn.LayerNorm(WIDTH), nn.LayerNorm(4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH, bias=False)])
    # The blocks have three widths, for the three ways in which a back end may compute an MLP.
    yield Case("pool", _attention, pool, (2, 2, 67, 3 * WIDTH), [(2, 67), (1, 41)])  # wider than one tile
    yield Case("concat", _block, concat, (2, 9, 4, WIDTH), [(7, 3), (9, 4)])
    yield Case("mean", _block, mean_block(5), (1, 3, 2, 5 * HEAD_DIM))
    yield Case("full attention", _block, full, (1, 2, 5, 9 * HEAD_DIM))
    yield Case("patch merging", _norm_and_merge, merging, (1, 4, 6, WIDTH))
    # A case of its own, since a device's draws may drop a branch from every image, and hide its faults.
    yield Case("drop path", _block, mean_block(1, drop_path=0.4), (6, 1, 2, HEAD_DIM))

    if full_size:
        yield Case("full attention at 25 x 42", _block, full, (2, 25, 42, 9 * HEAD_DIM), [(25, 42), (19, 30)])
        yield Case("patch merging at 56 x 56", _norm_and_merge, merging, (16, 56, 56, WIDTH))
        for batch, height, width, heads in [(16, 14, 14, 12), (4, 56, 56, 6), (1, 200, 334, 1)]:
            at = f"at {height} x {width}"
            yield Case(f"pool {at}", _attention, pool, (batch, height, width, 3 * WIDTH))
            yield Case(f"concat {at}", _block, concat, (batch, height, width, WIDTH))
            mean = mean_block(heads, drop_path=0.25 if batch > 8 else 0.0)
            yield Case(f"mean {at}", _block, mean, (batch, height, width, heads * HEAD_DIM))


def _results(case: Case, backend: Backend, x: Tensor, dtype: torch.dtype) -> dict[str, Tensor]:
    inputs = {"the input": x.clone().requires_grad_()} | dict(case.module.named_parameters())
    mask = None if case.own_sides is None else size_mask(torch.tensor(case.own_sides, device=x.device), *x.shape[1:3])
    _seed(x.device)
    with precision.autocast(dtype, x.device):
        result = zero_padding(case.step(backend, inputs["the input"], case.module, mask).float(), mask)
    branch = result.detach() - zero_padding(x, mask) if case.step is _block else result.detach()  # x would hide errors
    # Along the branch, the terms of a sum such as the gain's gradient agree in sign, and do not cancel.
    direction = branch + torch.arange(result.numel(), device=x.device).view(result.shape).sin() * branch.std() / 4
    direction /= max(1, math.prod(x.shape[:3]) / MOST_SUMMED)
    gradients = torch.autograd.grad(result, list(inputs.values()), direction, allow_unused=True)
    named = zip(inputs, gradients, strict=True)
    found = {f"the gradient of {name}": gradient.float() for name, gradient in named if gradient is not None}
    return {"the result": branch} | found


def _seed(device: torch.device) -> None:
    torch.default_generator.manual_seed(0)
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(0)
