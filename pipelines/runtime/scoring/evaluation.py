"""Scoring a saved model on a prepared set, in this process or as one rank of several."""

import copy
import logging
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from couplformer.errors import NotFiniteError
from couplformer.precision import without_tf32
from couplformer.prediction.fast_form import fast_form
from couplformer.preprocessing import Preprocessing
from couplformer.saved import ModelConfig, config_of
from couplformer.training import pulse
from couplformer.training.loop import Batch, on_device
from couplformer.training.world import World
from data_prep.cache import DEFAULT_LIMIT
from data_prep.dataset import PreparedSet, Samples
from data_prep.depth import Depth
from data_prep.files import Location
from data_prep.images import decoder
from data_prep.loader import EvaluationBatches, LoaderOptions, Transform
from data_prep.manifest import Manifest
from pipelines.runtime.cluster.connection import local_cpus
from pipelines.runtime.config.recipe import DataSettings
from pipelines.runtime.console.options import InferenceOptions
from pipelines.runtime.console.progress import progress
from pipelines.runtime.errors import UsageError
from pipelines.runtime.inputs import seen_images
from pipelines.runtime.inputs.models import open_given
from pipelines.runtime.inputs.shared_memory import fitting_processes
from pipelines.runtime.scoring import data_audit
from pipelines.runtime.storage.prepared_sources import PREPARED_SOURCES
from pipelines.runtime.tasks.registry import task_of
from pipelines.runtime.tasks.specification import Scoring, TaskSpec

log = logging.getLogger(__name__)

RESULTS = "results"


@without_tf32()
def evaluate_model(
    model: nn.Module,
    data: PreparedSet,
    split: str | None,
    batch_size: int,
    device: torch.device,
    review: Location | None = None,
    cpus: int | None = None,
) -> dict[str, Any]:
    """Return the scores and the split's name. For a task that has results for other tools, they are under `RESULTS`."""
    config = config_of(model)
    check_task(config, data)
    task = task_of(model)
    is_asked = bool(split)
    data, split = scored_part(config, data, split)
    if not is_asked:
        check_has_unseen(config, data, split)
    scores, scoring = score_split(model, data, split, batch_size, device, cpus)
    if review:
        task.write_review(review, scoring.task, config, scoring.samples, DEFAULT_LIMIT)
    if review and World.current(device).rank == 0:
        data_audit.write(review, model, data.split(split), batch_size)
    if task.results_name:
        scores[RESULTS] = task.results(scoring.task, data.manifest)
    return scores


def check_task(config: ModelConfig, data: PreparedSet) -> None:
    if config.task != data.manifest.task:
        raise UsageError(f"the model is for {config.task}, and {data.folder} is data for {data.manifest.task}")


@without_tf32()
def score_split(
    model: nn.Module,
    data: PreparedSet,
    split: str,
    batch_size: int,
    device: torch.device,
    cpus: int | None = None,
    settings: DataSettings | None = None,
) -> tuple[dict[str, Any], Scoring]:
    """Score all of a split, with intervals. The task that is returned holds the answers."""
    config = config_of(model)
    task = task_of(model)
    world = World.current(device)
    scoring = task.scoring(fast_form(model.to(device).eval()), data.manifest, data.split(split))
    size = scoring.batch_size or batch_size
    batches = batches_of(scoring.samples, scoring.transform, size, config, world, cpus, settings)
    scores: dict[str, Any] = scoring.task.evaluate(batches, world) | {"split": split}
    if not are_finite(scores, task):
        raise NotFiniteError
    scores |= seen_images.overlap(data, split, seen_images.with_list(config, data).trained_on)
    return scores | task.certainty(scoring.task, data.manifest, data.groups(split)), scoring


def are_finite(scores: dict[str, Any], task: TaskSpec) -> bool:
    """Accuracy is a number even where the outputs are NaN, and the loss is not."""
    return all(math.isfinite(scores.get(name, 0)) for name in ("eval_loss", task.main_metric))


