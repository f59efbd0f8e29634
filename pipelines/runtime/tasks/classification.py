"""The specification of classification: one label for each image."""

import functools
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image
from torch import nn

from couplformer.class_names import places_in
from couplformer.preprocessing import Preprocessing
from couplformer.saved import ModelConfig, config_of
from couplformer.tasks.classification import DEFINITION, Classification
from couplformer.tasks.classification.scores import OF_FLAGGING, by_image, class_table, score_names, worst_mistakes
from couplformer.tasks.confusion import confusion_figure
from couplformer.tasks.uncertainty import ByImage
from couplformer.training.augmentation import EvaluationTransform, TrainingTransform
from couplformer.training.device.kit import KitTransform
from couplformer.training.loop import Batch, Task
from couplformer.training.user_loss import user_loss
from data_prep import order
from data_prep.dataset import PreparedSet, Samples
from data_prep.files import Location
from data_prep.labels import CLASS_LABELS
from data_prep.manifest import Manifest
from pipelines.runtime.config.recipe import Recipe
from pipelines.runtime.console import tables
from pipelines.runtime.console.output import printable
from pipelines.runtime.errors import UsageError
from pipelines.runtime.tasks import mistakes, thresholds
from pipelines.runtime.tasks.specification import (
    Scores,
    Scoring,
    Training,
    check_class_weights,
    phrase,
    unknown_classes,
)
from pipelines.runtime.tasks.whole_image import WholeImageSpec, mixed_caption

CAPTION = ("{image}", "is {label} ({score of the label:.1%})", "taken for {predicted} ({score of the answer:.1%})")


