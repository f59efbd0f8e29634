"""Scoring a saved model on a prepared set."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from couplformer.saved import ModelConfig, config_of
from couplformer.tasks.classification import Classification
from couplformer.training.augmentation import EvaluationTransform
from couplformer.training.loop import Batch
from couplformer.training.world import World
from data_prep.dataset import PreparedSet, Samples
from data_prep.loader import EvaluationBatches, LoaderOptions
from pipelines.runtime.cluster import local_cpus
from pipelines.runtime.data import PREPARED_SOURCES
from pipelines.runtime.errors import UsageError
from pipelines.runtime.progress import progress


def evaluate_model(
    model: nn.Module, data: PreparedSet, split: str | None, batch_size: int, device: torch.device
) -> dict[str, Any]:
    config = config_of(model)
    data, split = scored_part(config, data, split)
    samples = _with_models_labels(data.split(split), data.manifest.classes, config.classes)
    on_gpu = device.type == "cuda"
    options = LoaderOptions(processes=min(12, local_cpus() - 1) if on_gpu else 0, pin_memory=on_gpu)

    def batches() -> Iterator[Batch]:
        done = 0
        with progress(len(samples)) as update:
            for batch in EvaluationBatches(samples, EvaluationTransform(config.preprocessing), batch_size, options):
                yield {name: values.to(device, non_blocking=True) for name, values in batch.items()}
                done += len(batch["labels"])
                update(done, f"scored {done}/{len(samples)} images")

    return Classification(model.to(device), config.preprocessing).evaluate(batches(), World(device)) | {"split": split}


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
        raise UsageError(
            f"the model does not know {len(unknown)} of the data's classes, such as {unknown[0]!r}; "
            f"its own are named like {model_classes[0]!r}"
        )
    return replace(samples, label=np.array([numbers.get(name, -1) for name in data_classes])[samples.label])
