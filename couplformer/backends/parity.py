"""Compare a back end with the plain form on small inputs, forward and backward.

Each step is compared on its own, from inputs that its type holds exactly. In a whole block, a rounding could change
which channel `pool` takes, and the gradients would then differ for no fault of the back end's.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from timm.layers import DropPath
from torch import Tensor, nn

from couplformer import precision
from couplformer.backends.eager import PLAIN
from couplformer.backends.protocol import Backend
from couplformer.models.attention import CoupledAttention
from couplformer.models.grids import size_mask

TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 5e-2}
WIDTH = 32
Step = Callable[..., tuple[Tensor, ...] | Tensor]  # takes a back end, the residual stream and a product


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


def compare(backend: Backend, device: torch.device, dtype: torch.dtype, full_size: bool = False) -> Difference:
    """Return the largest difference from the plain form in float32. The caller's random streams stay where they are.

    `full_size` adds the grids of real models, which have other tiles and enough programs for a race to show.
    """
    differences = []
    with torch.random.fork_rng([device] if device.type == "cuda" else []), precision.without_tf32():
        _seed(device)
        for name, step, parts, grid, product_width in _steps(device, full_size):
            weights = dict(parts.to(device).named_parameters())
            for weight in weights.values():
                weight.data = torch.randn_like(weight) / 2
            x = torch.randn(*grid, WIDTH, device=device)
            product = torch.randn(*grid, product_width, device=device).to(dtype)
            ours = _results(step, backend, x, product, weights)
            expected = _results(step, PLAIN, x, product.float(), weights)
            for what, value in expected.items():
                size = float((ours[what] - value).norm() / value.norm()) if what in ours else math.inf
                differences.append(
                    Difference(f"{name}: {what}", math.inf if math.isnan(size) else size, TOLERANCES[dtype])
                )
    return max(differences, key=lambda difference: difference.size)


def _steps(device: torch.device, full_size: bool) -> Iterator[tuple[str, Step, nn.Module, tuple[int, int, int], int]]:
    """Each step's name, its call, the modules that it reads, its grid, and the width of the product that it takes."""
    norm = nn.LayerNorm(WIDTH)
    linear = nn.Linear(WIDTH, WIDTH)
    drop_path = DropPath(0.25)
    both = nn.ModuleDict({"norm": norm, "linear": linear})
    yield "norm", lambda on, x, _: on.norm_linear(x, norm, linear), both, (2, 5, 7), 1
    yield "GELU", lambda on, x, hidden: on.add_gelu_linear(x, hidden, linear, drop_path), linear, (8, 3, 2), WIDTH

    pool = CoupledAttention(WIDTH, 2, dropout=0.25, merge="pool", scale="length", offset_bias=2)
    mask = size_mask(torch.tensor([[3, 67], [2, 41]], device=device), 3, 67)  # wider than one tile
    no_drop = DropPath(0.0)
    yield "pool", lambda on, x, qkv: on.add_attention(x, qkv, pool, mask, no_drop), pool, (2, 3, 67), 3 * WIDTH
    concat = CoupledAttention(WIDTH, 4, merge="concat", scale="length")
    yield "concat", lambda on, x, qkv: on.add_attention(x, qkv, concat, None, no_drop), concat, (1, 3, 2), 3 * WIDTH

    if full_size:
        yield "large norm", lambda on, x, _: on.norm_linear(x, norm, linear), both, (16, 56, 56), 1
        for grid in [(32, 14, 14), (8, 56, 56), (1, 200, 334)]:
            name = "pool at {1} x {2}".format(*grid)
            yield name, lambda on, x, qkv: on.add_attention(x, qkv, pool, None, no_drop), pool, grid, 3 * WIDTH


def _results(
    step: Step, backend: Backend, x: Tensor, product: Tensor, weights: dict[str, nn.Parameter]
) -> dict[str, Tensor]:
    inputs: dict[str, Tensor] = {"x": x.clone().requires_grad_(), "the product": product.clone().requires_grad_()}
    _seed(x.device)
    with precision.autocast(product.dtype, x.device):
        outputs = step(backend, *inputs.values())
    result = (sum(outputs) if isinstance(outputs, tuple) else outputs).float()  # type: ignore[union-attr]
    branch = result.detach() - x  # x would hide an error in the branch
    # Along the branch, the terms of a sum such as the gain's gradient agree in sign, and do not cancel.
    direction = branch + torch.arange(result.numel(), device=x.device).view(result.shape).sin() * branch.std() / 4
    inputs |= weights
    gradients = torch.autograd.grad(result, list(inputs.values()), direction, allow_unused=True)
    named = zip(inputs, gradients, strict=True)
    found = {f"the gradient of {name}": gradient.float() for name, gradient in named if gradient is not None}
    return {"the result": branch} | found


def _seed(device: torch.device) -> None:
    torch.default_generator.manual_seed(0)
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(0)
