"""`distill.teacher`, a key that only classifiers take.

The run keeps a copy of the teacher, since workers may not reach its source, and a source may change.
"""

from dataclasses import replace

import safetensors.torch
import torch
from torch import nn

from couplformer import saved
from couplformer.saved import CONFIG, WEIGHTS, ModelConfig
from couplformer.tasks.classification import Classification
from couplformer.tasks.classification.distillation import Distillation, teachers_columns
from couplformer.training.loop import Task
from data_prep.manifest import Manifest
from pipelines.runtime.config.recipe import Recipe
from pipelines.runtime.errors import UsageError
from pipelines.runtime.inputs.data import check_pixel_range
from pipelines.runtime.inputs.models import absolute, model_address, open_model
from pipelines.runtime.locations import storage_location
from pipelines.runtime.storage.model_folders import config_in, saved_at
from pipelines.runtime.storage.run_folder import RunFolder


def source_teacher(recipe: Recipe) -> nn.Module:
    address = model_address(str(recipe.distill.teacher))
    folder = saved_at(address)
    if folder and config_in(folder).code_names:
        raise UsageError(f"{address} has code of its own, and such a model cannot be a teacher")
    return open_model(address, storage_location(recipe.storage).uri, mlflow_uri=recipe.mlflow.uri)


def noted_teacher(recipe: Recipe) -> ModelConfig | None:
    """Read the configuration that the teacher had when the recipe's run began, if it has."""
    run = RunFolder(storage_location(recipe.storage) / str(recipe.name))
    if not (run.teacher / CONFIG).is_file() or run.recipe().distill.teacher != absolute(str(recipe.distill.teacher)):
        return None
    return config_in(run.teacher)


def teachers_config(recipe: Recipe) -> ModelConfig:
    return noted_teacher(recipe) or saved.config_of(source_teacher(recipe))


def check_teacher(recipe: Recipe, config: ModelConfig, model: nn.Module) -> None:
    """Refuse a teacher that this model cannot learn from. The data, and so the classes, are not yet known."""
    teacher = source_teacher(recipe)
    if (its_task := saved.config_of(teacher).task) != config.task:
        raise UsageError(f"distill.teacher must be a classifier, and {recipe.distill.teacher} is for {its_task}")
    _check_is_8_bit(config.preprocessing.depth, saved.config_of(teacher))
    if recipe.distill.features:
        if set(recipe.train.image_scales or ()) - {1}:  # the term's form and size depend on the student's grid
            raise UsageError("distill.features needs images of one size; remove it, or train.image_scales")
        only_features = recipe.distill.model_copy(update={"logits": 0, "labels": 1})
        task = Distillation(Classification(model.eval(), config.preprocessing), teacher, only_features)
        images = torch.zeros(1, *config.preprocessing.size, 3, dtype=torch.uint8)
        with torch.no_grad():
            task.loss_with_parts(model, {"images": images, "labels": torch.zeros(1, dtype=torch.long)})


def taught_manifest(recipe: Recipe, manifest: Manifest) -> Manifest:
    """Describe the data as the student will see it, and refuse a teacher that does not fit it."""
    teacher = teachers_config(recipe)
    _check_is_8_bit(manifest.depth, teacher)
    if recipe.distill.labels and recipe.distill.logits:
        teachers_columns(manifest.classes, teacher.classes)
    check_pixel_range(manifest, teacher, recipe.data.path, "teacher")
    return manifest if recipe.distill.labels else replace(manifest, classes=teacher.classes)


def _check_is_8_bit(depth: str | None, teacher: ModelConfig) -> None:
    if teacher.preprocessing.depth:
        raise UsageError("distillation takes only 8-bit RGB images, and the teacher was trained at full depth")
    if depth:
        own = teacher.preprocessing.pixel_range
        remedy = f"--pixel-range {own[0]} {own[1]}" if own else "--depth 8"
        raise UsageError(f"distillation takes only 8-bit RGB images; prepare the data with {remedy}")


def copy_teacher(run: RunFolder, recipe: Recipe) -> None:
    if not (run.teacher / CONFIG).is_file() or not (run.teacher / WEIGHTS).is_file():
        teacher = source_teacher(recipe)
        for name, content in saved.model_files(teacher, saved.config_of(teacher)).items():
            (run.teacher / name).write(content)


def with_teacher(student: Task, recipe: Recipe, run: RunFolder) -> Task:
    assert isinstance(student, Classification)
    config = config_in(run.teacher)
    if config.code_names:  # `source_teacher` has refused such a one, so this file was changed since
        raise UsageError(f"{run.teacher} has code of its own, and such a model cannot be a teacher")
    teacher = saved.build(config)
    teacher.load_state_dict(safetensors.torch.load((run.teacher / WEIGHTS).read()))
    return Distillation(student, saved.attach_config(teacher, config), recipe.distill)
