"""The Couplformer network: a stem, stages of blocks with patch merging between them, and a pooled head."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from timm.layers import to_2tuple
from timm.models._features import feature_take_indices  # what timm's own models use; it has no public path
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from couplformer import user_code
from couplformer.errors import CouplformerError, check_choice
from couplformer.models import embedding, grids, layers
from couplformer.models.attention import MERGES, SCALES, CoupledAttention, FullAttention
from couplformer.models.initialisation import ATTENTION_INITS, initialise, start_subtracting

Sizes = Tensor | Sequence[Sequence[int]] | None
Part = TypeVar("Part", bound=nn.Module)
STEMS = {
    "patch": embedding.PatchStem,
    "conv": embedding.ConvStem,
    "pooled": embedding.PooledStem,
    "whitened": embedding.WhitenedStem,
}
POSITIONS = ("sine", "short_sine", "learned", "none")
ATTENTIONS = ("coupled", "full")
POOLS = ("attn", "avg", "")
LARGEST_RADIUS = 128
VALUE_CONVS = (0, 3, 5, 7)


class Stage(nn.Module):
    def __init__(self, merge: nn.Module | None, blocks: list[layers.Block]) -> None:
        super().__init__()
        self.downsample = merge
        self.blocks = nn.ModuleList(blocks)
        self.grad_checkpointing = False

    def forward(self, x: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
        if self.downsample is not None:
            x = self.downsample(x, mask)
            mask = grids.shrink(mask, 2)
        for block in self.blocks:
            recompute = self.grad_checkpointing and torch.is_grad_enabled()
            x = checkpoint(block, x, mask, use_reentrant=False) if recompute else block(x, mask)
        return x, mask


class Couplformer(layers.BackendNetwork):
    """Takes (B, C, H, W) images of any size. Inside, and out of `forward_features`, grids are (B, H, W, C).

    `sizes` gives each image's own height and width in a batch that is padded at the bottom and right. An image's
    features then do not depend on the rest of its batch, except through the `pooled` stem's batch norm in training.

    Args:
        dim: the first stage's width; each later stage doubles it.
        depths: blocks per stage.
        heads: heads per stage, or one number for all stages.
        attention: `coupled`, `full`, a list with one of these for each stage, or a user's own: `package.module:Name`,
            or a mapping with that as its `class`, beside its arguments.
        offset_bias: the radius of each head's learned bias by row and column offset; 0 for none.
        value_conv: the side of a depthwise convolution of v that coupled attention adds to its result; 0 for none.
        local: whether each block starts by adding a depthwise convolution of its input.
        attention_init: `small` random weights, or `subtract` for attention that starts by subtracting what it sees.
        img_size: sets the size of the `learned` position table, and nothing else.
    """

    output_fmt = "NHWC"

    def __init__(
        self,
        *,
        in_chans: int = 3,
        num_classes: int = 1000,
        img_size: int | Sequence[int] = 224,
        dim: int = 96,
        depths: int | Sequence[int] = (2, 2, 6, 2),
        heads: int | Sequence[int] = (3, 6, 12, 24),
        mlp_ratio: float = 4.0,
        patch_size: int = 4,
        stem: str = "patch",
        position: str = "sine",
        attention: user_code.Reference | Sequence[str] = "coupled",
        merge: str = "pool",
        scale: str = "length",
        offset_bias: int = 0,
        value_conv: int = 0,
        local: bool = False,
        attention_init: str = "small",
        global_pool: str = "attn",
        drop_rate: float = 0.0,
        attn_drop_rate: float = 0.0,
        drop_path_rate: float = 0.0,
    ) -> None:
        super().__init__()
        depths = list(depths) if isinstance(depths, list | tuple) else [depths]  # type: ignore[list-item]
        heads = list(heads) if isinstance(heads, list | tuple) else [heads] * len(depths)  # type: ignore[list-item]
        attention = list(attention) if isinstance(attention, tuple) else attention
        self.arguments: dict[str, Any] = {k: v for k, v in locals().items() if k not in ("self", "__class__")}
        _check_arguments(self.arguments)

        self.in_chans = in_chans
        self.patch_size = patch_size
        self.drop_rate = drop_rate
        self.stem = STEMS[stem](in_chans, dim, patch_size)
        self.position = _positions(position, dim, [-(-side // patch_size) for side in to_2tuple(img_size)])

        drop_paths = (drop_path_rate * block / max(1, sum(depths) - 1) for block in range(sum(depths)))
        self.stages = nn.ModuleList()
        self.feature_info: list[dict[str, Any]] = []
        for number, (depth, stage_heads) in enumerate(zip(depths, heads, strict=True)):
            width = dim << number
            make_attention = _attention_factory(stage_attentions(self.arguments)[number], self.arguments)
            attentions = (make_attention(width, stage_heads, attn_drop_rate) for _ in range(depth))
            blocks = [layers.Block(width, one, mlp_ratio, next(drop_paths), local) for one in attentions]
            self.stages.append(Stage(layers.PatchMerging(width // 2) if number else None, blocks))
            self.feature_info.append(
                {"num_chs": width, "reduction": patch_size << number, "module": f"stages.{number}"}
            )

        self.num_features = self.head_hidden_size = width
        self.norm: nn.Module = nn.LayerNorm(width)
        self.pool = layers.GlobalPool(width, global_pool)
        self.head_drop = nn.Dropout(drop_rate)
        self.apply(initialise)
        if attention_init == "subtract":
            for module in self.modules():
                if isinstance(module, layers.Block):
                    start_subtracting(module)
        self.reset_classifier(num_classes)

    def forward(self, x: Tensor, sizes: Sizes = None) -> Tensor:
        return self.forward_head(self.forward_features(x, sizes), sizes=sizes)

    def forward_features(self, x: Tensor, sizes: Sizes = None) -> Tensor:
        for grid, mask in self._stage_outputs(x, sizes):  # noqa: B007 - the last stage's are the ones wanted
            pass
        return grids.zero_padding(self.norm(grid), mask)

    def forward_head(self, x: Tensor, pre_logits: bool = False, sizes: Sizes = None) -> Tensor:
        mask = None
        if sizes is not None:
            cells = -(-torch.as_tensor(sizes, device=x.device) // (self.patch_size << (len(self.stages) - 1)))
            mask = grids.size_mask(cells, x.shape[1], x.shape[2])
        x = self.head_drop(self.pool(x, mask))
        return x if pre_logits else self.head(x)

    def forward_intermediates(
        self,
        x: Tensor,
        indices: int | list[int] | None = None,
        norm: bool = False,
        stop_early: bool = False,
        output_fmt: str = "NCHW",
        intermediates_only: bool = False,
        sizes: Sizes = None,
    ) -> list[Tensor] | tuple[Tensor, list[Tensor]]:
        """The chosen stages' outputs, with timm's arguments. Padded cells are zero."""
        check_choice("output_fmt", output_fmt, ("NCHW", "NHWC"))
        wanted, last_wanted = feature_take_indices(len(self.stages), indices)
        found = []
        for number, (grid, mask) in enumerate(self._stage_outputs(x, sizes)):
            is_last = number == len(self.stages) - 1
            if number in wanted:
                feature = grids.zero_padding(self.norm(grid) if norm and is_last else grid, mask)
                found.append(feature.permute(0, 3, 1, 2).contiguous() if output_fmt == "NCHW" else feature)
            if stop_early and number == last_wanted:
                break
        if intermediates_only:
            return found
        return grids.zero_padding(self.norm(grid) if is_last else grid, mask), found

    def _stage_outputs(self, x: Tensor, sizes: Sizes) -> Iterator[tuple[Tensor, Tensor | None]]:
        if x.ndim != 4 or x.shape[1] != self.in_chans:
            raise CouplformerError(f"images must be (batch, {self.in_chans}, H, W); got {tuple(x.shape)}")
        mask = None if sizes is None else _pixel_mask(sizes, x)
        x = self.stem(x.permute(0, 2, 3, 1), mask)
        mask = grids.shrink(mask, self.patch_size)
        if self.position is not None:
            x = self.position(x, mask)
        for stage in self.stages:
            x, mask = stage(x, mask)
            yield x, mask

    def prune_intermediate_layers(
        self, indices: int | list[int] = 1, prune_norm: bool = False, prune_head: bool = True
    ) -> list[int]:
        wanted, last_wanted = feature_take_indices(len(self.stages), indices)
        if prune_norm or last_wanted < len(self.stages) - 1:
            self.norm = nn.Identity()
        self.stages = self.stages[: last_wanted + 1]
        if prune_head:
            self.reset_classifier(0, "")
        return wanted

    def get_classifier(self) -> nn.Module:
        return self.head

    def reset_classifier(self, num_classes: int, global_pool: str | None = None) -> None:
        if global_pool is not None and global_pool != self.pool.kind:
            check_choice("global_pool", global_pool, POOLS)
            self.pool = self._adopt(layers.GlobalPool(self.num_features, global_pool))
        self.num_classes = num_classes
        self.global_pool = self.pool.kind
        self.arguments.update(num_classes=num_classes, global_pool=self.global_pool)
        self.head = self._adopt(nn.Linear(self.num_features, num_classes) if num_classes else nn.Identity())

    def _adopt(self, module: Part) -> Part:
        """Initialise a new part and put it where the rest is."""
        return module.apply(initialise).to(next(self.stem.parameters())).train(self.training)

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        for stage in self.stages:
            stage.grad_checkpointing = enable  # type: ignore[assignment]

    def no_weight_decay(self) -> set[str]:
        tables = (".row_bias", ".column_bias", ".cell_bias")
        return {"position.table"} | {name for name, _ in self.named_parameters() if name.endswith(tables)}

    def group_matcher(self, coarse: bool = False) -> dict[str, Any]:
        per_block = [(r"^stages\.(\d+)\.downsample", (0,)), (r"^stages\.(\d+)\.blocks\.(\d+)", None)]
        return {"stem": r"^stem|^position", "blocks": r"^stages\.(\d+)" if coarse else per_block}


def _pixel_mask(sizes: Sizes, images: Tensor) -> Tensor:
    sizes = torch.as_tensor(sizes)
    if sizes.shape != (images.shape[0], 2):
        raise CouplformerError(f"sizes must be one (height, width) per image; got shape {tuple(sizes.shape)}")
    # Reading values that are on a GPU would stall it, and would break a compiled graph. A fake tensor has none.
    readable = sizes.device.type == "cpu" and type(sizes) is Tensor and not torch.compiler.is_compiling()
    if readable and ((sizes < 1) | (sizes > torch.tensor(images.shape[2:]))).any():
        raise CouplformerError(f"sizes must lie between 1 and the batch's {tuple(images.shape[2:])}: {sizes.tolist()}")
    return grids.size_mask(sizes.to(images.device, non_blocking=images.is_cuda), images.shape[2], images.shape[3])


def _positions(kind: str, dim: int, grid: list[int]) -> nn.Module | None:
    if kind == "learned":
        return embedding.LearnedPositions(dim, (grid[0], grid[1]))
    if kind == "short_sine":
        return embedding.SinePositions(fastest=math.pi / 2, span=8.0, amplitude=3.0)  # waves from 4 cells to under 32
    return embedding.SinePositions() if kind == "sine" else None


def stage_attentions(arguments: dict[str, Any]) -> list[str]:
    """The kind of attention in each stage of a network with these `arguments`."""
    attention = arguments["attention"]
    return attention if isinstance(attention, list) else [attention] * len(arguments["depths"])


def _attention_factory(kind: str, arguments: dict[str, Any]) -> Callable[[int, int, float], nn.Module]:
    if kind == "full":
        return functools.partial(FullAttention, offset_bias=arguments["offset_bias"])
    if kind == "coupled":
        own = {name: arguments[name] for name in ("merge", "scale", "offset_bias", "value_conv")}
        return functools.partial(CoupledAttention, **own)
    return functools.partial(user_code.build, kind, nn.Module)


def _check_arguments(given: dict[str, Any]) -> None:
    choices = {"merge": MERGES, "scale": SCALES, "stem": tuple(STEMS), "global_pool": POOLS}
    for name, allowed in {**choices, "position": POSITIONS, "attention_init": ATTENTION_INITS}.items():
        check_choice(name, given[name], allowed)
    for name in ("in_chans", "dim", "patch_size", "depths", "heads"):
        values = given[name] if name in ("depths", "heads") else [given[name]]
        if not values or any(type(value) is not int or value < 1 for value in values):
            raise CouplformerError(f"{name} must be made of positive whole numbers, not {given[name]!r}")
    for name in ("drop_rate", "attn_drop_rate", "drop_path_rate"):
        if not isinstance(given[name], int | float) or not 0 <= given[name] < 1:
            raise CouplformerError(f"{name} must be at least 0 and below 1, not {given[name]!r}")
    if not isinstance(given["mlp_ratio"], int | float) or given["mlp_ratio"] <= 0:
        raise CouplformerError(f"mlp_ratio must be a positive number, not {given['mlp_ratio']!r}")
    if type(given["offset_bias"]) is not int or not 0 <= given["offset_bias"] <= LARGEST_RADIUS:
        raise CouplformerError(
            f"offset_bias must be a whole number from 0 to {LARGEST_RADIUS}, not {given['offset_bias']!r}"
        )
    kinds = stage_attentions(given)
    if isinstance(given["attention"], list) and (
        len(kinds) != len(given["depths"]) or any(kind not in ATTENTIONS for kind in kinds)
    ):
        raise CouplformerError(f"attention needs coupled or full for each of {len(given['depths'])} stages: {kinds}")
    is_users = user_code.name_of(given["attention"]) is not None
    if not is_users and any(kind not in ATTENTIONS for kind in kinds):
        raise CouplformerError(f"attention must be coupled, full or package.module:Name, not {given['attention']!r}")
    if given["offset_bias"] and is_users:
        raise CouplformerError("offset_bias applies to coupled and full attention, not to a class of your own")
    if given["attention_init"] != "small" and is_users:
        raise CouplformerError("attention_init applies to coupled and full attention, not to a class of your own")
    if type(given["value_conv"]) is not int or given["value_conv"] not in VALUE_CONVS:
        raise CouplformerError(f"value_conv must be 0, 3, 5 or 7, not {given['value_conv']!r}")
    if given["value_conv"] and "coupled" not in kinds:
        raise CouplformerError("value_conv applies to coupled attention, and no stage has that")
    if not isinstance(given["local"], bool):
        raise CouplformerError(f"local must be true or false, not {given['local']!r}")
    if given["stem"] != "patch" and given["patch_size"].bit_count() != 1:
        raise CouplformerError(f"this stem needs a patch_size that is a power of two, not {given['patch_size']}")
    if len(given["heads"]) != len(given["depths"]):
        raise CouplformerError(
            f"heads {given['heads']} and depths {given['depths']} must each have one entry per stage"
        )
    for number, heads in enumerate(given["heads"]):
        if (width := given["dim"] << number) % heads:
            raise CouplformerError(f"{heads} heads do not divide the width {width} of stage {number + 1}")
