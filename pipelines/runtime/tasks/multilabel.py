"""The specification of multi-label classification: any number of labels on each image."""

import logging
from dataclasses import replace

import numpy as np
from PIL import Image
from torch import nn

from couplformer.preprocessing import Preprocessing
from couplformer.saved import ModelConfig, config_of
from couplformer.tasks.metric_names import metric_names
from couplformer.tasks.multilabel import DEFINITION
from couplformer.tasks.multilabel.training import BY_LABEL, SCORES, MultiLabel, WithFlags, by_image, label_table
from couplformer.tasks.uncertainty import ByImage
from couplformer.training.augmentation import EvaluationTransform, TrainingTransform
from couplformer.training.device.kit import KitTransform
from couplformer.training.loop import Batch, Task
from couplformer.training.user_loss import user_loss
from data_prep import order
from data_prep.dataset import PreparedSet, Samples
from data_prep.files import Location
from data_prep.labels import MULTI_LABELS
from data_prep.manifest import Manifest
from pipelines.runtime.config.recipe import DEFAULT_TASK, Recipe
from pipelines.runtime.console import tables
from pipelines.runtime.errors import UsageError
from pipelines.runtime.tasks import mistakes
from pipelines.runtime.tasks.specification import (
    Scores,
    Scoring,
    Training,
    check_chosen_on_val,
    check_class_weights,
    unknown_classes,
)
from pipelines.runtime.tasks.thresholds import target_of
from pipelines.runtime.tasks.whole_image import WholeImageSpec, mixed_caption

log = logging.getLogger(__name__)

LARGEST_WEIGHT = 100.0


class MultiLabelSpec(WholeImageSpec):
    definition = DEFINITION
    codec = MULTI_LABELS
    main_metric = "map"
    other_metrics = ("macro_f1", "micro_f1")
    by_class = tuple(f"{kind}/" for kind in BY_LABEL)
    recipes = "finetune"
    takes_recipes_of = DEFAULT_TASK
    has_review = True

    def model_config(self, recipe: Recipe, preprocessing: Preprocessing, manifest: Manifest) -> ModelConfig:
        threshold = recipe.train.threshold if isinstance(recipe.train.threshold, float) else 0.5
        config = super().model_config(recipe, preprocessing, manifest)
        return replace(config, thresholds=[threshold] * len(config.classes))

    def check_data(self, recipe: Recipe, data: PreparedSet) -> None:
        check_class_weights(recipe, data.manifest.classes)
        if recipe.train.threshold is True or recipe.train.target_key:
            check_chosen_on_val(recipe.train.target_key or "train.threshold", data)

    def chooses_threshold(self, recipe: Recipe, config: ModelConfig) -> bool:
        return bool(recipe.train.threshold is True or recipe.train.target_key)

    def training(self, recipe: Recipe, config: ModelConfig, model: nn.Module, samples: Samples) -> Training:
        preprocessing = config.preprocessing
        thresholds = target_of(recipe) if self.chooses_threshold(recipe, config) else config.thresholds
        weights = _positive_weights(recipe, np.array(samples.manifest.class_shares))
        count = len(config.classes)
        loss = user_loss(recipe.train.loss)
        return Training(
            MultiLabel(model, preprocessing, config.classes, thresholds, weights, recipe.augment.label_smoothing, loss),
            WithFlags(TrainingTransform(recipe.augment, preprocessing, recipe.seed), range(count), count),
            WithFlags(EvaluationTransform(preprocessing), range(count), count),
            order.BalancedSampler(samples.label) if recipe.data.balanced else order.lane_sampler,
            WithFlags(KitTransform(recipe.augment, preprocessing, recipe.seed), range(count), count),
        )

    def trained_config(self, config: ModelConfig, scores: Scores, scored: Task) -> ModelConfig:
        assert isinstance(scored, MultiLabel)
        return replace(config, thresholds=scored.answers.thresholds) if scored.answers else config

    def score_names(self, config: ModelConfig | None) -> list[str]:
        names = metric_names(config.classes if config else ["CLASS"])
        return [*SCORES, *(f"{kind}/{name}" for name in names for kind in BY_LABEL)]

    def by_image(self, scored: Task, manifest: Manifest) -> ByImage | None:
        assert isinstance(scored, MultiLabel)
        return by_image(scored.answers, scored.classes) if scored.answers else None

    def scoring(self, model: nn.Module, manifest: Manifest, samples: Samples) -> Scoring:
        config = config_of(model)
        if unknown := [name for name in manifest.classes if name not in config.classes]:
            raise UsageError(unknown_classes(unknown, config))
        if missing := [name for name in config.classes if name not in manifest.classes]:
            log.warning("The data never names the labels %s, so giving one of them counts as wrong", missing[:10])
        numbers = [config.classes.index(name) for name in manifest.classes]
        task = MultiLabel(model, config.preprocessing, config.classes, config.thresholds)
        transform = WithFlags(EvaluationTransform(config.preprocessing), numbers, len(config.classes))
        return Scoring(task, samples, transform)

    def annotated(
        self, picture: Image.Image, source: str, batch: Batch, number: int, config: ModelConfig
    ) -> tuple[Image.Image, str]:
        return picture, mixed_caption(batch, number, lambda flags: _listed(flags.numpy(), config))

    def write_review(self, folder: Location, scored: Task, config: ModelConfig, samples: Samples, cache: int) -> None:
        assert isinstance(scored, MultiLabel)
        if (answers := scored.answers) is None:
            return
        (folder / "classes.csv").write(tables.as_csv(label_table(answers, config.classes)).encode())
        missed = answers.truth & ~answers.predicted
        extra = answers.predicted & ~answers.truth
        badness = (answers.losses * (missed | extra)).sum(1)
        wrong = [row for row in np.argsort(-badness, kind="stable").tolist() if (missed[row] | extra[row]).any()]
        rows = [
            {
                "image": samples.source[row].as_py(),
                "labels": _listed(answers.truth[row], config),
                "missed": _listed(missed[row], config),
                "wrongly given": _listed(extra[row], config),
            }
            for row in wrong
        ]
        caption = ("{image}", "missed: {missed}", "wrongly given: {wrongly given}")
        pictures = mistakes.as_seen(samples, wrong[: self.pictures_per_sheet(config)], config, cache)
        mistakes.write_list(folder, rows, pictures, caption)


def _listed(flags: np.ndarray, config: ModelConfig) -> str:
    return "; ".join(config.classes[label] for label in np.flatnonzero(flags)) or "(none)"


def _positive_weights(recipe: Recipe, shares: np.ndarray) -> list[float]:
    """Unless told otherwise, go halfway to balance: all the way makes a rare label's few images rule the loss."""
    asked = recipe.train.class_weights
    if isinstance(asked, list):
        return asked
    odds = (1 - shares) / shares.clip(min=1e-9)
    weights = odds if asked == "balanced" else np.ones_like(odds) if recipe.data.balanced else np.sqrt(odds)
    return weights.clip(1, LARGEST_WEIGHT).tolist()
