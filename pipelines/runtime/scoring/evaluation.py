"""Scoring a saved model on a prepared set, in this process or as one rank of several."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from couplformer.precision import without_tf32
from couplformer.saved import ModelConfig, config_of
from couplformer.tasks.average_precision import results_file
from couplformer.tasks.classification import Classification
from couplformer.tasks.detection import Detection
from couplformer.tasks.detection_batches import DetectionEvaluation
from couplformer.training.augmentation import EvaluationTransform
from couplformer.training.loop import Batch, on_device
from couplformer.training.world import World
from data_prep.cache import DEFAULT_LIMIT
from data_prep.dataset import PreparedSet, Samples
from data_prep.files import Location
from data_prep.loader import EvaluationBatches, LoaderOptions, Transform
from pipelines.runtime.cluster.connection import local_cpus
from pipelines.runtime.cluster.user_code import UserCode
from pipelines.runtime.console.progress import progress
from pipelines.runtime.errors import UsageError
from pipelines.runtime.inputs.models import open_model
from pipelines.runtime.storage.prepared_sources import PREPARED_SOURCES
from pipelines.runtime.tasks.review import write_judgement

log = logging.getLogger(__name__)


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
    """For a detector, `detections` is also there, in the form of COCO's results file."""
    config, manifest, world = config_of(model), data.manifest, World.current(device)
    if config.task != manifest.task:
        raise UsageError(f"the model is for {config.task}, and {data.folder} is data for {manifest.task}")
    data, split = scored_part(config, data, split)
    samples, steps, model = data.split(split), config.preprocessing, model.to(device)
    if config.task == "classification":
        samples = _with_models_labels(samples, manifest.classes, config.classes)
        batches = _batches(samples, EvaluationTransform(steps), batch_size, world, cpus)
        judge = Classification(model, steps, classes=config.classes, threshold=config.threshold)
        scores = judge.evaluate(batches, world)
        if review and judge.answers:
            write_judgement(review, config, samples, judge.answers, DEFAULT_LIMIT)
        return scores | {"split": split}

    task = Detection(model, steps, _datas_labels(config.classes, manifest.classes), manifest.masks)
    scores = task.evaluate(_batches(samples, DetectionEvaluation(steps), 1, world, cpus), world)
    return scores | {"split": split, "detections": results_file(task.scored, manifest.category_ids or [])}


def evaluate_worker(
    model: str, code: UserCode, data: Location, options: dict[str, Any], device: torch.device, cpus: int
) -> dict[str, Any]:
    torch.set_num_threads(cpus)
    code.install()
    opened = open_model(model, options["storage"], options["trust_code"], options["mlflow_uri"])
    return evaluate_model(
        opened, PreparedSet(data), options["split"], options["batch_size"], device, options["review"], cpus
    )


def _batches(
    samples: Samples, transform: Transform, batch_size: int, world: World, cpus: int | None
) -> Iterator[Batch]:
    on_gpu, done = world.device.type == "cuda", 0
    processes = min(12, (cpus or local_cpus()) - 1) if on_gpu else 0
    options = LoaderOptions(world.rank, world.size, max(0, processes), on_gpu)
    with progress(len(samples)) as update:
        for batch in EvaluationBatches(samples, transform, batch_size, options):
            yield on_device(batch, world.device)
            done += len(batch["images"])
            update(done, f"scored {done}/{len(samples)} images")


def scored_part(config: ModelConfig, data: PreparedSet, split: str | None) -> tuple[PreparedSet, str]:
    """On its own data a model is scored as in training. Other data that came without splits is scored whole."""
    if config.data_fingerprint == data.manifest.fingerprint:
        data = PreparedSet(data.folder, config.data_holdout) if config.data_holdout else data
    elif data.manifest.holdout and data.folder.parent.name == PREPARED_SOURCES:
        return data, split or "all"
    return data, split or data.scored_split or "all"


def _with_models_labels(samples: Samples, data_classes: list[str], model_classes: list[str]) -> Samples:
    """Classes are matched by name, so a set that lacks some of the model's is still scored rightly."""
    if data_classes == model_classes:
        return samples
    numbers = {name: label for label, name in enumerate(model_classes)}
    if unknown := [data_classes[label] for label in np.unique(samples.label) if data_classes[label] not in numbers]:
        raise UsageError(_not_known(unknown, model_classes))
    return replace(samples, label=np.array([numbers.get(name, -1) for name in data_classes])[samples.label])


def _datas_labels(model_classes: list[str], data_classes: list[str]) -> dict[int, int]:
    """Also by name. Objects of a class that the model lacks count as missed."""
    numbers = {name: label for label, name in enumerate(data_classes)}
    labels = {label: numbers[name] for label, name in enumerate(model_classes) if name in numbers}
    if unknown := sorted(set(data_classes) - set(model_classes)):
        if not labels:
            raise UsageError(_not_known(unknown, model_classes))
        log.warning(_not_known(unknown, model_classes))
    return labels


def _not_known(unknown: list[str], model_classes: list[str]) -> str:
    return (
        f"the model does not know {len(unknown)} of the data's classes, such as {unknown[0]!r}; "
        f"its own are named like {model_classes[0]!r}"
    )
