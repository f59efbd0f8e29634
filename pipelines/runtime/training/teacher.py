"""`distill.teacher`. The run keeps a copy of it, since workers may not reach its source, and a source may change."""

import safetensors.torch
from torch import nn

from couplformer import saved
from couplformer.saved import CONFIG, WEIGHTS, ModelConfig
from pipelines.runtime.config.recipe import Recipe
from pipelines.runtime.errors import UsageError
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


def copy_teacher(run: RunFolder, recipe: Recipe) -> None:
    if not (run.teacher / CONFIG).is_file() or not (run.teacher / WEIGHTS).is_file():
        teacher = source_teacher(recipe)
        for name, content in saved.model_files(teacher, saved.config_of(teacher)).items():
            (run.teacher / name).write(content)


def load_teacher(run: RunFolder) -> nn.Module:
    config = config_in(run.teacher)
    teacher = saved.build(config)
    teacher.load_state_dict(safetensors.torch.load((run.teacher / WEIGHTS).read()))
    return saved.attach_config(teacher, config)
