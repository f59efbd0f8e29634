"""Coupled attention as two operators: from the packed qkv product to the projection's input, and back.

`kernels/maps.py` describes the planes, the maps and the extents that pass between the kernels.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from couplformer.backends.triton.launching import ceil_div, launch, operator, power_of_two, shapes_of
from couplformer.backends.triton.pointwise import contiguous
from couplformer.models.attention import score_scale

LONGEST_SIDE = 512  # one program holds a query's scores for all keys
WIDEST_HEAD = 1024


class Kept(NamedTuple):
    """What the forward pass leaves for the backward pass."""

    v: Tensor
    planes: Tensor
    largest: Tensor  # empty under `concat`
    softmax: Tensor
    maps: Tensor


@operator
def coupled_attention(
    qkv: Tensor,
    mask: Tensor | None,
    gain: Tensor | None,
    row_bias: Tensor | None,
    column_bias: Tensor | None,
    dropout_factors: Tensor | None,
    heads: int,
    merge: str,
    scale: str,
    for_backward: bool,
) -> list[Tensor]:
    """Return the mixed (B, H, W, C) values, followed by `Kept` if `for_backward`."""
    grid = _Grid(qkv.shape[:3], qkv.shape[3] // 3, heads, merge, scale, mask)
    qkv = qkv.contiguous()
    q_and_k, v = qkv.split(2 * grid.channels, -1)
    kept = _new_kept(qkv, heads, merge, for_backward)
    largest = kept.largest if for_backward and grid.pools else None

    grid.launch_merge("maps.merge", q_and_k, grid.extents, kept.planes, largest)
    inputs = map(contiguous, (gain, row_bias, column_bias, dropout_factors))
    outputs = kept.softmax if for_backward else None, kept.maps
    launch(
        "maps.make_maps",
        grid.map_programs,
        *(kept.planes, grid.extents, *inputs, *outputs, *grid.sides, *grid.scales),
        PLANES=grid.planes,
        RADIUS=0 if row_bias is None else row_bias.shape[1] // 2,
        TERMS=16,
        **grid.map_tiles,
    )
    by_rows = grid.mix(kept.maps, v, vertical=True, from_qkv=True, source_copy=kept.v if for_backward else None)
    mixed = grid.mix(kept.maps, by_rows, vertical=False)
    return [mixed, *kept] if for_backward else [mixed]


@shapes_of(coupled_attention)
def _(qkv: Tensor, *arguments: Any) -> list[Tensor]:
    *_, heads, merge, _, for_backward = arguments
    mixed = qkv.new_empty(*qkv.shape[:3], qkv.shape[3] // 3)
    return [mixed, *_new_kept(qkv, heads, merge, for_backward)] if for_backward else [mixed]


@operator
def coupled_attention_backward(
    mixed_grad: Tensor,
    saved: list[Tensor],
    mask: Tensor | None,
    gain: Tensor | None,
    radius: int,
    dropout: float,
    heads: int,
    merge: str,
    scale: str,
) -> list[Tensor]:
    """Return qkv's gradient and the forward result. With a `gain`, the offset bias's three gradients follow."""
    kept = Kept(*(tensor.contiguous() for tensor in saved))
    grid = _Grid(kept.v.shape[:3], kept.v.shape[3], heads, merge, scale, mask)
    mixed_grad = mixed_grad.contiguous()
    qkv_grad = kept.v.new_empty(grid.batch, *grid.sides, 3 * grid.channels)
    q_and_k_grad, v_grad = qkv_grad.split(2 * grid.channels, -1)

    by_rows = grid.mix(kept.maps, kept.v, vertical=True)
    mixed = grid.mix(kept.maps, by_rows, vertical=False)
    by_rows_grad = grid.mix(kept.maps, mixed_grad, vertical=False, transposed=True)
    grid.mix(kept.maps, by_rows_grad, vertical=True, transposed=True, into_qkv=v_grad)
    maps_grad = torch.empty_like(kept.softmax)
    grid.correlate(by_rows_grad, kept.v, mixed_grad, by_rows, maps_grad)

    scores_grad = torch.empty_like(maps_grad)
    bias_sums = None if gain is None else maps_grad.new_empty(grid.batch, heads, sum(grid.query_tiles), 2 * radius + 1)
    launch(
        "maps.softmax_backward",
        grid.map_programs,
        *(maps_grad, kept.softmax, kept.maps if dropout else None, grid.extents, scores_grad, bias_sums),
        *(*grid.sides, *grid.scales, 1 / (1 - dropout)),
        RADIUS=radius,
        **grid.map_tiles,
    )

    tile = 16 if max(grid.sides) <= 16 else 32
    per_head = 2 * grid.planes * ceil_div(grid.height, tile) * ceil_div(grid.width, tile)
    planes_grad = torch.empty_like(kept.planes)
    gain_sums = None if gain is None else maps_grad.new_empty(grid.batch, heads, per_head)
    launch(
        "maps.scores_backward",
        grid.batch * heads * per_head,
        *(scores_grad, kept.planes, contiguous(gain), planes_grad, gain_sums, *grid.sides),
        HEADS=heads,
        PLANES=grid.planes,
        TILE=tile,
        TERMS=16,
        num_warps=2 if tile == 16 else 4,
        num_stages=2,
    )
    grid.launch_merge(
        "maps.merge_backward", planes_grad, grid.extents, kept.largest if grid.pools else None, q_and_k_grad
    )

    if gain_sums is None or bias_sums is None:
        return [qkv_grad, mixed]
    table_grads = (part.sum((0, 2)) for part in bias_sums.split(grid.query_tiles, 2))
    return [qkv_grad, mixed, gain_sums.sum((0, 2)), *table_grads]


@shapes_of(coupled_attention_backward)
def _(
    mixed_grad: Tensor, saved: list[Tensor], mask: Tensor | None, gain: Tensor | None, radius: int, *_: Any
) -> list[Tensor]:
    v = Kept(*saved).v
    results = [v.new_empty(*v.shape[:3], 3 * v.shape[3]), v.new_empty(v.shape)]
    if gain is None:
        return results
    table = (gain.shape[0], 2 * radius + 1)
    return results + [v.new_empty(shape, dtype=torch.float32) for shape in (gain.shape, table, table)]


def _new_kept(qkv: Tensor, heads: int, merge: str, for_backward: bool) -> Kept:
    """Allocate them all. Those that only a backward pass needs are empty if there will be none."""
    batch, height, width, _ = qkv.shape
    channels = qkv.shape[3] // 3
    head_dim = channels // heads
    kept_batch = batch if for_backward else 0
    map_size = _pitch(height) ** 2 + _pitch(width) ** 2
    channel_number = torch.uint8 if head_dim <= 256 else torch.int16
    return Kept(
        v=qkv.new_empty(kept_batch, height, width, channels),
        planes=qkv.new_empty(batch, heads, 2, 1 if merge == "pool" else head_dim, height, width),
        largest=qkv.new_empty(kept_batch if merge == "pool" else 0, heads, 2, height, width, dtype=channel_number),
        softmax=qkv.new_empty(kept_batch, heads, map_size, dtype=torch.float32),
        maps=qkv.new_empty(batch, heads, map_size),
    )


def _pitch(length: int) -> int:
    return ceil_div(length, 16) * 16


class _Grid:
    """The sizes of one call, and the tiles that the kernels cut them into.

    The tiles depend on the sizes alone, with no autotuning, so that a resumed run adds in the same order.
    """

    def __init__(
        self, shape: tuple[int, ...], channels: int, heads: int, merge: str, scale: str, mask: Tensor | None
    ) -> None:
        self.batch, self.height, self.width = shape
        self.sides = self.height, self.width
        self.channels = channels
        self.heads = heads
        self.head_dim = channels // heads
        self.pools = merge == "pool"
        self.planes = 1 if self.pools else self.head_dim
        self.scales = [score_scale(scale, self.head_dim, side * self.planes) for side in (self.width, self.height)]
        self.extents = None if mask is None else self._extents(mask, scale)

        keys = max(16, power_of_two(max(self.sides)))
        queries = 32 if keys in (32, 64) else 16
        warps = {16: 1, 32: 2, 64: 4, 128: 4}.get(keys, keys // 32)
        self.map_tiles = {"HEADS": heads, "QUERIES": queries, "KEYS": keys, "num_warps": warps, "num_stages": 1}
        self.query_tiles = [ceil_div(_pitch(side), queries) for side in self.sides]
        self.map_programs = self.batch * heads * sum(self.query_tiles)

    def _extents(self, mask: Tensor, scale: str) -> Tensor:
        extents = torch.empty(self.batch, 4, dtype=torch.float32, device=mask.device)
        extents[:, 0] = mask[:, :, 0].sum(1)
        extents[:, 1] = mask[:, 0, :].sum(1)
        extents[:, 2:] = score_scale(scale, self.head_dim, extents[:, :2].flip(1) * self.planes)
        return extents

    def launch_merge(self, kernel: str, *tensors: Tensor | None) -> None:
        padded = power_of_two(self.head_dim)
        cells = max(1, min(64, 2048 // padded))
        launch(
            kernel,
            self.batch * self.heads * ceil_div(self.height * self.width, cells),
            *(*tensors, *self.sides),
            QKV_CELL=3 * self.channels,
            HEADS=self.heads,
            D=self.head_dim,
            POOL=self.pools,
            CELLS=cells,
            PADDED=padded,
        )

    def mix(
        self,
        maps: Tensor,
        source: Tensor,
        vertical: bool,
        transposed: bool = False,
        from_qkv: bool = False,
        into_qkv: Tensor | None = None,
        source_copy: Tensor | None = None,
    ) -> Tensor:
        """Apply the row maps (`vertical`) or the column maps.

        With `from_qkv` the source is v's part of a qkv. `into_qkv` is such a part to write the result to.
        """
        target = source.new_empty(source.shape) if into_qkv is None else into_qkv
        length, across = self.sides if vertical else reversed(self.sides)
        places = _places(length)
        terms = 128
        if source.dtype == torch.float32:  # its three products need more registers, and more still in a loop over tiles
            terms = 64 if length <= places else 32
        launch(
            "mix.mix",
            self.batch * self.heads * ceil_div(length, places) * ceil_div(across * self.head_dim, terms),
            *(maps, source, target, source_copy, *self.sides),
            SOURCE_CELL=3 * self.channels if from_qkv else self.channels,
            TARGET_CELL=self.channels if into_qkv is None else 3 * self.channels,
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

    def correlate(self, by_rows_grad: Tensor, v: Tensor, mixed_grad: Tensor, by_rows: Tensor, out: Tensor) -> None:
        places = _places(max(self.sides))
        is_wide_float32 = places == 64 and v.dtype == torch.float32  # with four warps it spills registers on sm_86
        row_programs, column_programs = (self.batch * self.heads * ceil_div(side, places) ** 2 for side in self.sides)
        launch(
            "mix.correlate",
            row_programs + column_programs,
            *(by_rows_grad, v, mixed_grad, by_rows, out, *self.sides, row_programs),
            HEADS=self.heads,
            D=self.head_dim,
            PLACES=places,
            TERMS=64 if v.element_size() == 2 else 32,
            num_warps=2 if places == 16 else 8 if is_wide_float32 else 4,
            num_stages=3,
        )


def _places(length: int) -> int:
    return min(64, max(16, power_of_two(length)))
