"""`train.fit_head`: a last layer that is fitted on frozen features, as a whole run or as the start of fine-tuning."""

from dataclasses import replace
from typing import Any, cast

import numpy as np
from torch import Tensor, nn

from couplformer.precision import without_tf32
from couplformer.saved import attach_config, plain_tensors
from couplformer.tasks.uncertainty import ByImage, differences
from couplformer.training import linear_head
from couplformer.training.loop import Trainer
from couplformer.training.world import World
from data_prep.dataset import PreparedSet
from data_prep.loader import EvaluationBatches
from pipelines.runtime.config.loading import changed
from pipelines.runtime.errors import UsageError
from pipelines.runtime.inputs import seen_images
from pipelines.runtime.scoring.evaluation import batches_of, score_split
from pipelines.runtime.storage.model_folders import write_model
from pipelines.runtime.storage.run_folder import RunFolder
from pipelines.runtime.tasks.specification import Training
from pipelines.runtime.training import ancestry
from pipelines.runtime.training.plan import Plan


@without_tf32()
def fit_head(plan: Plan, parts: Training, data: PreparedSet, world: World, cpus: int) -> linear_head.Fit | None:
    """Fit the model's last layer to the training images, if it is a linear one. Every rank makes the same fit."""
    if plan.recipe.data.balanced and not plan.recipe.train.class_weights:  # the fit draws no images, so it weighs them
        weighted = changed(plan.recipe, {"data.balanced": False, "train.class_weights": "balanced"})
        parts = plan.task.training(weighted, plan.config, parts.task.model, data.split("train"))
    task = cast(linear_head.Classifier, parts.task)
    preprocessing = plan.config.preprocessing
    layer = linear_head.last_layer(task.model.to(world.device), (preprocessing.channels, *preprocessing.size))
    if layer is None:
        return None
    size = plan.scored_batch_size(world.size)
    batches = batches_of(
        data.split("train"), parts.evaluation_transform, size, plan.config, world, cpus, plan.recipe.data, "embedded"
    )
    features, labels = linear_head.features_of(task, layer, batches, world)
    return linear_head.fit(task, layer, features, labels, data.folds(plan.recipe.seed))


@without_tf32()
def train_only_head(plan: Plan, model: nn.Module, data: PreparedSet, world: World, cpus: int) -> dict[str, Any]:
    """Fit the head, save the model and return its scores. Without a `val`, they come from cross-validation."""
    recipe = plan.recipe
    run = RunFolder(plan.run)
    parts = plan.task.training(recipe, plan.config, model, data.split("train"))
    if (fit := fit_head(plan, parts, data, world, cpus)) is None:
        raise UsageError(f"{plan.config.name} does not end in one linear layer with a bias, so it needs train.epochs")
    config = ancestry.with_images(plan.config, run, data, is_head_only=True)
    size = plan.scored_batch_size(world.size)

    scored = data.cross_validated()
    split = scored.scored_split
    seen: str | None = config.trained_on
    scores: dict[str, Any] = {}
    if scored is not data:
        seen = ancestry.inherited_images(run, data)
        scored = seen_images.unseen(scored, "val", seen)
        rows = np.flatnonzero(scored.whole_rows("val")[data.whole_rows("train")])
        answered = [(fit.held_out_logits[rows], fit.labels[rows])]
        scores |= cast(linear_head.Classifier, parts.task).score(answered, World(world.device))
        folds = data.folds(recipe.seed)
        scores["folds"] = int(folds.max()) + 1
        if alone := int((folds < 0).sum()):
            scores[seen_images.ALONE] = alone
    elif split:
        batches = batches_of(data.split(split), parts.evaluation_transform, size, config, world, cpus, recipe.data)
        scores |= parts.task.evaluate(batches, world)

    config = plan.task.trained_config(config, scores, parts.task)
    if world.rank == 0:
        write_model(run.model, model, config)
    if split and world.rank == 0:
        plan.task.write_review(run.review, parts.task, config, scored.split(split), recipe.data.cache_bytes)
        scores |= seen_images.overlap(scored, split, seen)
        scores |= plan.task.certainty(parts.task, data.manifest, scored.groups(split))
        if plan.task.chooses_threshold(recipe, config):
            scores[seen_images.CHOSEN] = True
    if split == "val" and "test" in data.counts:
        scores["test"], _ = score_split(
            attach_config(model, config), data, "test", size, world.device, cpus, recipe.data
        )
    return scores | {"steps": 0, "head_strength": fit.strength}


def train_on_all(plan: Plan, model: nn.Module, world: World, cpus: int) -> dict[str, Any]:
    """Give the hold-out back, and end the run as if it had no epochs."""
    data = ancestry.unseen(RunFolder(plan.run), PreparedSet(plan.data, holdout=0))
    config = replace(plan.config, data_holdout=0.0, data_draw=None, data_fold=None)
    return train_only_head(replace(plan, config=config), model, data, world, cpus)


def keep_unless_beaten(
    plan: Plan, start: dict[str, Tensor], trainer: Trainer, scored: EvaluationBatches | None, data: PreparedSet
) -> tuple[bool, dict[str, float]]:
    """Go back to the weights `start`, unless the best model, which was just scored, beats them. Say if so, and score.

    The best of many epochs often wins on a small `val` by luck, so it has to lead by about a standard error.
    """
    metric = str(plan.recipe.train.keep_best)
    trained = plain_tensors(trainer.model.state_dict())
    new = plan.task.by_image(trainer.task, data.manifest)
    trainer.model.load_state_dict(start)
    scores = trainer.evaluate(scored)
    old = plan.task.by_image(trainer.task, data.manifest)

    def is_ahead() -> bool:
        sign = -1 if trainer.settings.best_mode == "min" else 1
        lead = (trainer.best.merit or 0) - sign * scores[metric]
        return lead > _standard_error(new, old, data.groups("val"), metric)

    if not trainer.world.first_ranks(is_ahead):
        return True, scores
    trainer.model.load_state_dict(trained)
    return False, trainer.evaluate(scored)


def _standard_error(new: ByImage | None, old: ByImage | None, groups: np.ndarray, metric: str) -> float:
    """Take a quarter of the paired difference's 95% interval, or 0 for a metric that has none."""
    difference = differences(new, old, groups).get(metric) if new and old else None
    if difference is None or difference.low is None or difference.high is None:
        return 0.0
    return (difference.high - difference.low) / 4