class ClassificationSpec(WholeImageSpec):
    definition = DEFINITION
    codec = CLASS_LABELS
    main_metric = "top1"
    other_metrics = ("top5", "macro_f1", "pr_auc")
    by_class = ("precision/", "recall/")
    recipes = "finetune"
    has_review = True

    def model_config(self, recipe: Recipe, preprocessing: Preprocessing, manifest: Manifest) -> ModelConfig:
        config = super().model_config(recipe, preprocessing, manifest)
        config = replace(config, negative_class=recipe.train.negative_class)
        if isinstance(recipe.train.threshold, float):
            return replace(config, threshold=recipe.train.threshold)
        return config

    def check_data(self, recipe: Recipe, data: PreparedSet) -> None:
        classes = data.manifest.classes
        if len(classes) < 2:
            raise UsageError(f"{recipe.data.path} has only one class, {classes[0]!r}; training needs two or more")
        check_class_weights(recipe, classes)
        thresholds.check_for_classifier(recipe, data)

    def chosen_keys(self, recipe: Recipe, data: PreparedSet, teacher: ModelConfig | None) -> dict[str, Any]:
        """A student learns its teacher's probabilities, and so needs its threshold to give the same answers."""
        if teacher is None or teacher.threshold is None or not recipe.distill.logits:
            return {}
        train = recipe.train
        is_fixed = "threshold" in train.model_fields_set and train.threshold is not True  # `finetune` says true
        is_decided = is_fixed or train.target_key or train.negative_class
        classes = data.manifest.classes if recipe.distill.labels else teacher.classes
        negative = teacher.classes[teacher.negative or 0]
        if is_decided or negative not in classes:
            return {}
        named = teacher.negative_class if classes == teacher.classes else negative
        return {"train.threshold": teacher.threshold, "train.negative_class": named}

    def chooses_threshold(self, recipe: Recipe, config: ModelConfig) -> bool:
        return _has_two_sides(config) and bool(recipe.train.threshold is True or recipe.train.target_key)

    def training(self, recipe: Recipe, config: ModelConfig, model: nn.Module, samples: Samples) -> Training:
        task = Classification(
            model,
            config.preprocessing,
            recipe.augment.label_smoothing,
            classes=config.classes,
            class_weights=_class_weights(recipe, np.bincount(samples.label, minlength=len(config.classes))),
            threshold=(thresholds.target_of(recipe) or recipe.train.threshold) if _has_two_sides(config) else None,
            negative=config.negative,
            user_loss=user_loss(recipe.train.loss),
        )
        return Training(
            task,
            TrainingTransform(recipe.augment, config.preprocessing, recipe.seed),
            EvaluationTransform(config.preprocessing),
            order.BalancedSampler(samples.label) if recipe.data.balanced else order.lane_sampler,
            KitTransform(recipe.augment, config.preprocessing, recipe.seed),
        )

    def trained_config(self, config: ModelConfig, scores: Scores, scored: Task) -> ModelConfig:
        return replace(config, threshold=scores.get("threshold", config.threshold))

    def score_names(self, config: ModelConfig | None) -> list[str]:
        names = score_names(config.classes if config else ["CLASS"])
        return names if config and config.negative_class is None else [*names, *OF_FLAGGING]

    def why_not_scored(self, name: str, config: ModelConfig | None) -> str | None:
        return "It needs train.negative_class." if name in OF_FLAGGING else None

    def by_image(self, scored: Task, manifest: Manifest) -> ByImage | None:
        assert isinstance(scored, Classification)
        return by_image(scored.answers, scored.classes or manifest.classes) if scored.answers else None

    def certainty(self, scored: Task, manifest: Manifest, groups: np.ndarray) -> Scores:
        assert isinstance(scored, Classification) and scored.classes
        named = {} if scored.negative is None else {"negative_class": scored.classes[scored.negative]}
        return super().certainty(scored, manifest, groups) | named

    def scoring(self, model: nn.Module, manifest: Manifest, samples: Samples) -> Scoring:
        config = config_of(model)
        task = Classification(
            model, config.preprocessing, classes=config.classes, threshold=config.threshold, negative=config.negative
        )
        samples = _with_models_labels(samples, manifest.classes, config)
        return Scoring(task, samples, EvaluationTransform(config.preprocessing))

    def score_line(self, scores: Scores) -> str:
        line = super().score_line(scores)
        if "threshold" in scores:
            line += f", at threshold {scores['threshold']:.4g}"
        if "negative_class" in scores:
            measures = ", ".join(phrase(scores, name) for name in OF_FLAGGING if name in scores)
            line += f"\nFlagging any class but {printable(scores['negative_class'])}: {measures}"
        return line

    def annotated(
        self, picture: Image.Image, source: str, batch: Batch, number: int, config: ModelConfig
    ) -> tuple[Image.Image, str]:
        return picture, mixed_caption(batch, number, lambda label: config.classes[label])

    def write_review(self, folder: Location, scored: Task, config: ModelConfig, samples: Samples, cache: int) -> None:
        assert isinstance(scored, Classification)
        if (answers := scored.answers) is None:
            return
        classes = config.classes
        (folder / "classes.csv").write(tables.as_csv(class_table(answers, classes)).encode())
        confusion = functools.partial(confusion_figure, answers.labels, answers.predicted, classes)
        mistakes.write_figure(folder / "confusion.png", classes, confusion)
        thresholds.write_review(folder, answers, classes)
        wrong = worst_mistakes(answers)
        rows = [
            {
                "image": samples.source[row].as_py(),
                "label": classes[answers.labels[row]],
                "predicted": classes[answers.predicted[row]],
                "score of the label": float(np.exp(-answers.losses[row])),
                "score of the answer": answers.score_of_answer(row),
            }
            for row in wrong
        ]
        pictures = mistakes.as_seen(samples, wrong[: self.pictures_per_sheet(config)], config, cache)
        mistakes.write_list(folder, rows, pictures, CAPTION)


def _has_two_sides(config: ModelConfig) -> bool:
    return len(config.classes) == 2 or config.negative_class is not None


def _class_weights(recipe: Recipe, counts: np.ndarray) -> list[float] | None:
    """Scale the weights so that the average image drawn counts once, which keeps the loss's size and its clipping."""
    asked = recipe.train.class_weights
    if asked is None:
        return None
    weights = 1 / counts.clip(min=1) if asked == "balanced" else np.array(asked)
    how_often_drawn = counts > 0 if recipe.data.balanced else counts
    return (weights / np.average(weights, weights=how_often_drawn)).tolist()


def _with_models_labels(samples: Samples, data_classes: list[str], config: ModelConfig) -> Samples:
    """Match the classes by name, so that a set that lacks some of the model's is still scored rightly."""
    if data_classes == config.classes:
        return samples
    numbers = places_in(config.classes, data_classes)
    if unknown := [data_classes[label] for label in np.unique(samples.label) if data_classes[label] not in numbers]:
        raise UsageError(unknown_classes(unknown, config))
    return replace(samples, label=np.array([numbers.get(name, -1) for name in data_classes])[samples.label])
