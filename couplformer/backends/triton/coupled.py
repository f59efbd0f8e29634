"""Coupled attention as two operators: from the product that holds q and k to the projection's input, and back.

That product is the packed (B, H, W, 3C) qkv. Under `mean` it is the line means of q and k, (B * (H + W), 2C), and v
comes apart. `kernels/maps.py` describes the scores and maps that pass between the kernels.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from couplformer.backends.triton.grid import Grid, map_size
from couplformer.backends.triton.launching import contiguous, operator, shapes_of

LONGEST_SIDE = 512  # one program holds a query's scores for all keys
WIDEST_HEAD = 1024

_grid = functools.lru_cache(1024)(Grid)


class Results(NamedTuple):
    """What the forward pass gives. All but the first are for the backward pass, and are empty where it needs none."""

    mixed: Tensor
    v: Tensor  # a contiguous copy, so that the rest of qkv can be freed
    by_rows: Tensor
    scores: Tensor
    maps: Tensor
    planes: Tensor
    largest: Tensor


@operator
def coupled_attention(
    product: Tensor,
    v: Tensor | None,
    sides: Tensor | None,
    gain: Tensor | None,
    row_bias: Tensor | None,
    column_bias: Tensor | None,
    dropout_factors: Tensor | None,
    heads: int,
    merge: str,
    scale: str,
    copies_v: bool,
    for_backward: bool,
) -> list[Tensor]:
    """Return `Results`."""
    results = _new_results(product, v, heads, merge, copies_v, for_backward)
    grid = _grid(results.mixed.shape, heads, merge, scale)
    product = product.contiguous()
    if v is None:
        q, k, v = product.chunk(3, -1)
    if merge == "pool":
        largest = results.largest if for_backward else None
        grid.launch_pool("pool.pool", product[..., : 2 * grid.channels], sides, results.planes, largest)
        grid.plane_scores(results.planes, results.scores)
    elif merge == "mean":
        v = v.contiguous()
        grid.launch_mean("mean.mean_scores", product, results.scores)
    else:
        grid.correlate(q, k, sides, results.scores, vertical=True)
        grid.correlate(q, k, sides, results.scores, vertical=False)

    offset_bias = contiguous(gain), contiguous(row_bias), contiguous(column_bias)
    tensors = results.scores, sides, *offset_bias, dropout_factors, results.maps
    grid.launch_softmax("maps.make_maps", tensors, _radius(row_bias))
    grid.mix(results.maps, v, vertical=True, target=results.by_rows, source_copy=results.v if copies_v else None)
    grid.mix(results.maps, results.by_rows, vertical=False, target=results.mixed)
    return list(results)


@shapes_of(coupled_attention)
def _(product: Tensor, v: Tensor | None, *arguments: Any) -> list[Tensor]:
    *_, heads, merge, _, copies_v, for_backward = arguments
    return list(_new_results(product, v, heads, merge, copies_v, for_backward))


@operator
def coupled_attention_backward(
    mixed_grad: Tensor,
    more_v_grad: Tensor | None,
    product: Tensor | None,
    v: Tensor | None,
    kept: list[Tensor],
    sides: Tensor | None,
    gain: Tensor | None,
    row_bias: Tensor | None,
    column_bias: Tensor | None,
    dropout: float,
    heads: int,
    merge: str,
    scale: str,
) -> list[Tensor]:
    """Return the gradients of the product, under `mean` of v, and with a `gain` those of the offset bias.

    `kept` is the end of `Results`, from `by_rows` on. `pool` needs no `product`, and `concat` no `v`.
    `more_v_grad` is what reached the copy of v.
    """
    by_rows, scores, maps, planes, largest = kept
    grid = _grid(by_rows.shape, heads, merge, scale)
    gradients = _new_gradients(by_rows, merge)
    v_grad = gradients[-1][..., -grid.channels :]
    product = contiguous(product)
    v = product[..., -grid.channels :] if v is None else v.contiguous()  # type: ignore[index]

    maps_grad = torch.empty_like(scores)
    by_rows_grad = grid.mix_backward(maps, by_rows, mixed_grad.contiguous(), maps_grad, vertical=False)
    grid.mix_backward(maps, v, by_rows_grad, maps_grad, vertical=True, addend=contiguous(more_v_grad), target=v_grad)

    radius = _radius(row_bias)
    scores_grad = torch.empty_like(scores if merge == "pool" else maps)
    bias_sums = None if gain is None else scores.new_empty(grid.batch, heads, sum(grid.query_tiles), 2 * radius + 2)
    offset_bias = contiguous(gain), contiguous(row_bias), contiguous(column_bias)
    tensors = scores, sides, *offset_bias, maps_grad, maps if dropout else None, scores_grad, bias_sums
    grid.launch_softmax("maps.maps_backward", tensors, radius, 1 / (1 - dropout))

    if product is None:
        planes_grad = grid.plane_scores_backward(scores_grad, planes)
        grid.launch_pool("pool.pool_backward", planes_grad, sides, largest, gradients[0][..., : 2 * grid.channels])
    elif merge == "mean":
        grid.launch_mean("mean.mean_scores_backward", scores_grad, product, gradients[0])
    else:
        # The scores are `correlate(q, k)`, so the gradient of each is a mix of the other.
        (q, k, _), (q_grad, k_grad, _) = product.chunk(3, -1), gradients[0].chunk(3, -1)
        for target, other, transposed in ((q_grad, k, False), (k_grad, q, True)):
            mix = functools.partial(grid.mix, scores_grad, other, transposed=transposed, sides=sides)
            mix(vertical=False, addend=mix(vertical=True), target=target)

    if bias_sums is not None:
        of_rows, of_columns = bias_sums.sum(0).split(grid.query_tiles, 1)
        gradients += [bias_sums[..., -1].sum((0, 2)), of_rows[..., :-1].sum(1), of_columns[..., :-1].sum(1)]
    return gradients


@shapes_of(coupled_attention_backward)
def _(*arguments: Any) -> list[Tensor]:
    *_, kept, _, gain, row_bias, column_bias, _, _, merge, _ = arguments
    offset_bias = [] if gain is None else [gain, row_bias, column_bias]
    return _new_gradients(kept[0], merge) + [part.new_empty(part.shape, dtype=torch.float32) for part in offset_bias]


def _radius(table: Tensor | None) -> int:
    return 0 if table is None else table.shape[1] // 2


def _new_results(
    product: Tensor, v: Tensor | None, heads: int, merge: str, copies_v: bool, for_backward: bool
) -> Results:
    batch, height, width, channels = (*product.shape[:3], product.shape[3] // 3) if v is None else v.shape
    pooled = batch if merge == "pool" else 0
    channel_number = torch.uint8 if channels // heads <= 256 else torch.int16
    return Results(
        mixed=product.new_empty(batch, height, width, channels),
        v=product.new_empty(batch if copies_v else 0, height, width, channels),
        by_rows=product.new_empty(batch, height, width, channels),
        scores=product.new_empty(batch, heads, map_size(height, width), dtype=torch.float32),
        maps=product.new_empty(batch, heads, map_size(height, width)),
        planes=product.new_empty(pooled, heads, 2, height, width),
        largest=product.new_empty(pooled if for_backward else 0, heads, 2, height, width, dtype=channel_number),
    )


def _new_gradients(like: Tensor, merge: str) -> list[Tensor]:
    batch, height, width, channels = like.shape
    if merge == "mean":
        return [like.new_empty(batch * (height + width), 2 * channels), like.new_empty(like.shape)]
    return [like.new_empty(batch, height, width, 3 * channels)]
