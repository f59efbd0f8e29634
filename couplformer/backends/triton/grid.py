"""The sizes of one call of coupled attention, the tiles that the kernels cut them into, and their launches.

The tiles depend on the sizes alone, with no autotuning, so that a resumed run adds in the same order.
"""

import torch
from torch import Tensor

from couplformer.backends.triton.launching import ceil_div, launch, power_of_two, warps
from couplformer.models.attention import score_scale

LONGEST_TILE = 64


def map_size(height: int, width: int) -> int:
    """The numbers in one head's two maps."""
    return _pitch(height) ** 2 + _pitch(width) ** 2


def _pitch(length: int) -> int:
    return ceil_div(length, 16) * 16


def _places(length: int) -> int:
    return min(LONGEST_TILE, max(16, power_of_two(length)))


class Grid:
    def __init__(self, shape: tuple[int, ...], heads: int, merge: str, scale: str) -> None:
        self.batch, self.height, self.width, self.channels = shape
        self.size = self.height, self.width
        self.heads = heads
        self.head_dim = self.channels // heads
        self.scales = tuple(
            score_scale(scale, self.head_dim, {"pool": side, "concat": side * self.head_dim}.get(merge, self.head_dim))
            for side in (self.width, self.height)
        )

        keys = max(16, power_of_two(max(self.size)))
        queries = 32 if keys in (32, 64) else 16
        warp_count = {16: 1, 32: 2, 64: 4, 128: 4}.get(keys, keys // 32)
        self.map_tiles = {"QUERIES": queries, "KEYS": keys, "num_stages": 1} | warps(warp_count)
        self.softmax_constants = self.map_tiles | {"HEADS": heads, "BY_LENGTH": scale == "length" and merge != "mean"}
        self.query_tiles = [ceil_div(_pitch(side), queries) for side in self.size]
        self.map_programs = self.batch * heads * sum(self.query_tiles)

    def launch_softmax(self, kernel: str, tensors: tuple[Tensor | None, ...], radius: int, *numbers: float) -> None:
        numbers = *self.size, *self.scales, *numbers
        launch(kernel, self.map_programs, tensors, numbers, RADIUS=radius, **self.softmax_constants)

    def launch_pool(self, kernel: str, *tensors: Tensor | None) -> None:
        padded = power_of_two(self.head_dim)
        cells = max(1, min(64, 2048 // padded))
        programs = self.batch * self.heads * ceil_div(self.height * self.width, cells)
        launch(kernel, programs, tensors, self.size, HEADS=self.heads, D=self.head_dim, CELLS=cells, PADDED=padded)

    def launch_mean(self, kernel: str, *tensors: Tensor) -> None:
        launch(kernel, self.map_programs, tensors, self.size, HEADS=self.heads, D=self.head_dim, **self.map_tiles)

    def plane_scores(self, planes: Tensor, scores: Tensor) -> None:
        launch("pool.plane_scores", self.map_programs, (planes, scores), self.size, TERMS=16, **self.map_tiles)

    def plane_scores_backward(self, scores_grad: Tensor, planes: Tensor) -> Tensor:
        planes_grad = torch.empty_like(planes)
        tile = 16 if max(self.size) <= 16 else 32
        launch(
            "pool.plane_scores_backward",
            self.batch * self.heads * 2 * ceil_div(self.height, tile) * ceil_div(self.width, tile),
            (scores_grad, planes, planes_grad),
            self.size,
            TILE=tile,
            TERMS=16,
            num_warps=2 if tile == 16 else 4,
            num_stages=2,
        )
        return planes_grad

    def mix(
        self,
        maps: Tensor,
        source: Tensor,
        *,
        vertical: bool,
        transposed: bool = False,
        addend: Tensor | None = None,
        sides: Tensor | None = None,
        target: Tensor | None = None,
        source_copy: Tensor | None = None,
    ) -> Tensor:
        """Apply the row maps (`vertical`) or the column maps."""
        target = source.new_empty(source.shape) if target is None else target
        length, across = self.size if vertical else reversed(self.size)
        places = _places(length)
        terms = 128
        if source.dtype == torch.float32:  # its three products need more registers, and more still in a loop over tiles
            terms = 64 if length <= places else 32
        launch(
            "mix.mix",
            self.batch * self.heads * ceil_div(length, places) * ceil_div(across * self.head_dim, terms),
            (maps, source, addend, sides, target, source_copy),
            self.size,
            SOURCE_CELL=self._cell(source),
            TARGET_CELL=self._cell(target),
            HEADS=self.heads,
            D=self.head_dim,
            VERTICAL=vertical,
            TRANSPOSED=transposed,
            PLACES=places,
            TERMS=terms,
            ONE_TILE=length <= places,
            num_warps=4 if length <= places else 8,  # with four, the loop over tiles spills registers on sm_86
            num_stages=2,
        )
        return target

    def mix_backward(
        self,
        maps: Tensor,
        source: Tensor,
        grad: Tensor,
        maps_grad: Tensor,
        *,
        vertical: bool,
        addend: Tensor | None = None,
        target: Tensor | None = None,
    ) -> Tensor:
        """Write the gradient of one `mix`'s maps, and return that of its source."""
        if self.size[0 if vertical else 1] > LONGEST_TILE or grad.dtype == torch.float32:  # too much for one program
            self.correlate(grad, source, None, maps_grad, vertical=vertical)
            return self.mix(maps, grad, vertical=vertical, transposed=True, addend=addend, target=target)
        target = grad.new_empty(grad.shape) if target is None else target
        self.correlate(grad, source, None, maps_grad, vertical=vertical, mixing=(maps, addend, target))
        return target

    def correlate(
        self,
        left: Tensor,
        right: Tensor,
        sides: Tensor | None,
        products: Tensor,
        *,
        vertical: bool,
        mixing: tuple[Tensor | None, Tensor | None, Tensor | None] = (None, None, None),
    ) -> None:
        length = self.size[0 if vertical else 1]
        places = _places(length)
        is_wide_float32 = places == 64 and left.dtype == torch.float32  # with four warps it spills registers on sm_86
        launch(
            "mix.correlate",
            self.batch * self.heads * ceil_div(length, places) ** 2,
            (left, right, sides, products, *mixing),
            self.size,
            LEFT_CELL=self._cell(left),
            RIGHT_CELL=self._cell(right),
            TARGET_CELL=0 if mixing[2] is None else self._cell(mixing[2]),
            HEADS=self.heads,
            D=self.head_dim,
            VERTICAL=vertical,
            PLACES=places,
            TERMS=64 if left.element_size() == 2 else 32,
            num_warps=2 if places == 16 else 8 if is_wide_float32 else 4,
            num_stages=3,
        )

    def _cell(self, grid: Tensor) -> int:
        """How far apart the cells lie in a contiguous grid, or in a third of a qkv."""
        return self.channels if grid.is_contiguous() else 3 * self.channels
