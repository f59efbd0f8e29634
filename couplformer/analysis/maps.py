"""One layer's attention, factored or dense, behind one interface that never holds a whole large map."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from couplformer.analysis.locality import Grid, Locality, coupled_locality, query_sums

WEIGHTS_AT_A_TIME = 1 << 23


@dataclass(frozen=True)
class FactoredMaps:
    rows: Tensor
    columns: Tensor
    stride: int  # pixels per cell

    @property
    def grid(self) -> Grid:
        return self.rows.shape[-1], self.columns.shape[-1]

    def locality(self) -> Locality:
        return coupled_locality(self.rows, self.columns)

    def of_query(self, row: int, column: int) -> Tensor:
        """The weights that one query cell gives to every cell, as (batch, heads, H, W)."""
        return self.rows[:, :, row, :, None] * self.columns[:, :, column, None, :]

    def overview(self, side: int) -> Tensor:
        """The (batch, heads, cells, cells) map, on a grid coarsened to at most `side` each way."""
        rows, columns = (
            _coarse(weights, _bins(weights.shape[-1], side, weights)) for weights in (self.rows, self.columns)
        )
        return (rows[..., :, None, :, None] * columns[..., None, :, None, :]).flatten(2, 3).flatten(3)


@dataclass(frozen=True)
class DenseMaps:
    of_queries: Callable[[slice], Tensor]  # (batch, heads, those queries, cells)
    grid: Grid
    stride: int

    @classmethod
    def from_projections(cls, q: Tensor, k: Tensor, scale: float, grid: Grid, stride: int) -> "DenseMaps":
        """q and k are (batch, heads, cells, D). A softmax over the cells alone renormalises without a class token."""
        return cls(lambda queries: (q[:, :, queries] @ k.mT * scale).softmax(-1), grid, stride)

    def _runs(self) -> Iterator[tuple[int, Tensor]]:
        count = max(1, WEIGHTS_AT_A_TIME // self.of_queries(slice(1)).numel())
        for first in range(0, self.grid[0] * self.grid[1], count):
            yield first, self.of_queries(slice(first, first + count))

    def locality(self) -> Locality:
        sums = torch.stack([query_sums(weights, first, self.grid) for first, weights in self._runs()]).sum(0)
        distance, nats, self_weight = sums / (self.grid[0] * self.grid[1])
        return Locality.on_grid(distance, nats, self_weight, self.grid)

    def of_query(self, row: int, column: int) -> Tensor:
        cell = row * self.grid[1] + column
        return self.of_queries(slice(cell, cell + 1))[:, :, 0].unflatten(-1, self.grid)

    def overview(self, side: int) -> Tensor:
        like = self.of_queries(slice(1))
        bins = torch.kron(_bins(self.grid[0], side, like), _bins(self.grid[1], side, like))
        parts = [bins[first : first + weights.shape[2]].T @ (weights @ bins) for first, weights in self._runs()]
        return torch.stack(parts).sum(0) / bins.sum(0)[:, None]


Maps = FactoredMaps | DenseMaps


def _bins(length: int, side: int, like: Tensor) -> Tensor:
    """(length, at most `side`): one where a place falls into a bin."""
    return F.one_hot(torch.arange(length) * min(side, length) // length).to(like)


def _coarse(weights: Tensor, bins: Tensor) -> Tensor:
    return bins.T @ weights @ bins / bins.sum(0)[:, None]
