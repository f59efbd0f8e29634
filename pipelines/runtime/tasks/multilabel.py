"""The specification of multi-label classification: any number of labels on each image."""

import logging
from dataclasses import asdict, replace

import numpy as np
import pyarrow as pa
from PIL import Image
from torch import Tensor, nn

from couplformer.prediction.answers import labelled
from couplformer.prediction.predictor import Predictor
from couplformer.preprocessing import Preprocessing
from couplformer.pretrained import readable
from couplformer.saved import ModelConfig, config_of
from couplformer.tasks.multilabel import BY_LABEL, SCORES, MultiLabel, WithFlags, label_table
from couplformer.tasks.scores import metric_names
from couplformer.training.augmentation import EvaluationTransform, TrainingTransform
from couplformer.training.device.kit import KitTransform
from couplformer.training.loop import Batch, Task
from data_prep import order
from data_prep.dataset import PreparedSet, Samples
from data_prep.files import Location
from data_prep.labels import MULTI_LABELS
from data_prep.manifest import Manifest
from pipelines.runtime.config.recipe import DEFAULT_TASK, Recipe
from pipelines.runtime.console import tables
from pipelines.runtime.console.output import printable
from pipelines.runtime.errors import UsageError
from pipelines.runtime.tasks import mistakes
from pipelines.runtime.tasks.specification import (
    Answerer,
    Exporter,
    Request,
    Row,
    Scores,
    Scoring,
    Training,
    check_chosen_on_val,
    check_class_weights,
    class_score_table,
    scores_sentence,
    unknown_classes,
)
from pipelines.runtime.tasks.whole_image import WholeImageSpec

log = logging.getLogger(__name__)

LARGEST_WEIGHT = 100.0


class MultiLabelSpec(WholeImageSpec):
    codec = MULTI_LABELS
    noun = "a multi-label classifier"
    main_metric = "map"
    by_class = tuple(f"{kind}/" for kind in BY_LABEL)
    keys = (*WholeImageSpec.keys, "augment.", "data.balanced", "data.decode", "train.class_weights", "train.threshold")
    recipes = "finetune"
    takes_recipes_of = DEFAULT_TASK
    has_review = True

    def model_config(self, recipe: Recipe, preprocessing: Preprocessing, manifest: Manifest) -> ModelConfig:
        threshold = recipe.train.threshold if isinstance(recipe.train.threshold, float) else 0.5
        config = super().model_config(recipe, preprocessing, manifest)
        return replace(config, thresholds=[threshold] * len(config.classes))

    def check_data(self, recipe: Recipe, data: PreparedSet) -> None:
        check_class_weights(recipe, data.manifest.classes)
        if recipe.train.threshold is True:
            check_chosen_on_val("train.threshold", data)

    def training(self, recipe: Recipe, config: ModelConfig, model: nn.Module, samples: Samples) -> Training:
        preprocessing = config.preprocessing
        thresholds = None if recipe.train.threshold is True else config.thresholds
        weights = _positive_weights(recipe, np.array(samples.manifest.class_shares))
        count = len(config.classes)
        return Training(
            MultiLabel(model, preprocessing, config.classes, thresholds, weights, recipe.augment.label_smoothing),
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

    def score_line(self, scores: Scores) -> str:
        return scores_sentence(scores, "map", "macro_f1", "micro_f1")

    def score_table(self, scores: Scores, config: ModelConfig) -> str | None:
        return class_score_table(scores, config, BY_LABEL)

    def annotated(
        self, picture: Image.Image, source: str, batch: Batch, number: int, config: ModelConfig
    ) -> tuple[Image.Image, str]:
        labels = printable(_listed(batch["labels"][number].numpy(), config))
        weight = float(batch["weights"][number]) if "weights" in batch else 1
        if weight == 1:
            return picture, labels
        others = printable(_listed(batch["other_labels"][number].numpy(), config))
        return picture, f"{labels} {weight:.0%}\n{others} {1 - weight:.0%}"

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

    def answers(self, outputs: Tensor, config: ModelConfig, request: Request) -> list[Row]:
        return list(map(asdict, labelled(outputs, config)))

    def answer_text(self, row: Row) -> str:
        return ", ".join(f"{readable(name)} {row['scores'][name]:.1%}" for name in row["labels"]) or "no label"

    def table_rows(self, row: Row) -> list[Row]:
        line = {"image": row["image"], "labels": "; ".join(row.get("labels", ())), "error": row.get("error")}
        return [line | {f"score of {name}": score for name, score in row.get("scores", {}).items()}]

    def answerer(self, predictor: Predictor, request: Request) -> Answerer:
        answerer = super().answerer(predictor, request)
        # The example that gave the columns may have had no label.
        return replace(answerer, columns=answerer.columns | {"labels": pa.list_(pa.string())})

    def exporter(self) -> Exporter:
        from couplformer import onnx_export

        return replace(super().exporter(), outputs="logits", describe=onnx_export.describe_several_labels)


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
