"""A model's locality on a prepared set, and the files that show it."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import nn

from couplformer.analysis.capture import Row, attention_maps, check_analysable, measure_locality
from couplformer.analysis.maps import Maps
from couplformer.preprocessing import Picture, Preprocessing
from couplformer.saved import attach_config, config_of
from data_prep.cache import DEFAULT_LIMIT
from data_prep.dataset import PreparedSet, Samples
from data_prep.reader import ShardReader
from pipelines.runtime.scoring.evaluation import scored_part

FORMAT_VERSION = 1
FILES = ("locality.parquet", "depth.png", "maps.png", "factors.png", "query.png")


@dataclass(frozen=True)
class Analysis:
    rows: list[Row]
    images: int
    example: tuple[np.ndarray, list[Maps]]
    split: str


def at_size(model: nn.Module, size: tuple[int, int] | None) -> nn.Module:
    """Check that the model can be analysed, and set it up for images of `size`, if one is given."""
    check_analysable(model)
    if not size:
        return model
    if hasattr(model, "set_input_size"):  # timm's ViTs resample their position table
        model.set_input_size(img_size=size)  # type: ignore[operator]
    config = config_of(model)
    return attach_config(model, replace(config, preprocessing=replace(config.preprocessing, size=size)))


def locality_on(
    model: nn.Module,
    preprocessing: Preprocessing,
    samples: Samples,
    images: int,
    batch_size: int,
    cache_bytes: int = DEFAULT_LIMIT,
) -> list[Row]:
    """Measure locality over `images` samples. They are spread evenly, since foreign shards may be sorted by class."""
    count = min(images, len(samples))
    reader = ShardReader(samples, cache_bytes)
    device = next(model.parameters()).device
    chosen = (np.arange(count) * len(samples) // count).tolist()

    def batches() -> Iterator[torch.Tensor]:
        for first in range(0, count, batch_size):
            inputs = (_as_input(one, preprocessing) for one in reader.pictures(chosen[first : first + batch_size]))
            for _, alike in itertools.groupby(inputs, np.shape):  # a picture may keep its shape
                yield torch.from_numpy(np.stack(list(alike))).to(device)

    return measure_locality(model, batches())


def analyse(
    model: nn.Module, data: PreparedSet, split: str | None, images: int, batch_size: int, picture: Picture | None
) -> Analysis:
    config = config_of(model)
    data, split = scored_part(config, data, split)
    samples = data.split(split)
    preprocessing = config.preprocessing
    if picture is None:
        picture = next(ShardReader(samples).pictures([0]))
    images_shown = torch.from_numpy(_as_input(picture, preprocessing))[None]
    maps = attention_maps(model, images_shown.to(next(model.parameters()).device))
    rows = locality_on(model, preprocessing, samples, images, batch_size)
    return Analysis(
        rows, min(images, len(samples)), (np.asarray(preprocessing.visible(preprocessing.middle(picture))), maps), split
    )


def _as_input(picture: Picture, preprocessing: Preprocessing) -> np.ndarray:
    return preprocessing.normalised(preprocessing.middle(picture)).transpose(2, 0, 1)


def splits_of(found: dict[str, Analysis]) -> str:
    return " or ".join(sorted({result.split for result in found.values()}))


def write_files(found: dict[str, Analysis], query: tuple[float, float], folder: Path) -> None:
    from couplformer.analysis import figures

    rows = [{"model": name, **row, "images": result.images} for name, result in found.items() for row in result.rows]
    table = pa.Table.from_pylist(rows, metadata={"format_version": str(FORMAT_VERSION)})
    pq.write_table(table, folder / "locality.parquet")
    examples = {name: result.example for name, result in found.items()}
    drawn = {
        "depth": figures.depth_figure({name: result.rows for name, result in found.items()}, splits_of(found)),
        "maps": figures.maps_figure(examples),
        "factors": figures.factors_figure(examples),
        "query": figures.query_figure(examples, query),
    }
    for name, figure in drawn.items():
        if figure is not None:
            figure.savefig(folder / f"{name}.png", dpi=110)
