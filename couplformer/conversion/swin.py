"""A Swin's shape and weights as a Couplformer's. Everything but the windows carries over as it is."""

import re
from typing import Any

import torch
from timm.models.swin_transformer import SwinTransformer
from torch import Tensor

VALUE_CONV = 5
OUTSIDE = -24.0  # the bias, below a table's largest, of an offset that no window holds
RENAMED = {r"^patch_embed\.": "stem.", r"^layers\.": "stages.", r"^head\.fc\.": "head."}


def arguments_like(swin: SwinTransformer, coupled_stages: int, merge: str) -> dict[str, Any]:
    """The arguments of a Couplformer with this Swin's shape, whose first stages are coupled and the rest full."""
    layers: Any = swin.layers
    first_blocks = [layer.blocks[0] for layer in layers]
    return {
        "dim": swin.embed_dim,
        "depths": [len(layer.blocks) for layer in layers],
        "heads": [block.attn.num_heads for block in first_blocks],
        "mlp_ratio": first_blocks[0].mlp_ratio,
        "patch_size": swin.patch_embed.patch_size[0],
        "attention": ["coupled" if stage < coupled_stages else "full" for stage in range(len(layers))],
        "merge": merge,  # `concat` or `mean`: under `pool`, Swin's q and k would mean nothing
        "scale": "length",
        "offset_bias": max(max(block.window_size) for block in first_blocks),
        "value_conv": VALUE_CONV if coupled_stages else 0,
        "position": "none",
        "global_pool": "avg",
    }


def converted_weights(
    swin: SwinTransformer, weights: dict[str, Tensor], arguments: dict[str, Any]
) -> dict[str, Tensor]:
    """Turn `weights` into those of a Couplformer with `arguments`. Only the shape of `swin` is read."""
    converted: dict[str, Tensor] = {}
    for key, value in weights.items():
        name = key
        for old, new in RENAMED.items():
            name = re.sub(old, new, name)
        if name.endswith(".relative_position_bias_table"):
            block = swin.get_submodule(key.rpartition(".attn.")[0])
            kind = arguments["attention"][int(name.split(".")[1])]
            tables = _attention_weights(block, value, kind, arguments)
            converted |= {f"{name.rpartition('.')[0]}.{part}": table for part, table in tables.items()}
        elif ".downsample." in name:
            converted[name] = _rows_first(value)
        else:
            converted[name] = value
    return converted


def _rows_first(weight: Tensor) -> Tensor:
    """Swin merges the four cells of a window column by column, and we merge them row by row."""
    return weight.unflatten(-1, (2, 2, -1)).transpose(-3, -2).flatten(-3)


def _attention_weights(block: Any, table: Tensor, kind: str, arguments: dict[str, Any]) -> dict[str, Tensor]:
    heads = table.shape[1]
    cell_bias = _cell_bias(block, table, arguments["offset_bias"])
    if kind == "full":
        return {"gain": torch.ones(heads), "cell_bias": cell_bias}
    side = arguments["value_conv"]
    return {
        "gain": torch.zeros(heads),  # unfitted, merged content scores do more harm than good
        "row_bias": cell_bias.logsumexp(2),
        "column_bias": cell_bias.logsumexp(1),
        "value_conv.weight": torch.zeros(block.dim, 1, side, side),
    }


def _cell_bias(block: Any, table: Tensor, radius: int) -> Tensor:
    """Swin's relative bias, plus the logarithm of how often a window holds two cells at each offset."""
    height, width = block.window_size
    # Swin's offsets are the query's place less the key's, and ours are the reverse.
    bias = table.T.unflatten(1, (2 * height - 1, 2 * width - 1)).flip(1, 2).float()
    rows, columns = map(_log_share, block.window_size, block.input_resolution)
    bias = bias + (rows[:, None] + columns).to(bias.device)
    bias = bias - bias.amax((1, 2), keepdim=True)
    margins = (radius + 1 - width,) * 2 + (radius + 1 - height,) * 2
    return torch.nn.functional.pad(bias, margins, value=OUTSIDE)


def _log_share(window: int, grid: int) -> Tensor:
    offsets = torch.arange(1 - window, window)
    if window >= grid:  # the one window holds every pair
        return torch.zeros(len(offsets))
    return (1 - offsets.abs() / window).log()
