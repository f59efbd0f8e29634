"""What the tasks have in common whose model is a plain timm model: one row of outputs for each image."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from couplformer.errors import CouplformerError
from couplformer.models import factory
from couplformer.preprocessing import Preprocessing
from couplformer.saved import ModelConfig
from couplformer.training.augmentation import crop_kind
from couplformer.training.image_scales import scaled_size
from couplformer.training.loop import Batch
from couplformer_settings.keys import WHOLE_IMAGE
from data_prep.manifest import Manifest
from pipelines.runtime.config.recipe import Recipe
from pipelines.runtime.console.output import printable
from pipelines.runtime.errors import UsageError
from pipelines.runtime.tasks.specification import Size, TaskSpec

CROP_PCT = 0.875
LARGEST_SMALL_PICTURE = 300


class WholeImageSpec(TaskSpec):
    """The model has one output for each of the manifest's `classes`. A subclass says what the outputs mean."""

    family = WHOLE_IMAGE
    least_images_per_gpu = 16  # on fewer images, batch norm's statistics are mostly noise
    scores_in_int8 = True

    def image_size(self, recipe: Recipe) -> Size:
        size = recipe.data.image_size or factory.default_config(recipe.model.name)["input_size"][1:]
        return (size, size) if isinstance(size, int) else (size[0], size[1])

    def model_config(self, recipe: Recipe, preprocessing: Preprocessing, manifest: Manifest) -> ModelConfig:
        size = preprocessing.size
        zooms = preprocessing.fit == "crop" and crop_kind(recipe.augment, size) == "resized"
        crop_pct = recipe.data.crop_pct or (CROP_PCT if zooms else 1.0)
        given = recipe.model.arguments | {"num_classes": len(manifest.classes)}
        arguments = factory.sized_arguments(recipe.model.name, given, size)
        preprocessing = replace(preprocessing, crop_pct=crop_pct)
        return ModelConfig(recipe.model.name, arguments, preprocessing, manifest.classes, self.name)

    def check_trainable(self, recipe: Recipe, config: ModelConfig, model: nn.Module) -> None:
        images = min(2, recipe.train.micro_batch_limit or 2)
        shape = (images, config.preprocessing.channels, *config.preprocessing.size)
        factory.check_trainable(model, config.name, shape, recipe.train.grad_checkpointing)
        for scale in sorted(set(recipe.train.image_scales or ()) - {1}):
            try:
                factory.check_trainable(model, config.name, (*shape[:2], *scaled_size(shape[2:], scale)), False)
            except CouplformerError as error:
                raise UsageError(f"the model does not take {scale:g} of train.image_scales. {error}") from None

    def inherited_keys(self, source: ModelConfig) -> dict[str, Any]:
        fit = source.preprocessing.fit
        return {"data.fit": fit} if fit in ("squash", "pad") else {}

    def pictures_per_sheet(self, config: ModelConfig) -> int:
        return 24 if max(config.preprocessing.size) <= LARGEST_SMALL_PICTURE else 8


def mixed_caption(batch: Batch, number: int, words_for: Callable[[Tensor], str]) -> str:
    """Word the label of a training batch's image. One that is mixed from two has both, with their shares."""
    label = printable(words_for(batch["labels"][number]))
    weight = float(batch["weights"][number]) if "weights" in batch else 1
    if weight == 1:
        return label
    return f"{label} {weight:.0%}\n{printable(words_for(batch['other_labels'][number]))} {1 - weight:.0%}"
