"""Attention maps out of a running model: Couplformers, their twins, users' own attention and timm's ViTs.

Any of them may be the backbone of a detector or a segmenter, which is then run without the heads.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import Attention
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from couplformer.analysis.locality import diagonal
from couplformer.analysis.maps import DenseMaps, FactoredMaps, Maps
from couplformer.errors import CouplformerError
from couplformer.models import Couplformer
from couplformer.models.attention import FullAttention
from couplformer.models.backbone import OnBackbone, timm_part

Row = dict[str, Any]
Receiver = Callable[[int, Maps], None]
MEASURES = ("mad", "mad_pixels", "entropy", "self_weight")


def check_analysable(model: nn.Module) -> None:
    """Refuse a model whose attention maps cannot be had."""
    model = timm_part(model)
    if isinstance(model, Couplformer):
        for block, _ in _blocks(model):
            if not _has_true_maps(type(block.attn)):
                name = type(block.attn).__name__
                raise CouplformerError(f"{name} needs a `maps(x)` method of its own to be analysed")
    elif not _is_plain_vit(model):
        raise CouplformerError(
            f"attention can be analysed in Couplformers and timm's plain ViTs, not in {type(model).__name__}"
        )


def _has_true_maps(attention: type) -> bool:
    """Inherited maps would describe the parent's attention, not that of a class that attends in its own way."""
    if attention is FullAttention:
        return True
    for ancestor in attention.__mro__:
        if "maps" in vars(ancestor):
            return True
        if "attend" in vars(ancestor) or "forward" in vars(ancestor):
            break
    return False


def _is_plain_vit(model: nn.Module) -> bool:
    if not isinstance(model, VisionTransformer):
        return False
    return all(type(getattr(block, "attn", None)) is Attention for block in model.blocks)


def attention_maps(model: nn.Module, images: Tensor) -> list[Maps]:
    """Run the model on a batch, and return every layer's maps."""
    found: list[Maps] = []
    _run(model, images, lambda _, maps: found.append(maps))
    return found


def measure_locality(model: nn.Module, batches: Iterable[Tensor]) -> list[Row]:
    """Return one row per layer and head (both counted from 1), averaged over all the images.

    Batches may differ in height and width. A row's grid is then that of the last batch.
    """
    totals: dict[int, Tensor] = {}
    grids: dict[int, tuple[int, int]] = {}
    count = 0

    def add(layer: int, maps: Maps) -> None:
        found = maps.locality()
        measures = [found.mad, found.mad * diagonal(maps.grid) * maps.stride, found.entropy, found.self_weight]
        on_host = torch.stack(measures, 1).cpu()  # Apple's GPUs have no float64
        totals[layer] = totals.get(layer, 0) + on_host.double() * len(images)
        grids[layer] = maps.grid

    for images in batches:
        _run(model, images, add)
        count += len(images)
    return [
        {"layer": layer + 1, "head": head, "grid_height": grids[layer][0], "grid_width": grids[layer][1]}
        | dict(zip(MEASURES, values, strict=True))
        for layer, total in totals.items()
        for head, values in enumerate((total / count).tolist(), 1)
    ]


def summary(rows: list[Row]) -> dict[str, float]:
    """Take the least over all layers and heads, and the mean over the first third of the layers."""
    early = [row for row in rows if row["layer"] <= max(1, rows[-1]["layer"] // 3)]
    measures = {}
    for name in ("mad", "entropy"):
        measures[f"min_{name}"] = min(row[name] for row in rows)
        measures[f"early_{name}"] = sum(row[name] for row in early) / len(early)
    return measures | {"early_self_weight": sum(row["self_weight"] for row in early) / len(early)}


@torch.no_grad()
def _run(model: nn.Module, images: Tensor, receive: Receiver) -> None:
    check_analysable(model)
    if isinstance(model, OnBackbone) and (side := model.backbone.patch_side):  # a plain ViT takes only whole patches
        images = F.pad(images, (0, -images.shape[3] % side, 0, -images.shape[2] % side))
    model = timm_part(model)
    with contextlib.ExitStack() as undo:
        for part in model.modules():  # one by one, since frozen norms stay in eval mode during training
            undo.callback(setattr, part, "training", part.training)
        hooks = _our_hooks(model, receive) if isinstance(model, Couplformer) else _vit_hooks(model, images, receive)
        for module, hook in hooks:
            undo.enter_context(module.register_forward_pre_hook(hook))
        model.eval()(images)


def _blocks(model: Any) -> list[tuple[Any, int]]:
    """List each block with its stride in pixels."""
    return [(block, model.patch_size << n) for n, stage in enumerate(model.stages) for block in stage.blocks]


def _our_hooks(model: Couplformer, receive: Receiver) -> Iterator[tuple[nn.Module, Callable[..., None]]]:
    # On the block and not on its attention, so that the block itself keeps its fast form.
    for layer, (block, stride) in enumerate(_blocks(model)):

        def hook(block: Any, inputs: tuple[Tensor, ...], layer: int = layer, stride: int = stride) -> None:
            x = inputs[0] if block.local is None else block.local(inputs[0], None)
            receive(layer, _maps_of(block.attn, block.norm1(x), stride))

        yield block, hook


def _maps_of(attention: Any, x: Tensor, stride: int) -> Maps:
    grid = x.shape[1], x.shape[2]
    if not hasattr(attention, "maps"):
        return _full_maps(attention, x, stride)
    if isinstance(weights := attention.maps(x), Tensor):
        return DenseMaps(lambda queries: weights[:, :, queries], grid, stride)
    return FactoredMaps(weights[0], weights[1], stride)


def _full_maps(attention: FullAttention, x: Tensor, stride: int) -> DenseMaps:
    grid = x.shape[1], x.shape[2]
    scale = attention.head_dim**-0.5
    q, k, _ = attention.split(attention.qkv(x))
    k = k.flatten(2, 3)
    if not attention.radius:
        return DenseMaps.from_projections(q.flatten(2, 3), k, scale, grid, stride)
    q = attention.with_gain(q).flatten(2, 3)

    @torch.no_grad()  # the figures call it later, and the bias is a parameter
    def of_queries(queries: slice) -> Tensor:
        first, last, _ = queries.indices(q.shape[2])
        first_row, skipped = divmod(first, grid[1])
        bias = attention.score_bias(*grid, slice(first_row, (last - 1) // grid[1] + 1))
        return (q[:, :, queries] @ k.mT * scale + bias[:, skipped : skipped + last - first]).softmax(-1)

    return DenseMaps(of_queries, grid, stride)


def _vit_hooks(model: Any, images: Tensor, receive: Receiver) -> Iterator[tuple[nn.Module, Callable[..., None]]]:
    grid = model.patch_embed.dynamic_feat_size(images.shape[2:])
    stride = model.patch_embed.patch_size[0]
    for layer, block in enumerate(model.blocks):

        def hook(attention: Any, inputs: tuple[Tensor, ...], layer: int = layer) -> None:
            cells = inputs[0][:, model.num_prefix_tokens :]
            q, k, _ = attention.qkv(cells).unflatten(-1, (3, attention.num_heads, -1)).permute(2, 0, 3, 1, 4)
            receive(
                layer,
                DenseMaps.from_projections(attention.q_norm(q), attention.k_norm(k), attention.scale, grid, stride),
            )

        yield block.attn, hook
