"""What joins a recipe and a data set to a task. docs/contributing/architecture.md shows how to add one."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from couplformer.preprocessing import Preprocessing
from couplformer.saved import ModelConfig
from couplformer.tasks.definition import TaskDefinition
from couplformer.tasks.metric_names import metric_names
from couplformer.tasks.uncertainty import ByImage, intervals
from couplformer.training.loop import Batch, Task
from data_prep import order
from data_prep.dataset import PreparedSet, Samples
from data_prep.files import Location
from data_prep.labels import LabelCodec
from data_prep.loader import Transform
from data_prep.manifest import Manifest
from pipelines.runtime.config.metrics import Metric, metric_named
from pipelines.runtime.config.recipe import Recipe, traits_of
from pipelines.runtime.console import tables
from pipelines.runtime.console.output import first_names
from pipelines.runtime.console.sheets import Legend
from pipelines.runtime.errors import UsageError

Row = dict[str, Any]
Scores = dict[str, Any]
Size = tuple[int, int]


@dataclass(frozen=True)
class Training:
    """What a worker hands to the loop and to the loaders."""

    task: Task  # the model, its loss with named parts, and its scores
    transform: Transform
    evaluation_transform: Transform
    sampler: order.Sampler = order.lane_sampler
    kit_transform: Transform | None = None  # replaces `transform` under `data.decode`, if the task takes that key


@dataclass(frozen=True)
class Scoring:
    """How to score a saved model on some samples."""

    task: Task
    samples: Samples  # with their labels in the form that `task` expects
    transform: Transform
    batch_size: int | None = None  # replaces the one that the user asked for


class TaskSpec(ABC):
    """One task. It holds no state, since one instance serves every run and is sent to the workers."""

    definition: TaskDefinition  # its model, its answers and its ONNX form
    codec: LabelCodec  # how its labels are stored
    main_metric: str  # what a sweep reports and ASHA compares, unless told otherwise
    other_metrics: tuple[str, ...] = ()  # that `score_line` also names
    new_metrics: tuple[Metric, ...] = ()  # those of its scores that are not in the table of metrics
    by_class: tuple[str, ...] = ()  # the prefixes of the scores that are named after a class
    new_layouts: Mapping[str, Any] = {}  # source readers that `data_prep.sources` does not list
    family: str | None = None  # it takes the recipe keys whose fields name this, the task itself, or no task
    recipes: str = "a recipe for that task"  # what to suggest to someone who has this kind of data
    takes_recipes_of: str | None = None  # a task whose recipes turn into this one's when their data is for this one
    head_keys: tuple[str, ...] = ()  # those of `inherited_keys` for which even null or the default is a choice
    takes_only_rgb = False  # of 8 bits; otherwise a model may also be grey, or take images at their full depth
    least_images_per_gpu = 1  # a run gets no more GPUs by default than can each have this many of a batch
    has_review = False  # whether `write_review` does anything
    scores_in_int8 = False  # whether `optimize_for_inference(int8=True)` takes its models
    results_name: str | None = None  # what `results` returns, if anything

    @property
    def name(self) -> str:
        return self.definition.name

    @property
    def noun(self) -> str:
        return self.definition.noun

    def takes(self, key: str) -> bool:
        return traits_of(key).applies_to(self.name, self.family)

    # Planning a run

    @abstractmethod
    def image_size(self, recipe: Recipe) -> Size:
        """Resolve `data.image_size` to the preprocessing's `size`."""

    @abstractmethod
    def model_config(self, recipe: Recipe, preprocessing: Preprocessing, manifest: Manifest) -> ModelConfig:
        """Describe the model to build. It is called first with a made-up manifest, before the data is prepared."""

    @abstractmethod
    def check_trainable(self, recipe: Recipe, config: ModelConfig, model: nn.Module) -> None:
        """Try out a new model, and refuse one that would fail in a worker."""

    def loss_inputs(self, config: ModelConfig, images: int) -> tuple[Tensor, Tensor]:
        """Make up outputs and targets on which to try a user's loss, if the task takes `train.loss`."""
        outputs = torch.zeros(images, len(config.classes))
        return outputs, outputs.index_fill(1, torch.tensor(0), 1)

    def check_data(self, recipe: Recipe, data: PreparedSet) -> None:
        """Refuse data that is for this task but does not fit the recipe."""
        return None

    def chosen_keys(self, recipe: Recipe, data: PreparedSet, teacher: ModelConfig | None) -> dict[str, Any]:
        """Return the recipe keys that a new run takes from its data or its teacher. The data may be another task's."""
        return {}

    def outgrown_keys(self, recipe: Recipe, data: PreparedSet, start: ModelConfig) -> list[str]:
        """Name those of `chosen_keys` that `--more` has to choose again. `start` is the model that it goes on from."""
        return []

    def repeats(self, recipe: Recipe, sizes: np.ndarray) -> int:
        """Choose `data.repeats`, if the task takes it. `sizes` has each training image's width and height."""
        return 1

    def inherited_keys(self, source: ModelConfig) -> dict[str, Any]:
        """Return the task's own recipe keys that a run takes over from `model.init`, unless it sets them."""
        return {}

    def renumbered_keys(self, recipe: Recipe, source: ModelConfig, manifest: Manifest) -> dict[str, Any]:
        """Return new values for the keys that name one of `model.init`'s classes by a number that has changed."""
        return {}

    # Training

    @abstractmethod
    def training(self, recipe: Recipe, config: ModelConfig, model: nn.Module, samples: Samples) -> Training:
        """Join a model with its loss, its scores and its batches. `samples` are the training split."""

    def chooses_threshold(self, recipe: Recipe, config: ModelConfig) -> bool:
        """Tell whether each evaluation in training fits a threshold to its own images."""
        return False

    def trained_config(self, config: ModelConfig, scores: Scores, scored: Task) -> ModelConfig:
        """Add to the configuration what was chosen during scoring, before the model is saved."""
        return config

    # Scores

    @abstractmethod
    def score_names(self, config: ModelConfig | None) -> list[str]:
        """List the scores that can choose between models. `config` is None while the data is not known."""

    def why_not_scored(self, name: str, config: ModelConfig | None) -> str | None:
        """Say in a sentence why this model lacks a score that others of the task have."""
        return None

    @abstractmethod
    def scoring(self, model: nn.Module, manifest: Manifest, samples: Samples) -> Scoring:
        """Prepare to score a saved model, perhaps on other data than its own."""

    def by_image(self, scored: Task, manifest: Manifest) -> ByImage | None:
        """Return the last evaluation in a form that can be resampled. Without this, its scores have no intervals."""
        return None

    def certainty(self, scored: Task, manifest: Manifest, groups: np.ndarray) -> Scores:
        """Say how sure the last evaluation's scores are. Only the first rank can."""
        if (images := self.by_image(scored, manifest)) is None:
            return {}
        count = len(np.unique(groups))
        return {"intervals": intervals(images, groups), "groups": count, "class_counts": images.class_counts}

    def score_line(self, scores: Scores) -> str:
        """Put the scores, their `count` and their `split` into one sentence."""
        first = metric_named(self.main_metric).sentence(*with_interval(scores, self.main_metric))
        others = [phrase(scores, name) for name in self.other_metrics if name in scores]
        return f"{', '.join([first, *others])} {scored_on(scores)}"

    def score_table(self, scores: Scores, config: ModelConfig) -> str | None:
        """Tabulate the scores that are named after a class. A model with many classes has none."""
        counts = scores.get("class_counts", dict.fromkeys(config.classes if self.by_class else ()))
        prefixes = [prefix for prefix in self.by_class if any(name.startswith(prefix) for name in scores)]
        rows = [
            {"class": name, "count": count} | {prefix.rstrip("/"): cell(scores, prefix + key) for prefix in prefixes}
            for (name, count), key in zip(counts.items(), metric_names(list(counts)), strict=False)
        ]
        return tables.markdown(rows) if rows else None

    def results(self, scored: Task, manifest: Manifest) -> Any:
        """Return the last evaluation's answers as JSON for other tools. `evaluate --out` writes them."""
        return None

    # Review

    def pictures_per_sheet(self, config: ModelConfig) -> int:
        return 8

    def annotated(
        self, picture: Image.Image, source: str, batch: Batch, number: int, config: ModelConfig
    ) -> tuple[Image.Image, str]:
        """Show the label of a training batch's image `number`: return its picture and a caption."""
        return picture, source

    def legend(self, config: ModelConfig) -> Legend:
        """Name the colours that `annotated` paints with."""
        return []

    def write_review(self, folder: Location, scored: Task, config: ModelConfig, samples: Samples, cache: int) -> None:
        """Write files about the last evaluation's mistakes. Every rank calls this, and only the first has answers."""
        return None

    def drawings(self, picture: Any, row: Row, config: ModelConfig) -> dict[str, tuple[str, bytes]]:
        """Draw one of `predict`'s answers: for each field that is to name a file, that file's ending and content."""
        return {}


