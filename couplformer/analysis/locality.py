"""The three measures, from a dense attention map or, exactly, from its row and column factors."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from couplformer.errors import CouplformerError

Grid = tuple[int, int]


@dataclass(frozen=True)
class Locality:
    """Each is (heads,), averaged over query cells and images."""

    mad: Tensor  # mean distance from the query, as a share of the grid's diagonal
    entropy: Tensor  # divided by that of uniform attention
    self_weight: Tensor

    @classmethod
    def on_grid(cls, distance: Tensor, nats: Tensor, self_weight: Tensor, grid: Grid) -> "Locality":
        """Normalise a distance in cells and an entropy in nats. On a single cell both are zero."""
        return cls(distance / (diagonal(grid) or 1), nats / (math.log(grid[0] * grid[1]) or 1), self_weight)


def diagonal(grid: Grid) -> float:
    """The distance from corner centre to corner centre, in cells."""
    return math.hypot(grid[0] - 1, grid[1] - 1)


def coupled_locality(rows: Tensor, columns: Tensor) -> Locality:
    """Measure a (batch, heads, H, H) and a (batch, heads, W, W) map. Entropies add and self weights multiply."""
    are_square = all(side.ndim == 4 and side.shape[2] == side.shape[3] for side in (rows, columns))
    if not are_square or rows.shape[:2] != columns.shape[:2]:
        raise CouplformerError(
            f"expected (batch, heads, H, H) and (batch, heads, W, W); got {rows.shape}, {columns.shape}"
        )
    rows, columns = _precise(rows), _precise(columns)
    grid = rows.shape[-1], columns.shape[-1]
    down, across = (torch.arange(side).to(rows) for side in grid)
    distance = ((_offsets(rows) @ torch.hypot(down[:, None], across)) * _offsets(columns)).sum(-1)
    nats = _nats(rows).mean(-1) + _nats(columns).mean(-1)
    self_weight = rows.diagonal(0, -2, -1).mean(-1) * columns.diagonal(0, -2, -1).mean(-1)
    return Locality.on_grid(distance.mean(0), nats.mean(0), self_weight.mean(0), grid)


def dense_locality(weights: Tensor, grid: Grid) -> Locality:
    """Measure a row-major (batch, heads, T, T) map. Tokens before the cells, such as a class token, are dropped."""
    cells = grid[0] * grid[1]
    if weights.ndim != 4 or weights.shape[2] != weights.shape[3] or weights.shape[2] < cells:
        raise CouplformerError(f"expected (batch, heads, T, T) with T at least {cells}; got {tuple(weights.shape)}")
    weights = _precise(weights[..., -cells:, -cells:])
    sums = query_sums(weights / weights.sum(-1, keepdim=True).clamp(min=torch.finfo(weights.dtype).tiny), 0, grid)
    distance, nats, self_weight = sums / cells
    return Locality.on_grid(distance, nats, self_weight, grid)


def query_sums(weights: Tensor, first: int, grid: Grid) -> Tensor:
    """Distance, entropy and self weight as (3, heads), summed over a run of queries that starts at cell `first`."""
    cell = torch.arange(grid[0] * grid[1], device=weights.device)
    row, column = (cell // grid[1]).to(weights), (cell % grid[1]).to(weights)
    queries = slice(first, first + weights.shape[2])
    distances = torch.hypot(row[queries, None] - row, column[queries, None] - column)
    per_query = [(weights * distances).sum(-1), _nats(weights), weights.diagonal(first, -2, -1)]
    return torch.stack(per_query).sum(-1).mean(1)


def _precise(weights: Tensor) -> Tensor:
    return weights.to(torch.promote_types(weights.dtype, torch.float32))


def _nats(weights: Tensor) -> Tensor:
    return torch.special.entr(weights).sum(-1)


def _offsets(weights: Tensor) -> Tensor:
    """The distribution of |key - query| along one axis, averaged over queries."""
    place = torch.arange(weights.shape[-1], device=weights.device)
    totals = weights.new_zeros(weights.shape[:-1])
    return totals.index_add(-1, (place[:, None] - place).abs().flatten(), weights.flatten(-2)) / len(place)
