"""Several models on the same images, which none of them was trained on, and how each differs from the first."""

import logging
from typing import Any

import numpy as np
import torch
from torch import nn

from couplformer.saved import ModelConfig, config_of
from couplformer.tasks.uncertainty import ByImage, differences
from data_prep.dataset import PreparedSet
from pipelines.runtime.config.metrics import is_by_class, metric_named
from pipelines.runtime.console import tables
from pipelines.runtime.console.output import counted, first_names, printable
from pipelines.runtime.errors import UsageError
from pipelines.runtime.inputs import seen_images
from pipelines.runtime.inputs.data import check_pixel_range
from pipelines.runtime.scoring.evaluation import as_the_model_takes_it, check_task, score_split, scored_part
from pipelines.runtime.tasks.registry import task_of
from pipelines.runtime.tasks.specification import cell, interval_note, scored_on

log = logging.getLogger(__name__)

Row = dict[str, Any]
NAMES_SHOWN = 5


def compare(
    models: dict[str, nn.Module], data: PreparedSet, split: str | None, batch_size: int, device: torch.device
) -> Row:
    """Score the models. The split is drawn as the last one's was; `test` comes first, since `val` may have chosen."""
    configs = {name: config_of(model) for name, model in models.items()}
    for config in configs.values():
        check_task(config, data)
        check_pixel_range(data.manifest, config, data.folder.uri)
    data, split, left_out = _unseen_part(data, split, configs)

    names = data.split(split).source.to_numpy()
    groups = data.groups(split)
    rows = []
    images = []
    for name, model in models.items():
        taken = as_the_model_takes_it(data, configs[name].preprocessing)
        scores, scored = score_split(model, taken, split, batch_size, device)
        model.cpu()  # the next one may need the GPU's memory
        rows.append({"model": name} | scores)
        images.append(task_of(model).by_image(scored.task, data.manifest))
    for row, own in zip(rows[1:], images[1:], strict=True):
        if own and images[0]:
            row |= _changes(own, images[0], groups, names)
    return {"split": split, "count": len(names), "left_out": left_out, "models": rows}


def _unseen_part(data: PreparedSet, split: str | None, configs: dict[str, ModelConfig]) -> tuple[PreparedSet, str, int]:
    """Choose the split, and leave out what any of the models was trained on. Also count those images."""
    last = [*configs.values()][-1]
    if "test" in data.counts:
        split = split or "test"
    split = split or scored_part(last, data, None)[1]
    if seen_images.holds_most(data, seen_images.with_list(last, data).trained_on):
        data = seen_images.split_as_in_training(last, data)
    count = len(data.split(split))
    is_seen = np.zeros(len(data.index), bool)
    for name, config in configs.items():
        config = seen_images.with_list(config, data)
        if config.has_unlisted_images:
            log.warning("%s does not list its images; any that it was trained on are scored too", name)
        is_seen |= seen_images.is_seen(data.index, config.trained_on)
    is_seen &= data.is_in(split)
    if is_seen.sum() == count:
        raise UsageError(
            f"each of the {count} images of {split} was trained on by one of the models; give them new data"
        )
    return data.without(is_seen), split, int(is_seen.sum())


def _changes(new: ByImage, old: ByImage, groups: np.ndarray, names: np.ndarray) -> Row:
    return {
        "differences": {name: estimate._asdict() for name, estimate in differences(new, old, groups).items()},
        "fixed": _most_first(names, old.errors.astype(float) - new.errors),
        "broken": _most_first(names, new.errors.astype(float) - old.errors),
    }


def _most_first(names: np.ndarray, gains: np.ndarray) -> list[str]:
    return names[np.argsort(-gains, kind="stable")[: np.count_nonzero(gains > 0)]].tolist()


def changed_images(comparison: Row) -> list[Row]:
    return [
        {"model": row["model"], "change": change, "image": image}
        for row in comparison["models"]
        for change in ("fixed", "broken")
        for image in row.get(change, ())
    ]


def as_text(comparison: Row, main_metric: str) -> str:
    first, *others = comparison["models"]
    names = [name for name in first.get("intervals", [main_metric]) if not is_by_class(name)]
    rows = [
        {"model": row["model"]} | {metric_named(name).title: cell(row, name) for name in names}
        for row in comparison["models"]
    ]
    lines = []
    for row in others:
        if changes := row.get("differences"):
            cells: Row = {
                metric_named(name).title: _difference(name, changes[name]) for name in names if name in changes
            }
            rows.append({"model": f"{row['model']} minus {first['model']}"} | cells)
            lines.append(_verdict(row["model"], first["model"], main_metric, changes[main_metric]))
            for change in ("fixed", "broken"):
                listed = f": {first_names(row[change], NAMES_SHOWN)}" if row[change] else ""
                lines.append(f"  {counted(len(row[change]), 'image')} {change}{listed}")
    for row in comparison["models"]:
        lines += [f"{row['model']}: {text}" for text in seen_images.caveats(row | {seen_images.LEFT_OUT: 0})]
    heading = f"Scored {scored_on(comparison)}"
    if comparison["left_out"]:
        heading += f"; {comparison['left_out']} more are left out, since a model was trained on them"
    return "\n".join([f"{heading}.", "", tables.markdown(rows), "", *map(printable, lines), *interval_note(first)])


def _difference(name: str, change: Row) -> str:
    metric = metric_named(name)
    interval = None if change["low"] is None else (change["low"], change["high"])
    return metric.number(change["value"], sign="+") + metric.bounds(interval, sign="+")


def _verdict(new: str, old: str, name: str, change: Row) -> str:
    metric = metric_named(name)
    if change["low"] is None or change["low"] <= 0 <= change["high"]:
        return f"These images do not tell {new} from {old} by {metric.label}."
    is_better = (change["value"] > 0) != metric.lower_is_better
    return f"{new} is {'better' if is_better else 'worse'} than {old} by {metric.label}."
