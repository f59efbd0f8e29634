"""What differs between classification and detection in a run: the task, its transforms and its sampler."""

from dataclasses import dataclass

import numpy as np
from torch import nn

from couplformer.saved import ModelConfig
from couplformer.tasks.classification import Classification
from couplformer.tasks.detection import Detection
from couplformer.tasks.detection_batches import DetectionEvaluation, DetectionTraining
from couplformer.training.augmentation import EvaluationTransform, TrainingTransform
from couplformer.training.loop import Task
from data_prep import order
from data_prep.dataset import Samples
from data_prep.loader import Transform
from pipelines.runtime.config.recipe import Recipe


@dataclass(frozen=True)
class TaskParts:
    task: Task
    training: Transform
    evaluation: Transform
    sampler: order.Sampler


def task_parts(recipe: Recipe, config: ModelConfig, model: nn.Module, samples: Samples) -> TaskParts:
    steps = config.preprocessing
    if recipe.task == "classification":
        task = Classification(
            model,
            steps,
            recipe.augment.label_smoothing,
            classes=config.classes,
            class_weights=_class_weights(recipe, np.bincount(samples.label, minlength=len(config.classes))),
            threshold=recipe.train.threshold if len(config.classes) == 2 else None,
        )
        return TaskParts(
            task,
            TrainingTransform(recipe.augment, steps, recipe.seed),
            EvaluationTransform(steps),
            order.BalancedSampler(samples.label) if recipe.data.balanced else order.lane_sampler,
        )
    model.freeze_unused()  # type: ignore[operator]
    # A worker sees an image or two at a time: too few to improve on a trained backbone's statistics.
    model.frozen_batch_norm = recipe.model.init is not None  # type: ignore[assignment]
    return TaskParts(
        Detection(model, steps),
        DetectionTraining(steps, recipe.seed, recipe.detection.min_scale, recipe.augment.flip, bool(model.has_masks)),
        DetectionEvaluation(steps),
        order.GroupedSampler(samples.height > samples.width),
    )


def _class_weights(recipe: Recipe, counts: np.ndarray) -> list[float] | None:
    """Scaled so that the average image drawn counts once, which keeps the loss and its clipping as they were."""
    if (asked := recipe.train.class_weights) is None:
        return None
    weights = 1 / counts.clip(min=1) if asked == "balanced" else np.array(asked)
    return (weights / np.average(weights, weights=counts > 0 if recipe.data.balanced else counts)).tolist()