def with_interval(scores: Scores, name: str) -> tuple[float, list[float] | None]:
    return scores[name], scores.get("intervals", {}).get(name)


def phrase(scores: Scores, name: str) -> str:
    return metric_named(name).phrase(*with_interval(scores, name))


def cell(scores: Scores, name: str) -> str | None:
    """Format a score and its interval for a table. A class that the images lack has no score."""
    if name not in scores:
        return None
    value, interval = with_interval(scores, name)
    return metric_named(name).number(value) + metric_named(name).bounds(interval)


def interval_note(scores: Scores) -> list[str]:
    """Explain the brackets in a line, if there are any."""
    if "intervals" not in scores:
        return []
    groups = f", from {scores['groups']} groups of siblings" if scores["groups"] < scores["count"] else ""
    return [f"In brackets: 95% intervals{groups}."]


def scored_on(scores: Scores) -> str:
    how = f"{scores['folds']}-fold cross-validation" if "folds" in scores else scores["split"]
    return f"on {scores['count']} images ({how})"


def check_class_weights(recipe: Recipe, classes: list[str]) -> None:
    asked = recipe.train.class_weights
    if isinstance(asked, list) and len(asked) != len(classes):
        names = first_names(classes)
        raise UsageError(f"train.class_weights needs one number for each of the {len(classes)} classes: {names}")


def unknown_classes(unknown: list[str], config: ModelConfig) -> str:
    """Word the finding that the data has classes which the model lacks."""
    return (
        f"the model does not know {len(unknown)} of the data's classes, such as {unknown[0]!r}; "
        f"its own are named like {config.classes[0]!r}"
    )


def check_chosen_on_val(key: str, data: PreparedSet) -> None:
    """Refuse a recipe key that makes a choice, if the data has no `val` to make it on."""
    if data.scored_split != "val":
        raise UsageError(f"{key} makes a choice, which must not be done on test; set data.holdout=auto")
