"""What the tasks have in common whose model is a backbone with heads."""

from typing import Any

from couplformer.saved import ModelConfig
from pipelines.runtime.config.recipe import Recipe
from pipelines.runtime.errors import UsageError
from pipelines.runtime.tasks.specification import TaskSpec


class OnBackboneSpec(TaskSpec):
    def check_trainable(self, recipe: Recipe, config: ModelConfig, model: Any) -> None:
        try:
            if recipe.train.grad_checkpointing:
                model.set_grad_checkpointing(True)
            model.freeze_unused()
        except (RuntimeError, AssertionError, ValueError, AttributeError, TypeError) as error:
            raise UsageError(f"{config.name} cannot be a backbone for images of any size: {error}") from error

    def prepare_backbone(self, recipe: Recipe, model: Any) -> None:
        model.freeze_unused()
        # A worker sees a few images at a time: too few to improve on a trained backbone's statistics.
        model.frozen_batch_norm = recipe.model.init is not None