def evaluate_share(
    options: InferenceOptions,
    data: Location,
    split: str | None,
    review: Location | None,
    cpus: int,
    device: torch.device,
) -> dict[str, Any]:
    """Score one rank's share of the images. The locations in `options` must mean the same on any node."""
    model = open_given(options, options.model)
    return evaluate_model(model, PreparedSet(data), split, options.batch_size, device, review, cpus)


def batches_of(
    samples: Samples,
    transform: Transform,
    batch_size: int,
    config: ModelConfig,
    world: World,
    cpus: int | None,
    settings: DataSettings | None,
    verb: str = "scored",
) -> Iterator[Batch]:
    """Load the samples once, in order. `settings` are those of the run, if this is part of one."""
    asked = settings.loader_workers if settings else None
    on_gpu = world.device.type == "cuda"
    processes = min((cpus or local_cpus()) - 1, len(samples) // batch_size) if on_gpu else 0
    batch_bytes = batch_size * config.preprocessing.framed_bytes
    processes = fitting_processes(processes if asked is None else asked, batch_bytes, bool(asked), may_be_none=True)
    cache = settings.cache_bytes if settings else DEFAULT_LIMIT
    options = LoaderOptions(world.rank, world.size, processes, on_gpu, cache)
    done = 0
    with progress(len(samples)) as update:
        for batch in pulse.beating(EvaluationBatches(samples, transform, batch_size, options)):
            yield on_device(batch, world.device)
            done += len(batch["images"])
            update(done, f"{verb} {done}/{len(samples)} images")


def scored_part(config: ModelConfig, data: PreparedSet, split: str | None) -> tuple[PreparedSet, str]:
    """Choose what to score: on a model's own data what training scored, and all of other data that had no splits.

    Unless a split is asked for, the images that the model was trained on are left out.
    """
    config = seen_images.with_list(config, data)
    chosen = split
    if config.data_fingerprint == data.manifest.fingerprint:
        data = seen_images.split_as_in_training(config, data)
    elif seen_images.holds_most(data, config.trained_on):
        log.info("This is the model's own data, with other images than it had")
        data = seen_images.split_as_in_training(config, data)
    elif data.manifest.holdout and data.folder.parent.name == PREPARED_SOURCES:
        chosen = split or "all"
    if config.has_unlisted_images:
        log.warning("This model does not list its images; any that it was trained on are scored too")
    chosen = chosen or data.scored_split or "all"
    if not split:
        data = seen_images.unseen(data, chosen, config.trained_on)
    return as_the_model_takes_it(data, config.preprocessing), chosen


def check_has_unseen(config: ModelConfig, data: PreparedSet, split: str) -> None:
    if seen_images.is_seen(data.index, seen_images.with_list(config, data).trained_on)[data.is_in(split)].all():
        raise UsageError(
            f"the model was trained on every image that would be scored ({split} of {data.folder}). "
            f"Give it other data, or pass --split {split} to score them anyway."
        )


def check_depth(manifest: Manifest, preprocessing: Preprocessing, where: str) -> None:
    """Refuse a set whose depth the model cannot take."""
    found = Depth(len(manifest.mean), manifest.depth) if manifest.depth else None
    needed = Depth(preprocessing.bands or 0, preprocessing.depth) if preprocessing.depth else None
    # Of deep images, only grey ones are scaled by a pixel range as they are decoded.
    if found == needed or (found and not needed and (found.channels == 1 or found == Depth(3, "8-bit"))):
        return
    remedy = ""
    if not found:
        remedy = "; if its source has those, prepare it with --depth full"
    elif not needed and found.has_picture:
        remedy = "; prepare its source with --depth 8"
    raise UsageError(f"the model takes {needed or '8-bit RGB'}, and {where} has {found or '8-bit RGB'}{remedy}")


def as_the_model_takes_it(data: PreparedSet, preprocessing: Preprocessing) -> PreparedSet:
    """Give a model of 8 bits a deep set's images as pictures."""
    manifest = data.manifest
    check_depth(manifest, preprocessing, data.folder.uri)
    if preprocessing.depth or not manifest.depth:
        return data
    black, white = preprocessing.pixel_range or manifest.pixel_range or (0, 255)
    as_pictures = copy.copy(data)
    as_pictures.decode = decoder((black, white))
    return as_pictures
