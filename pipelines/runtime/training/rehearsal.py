"""Trying the user's own code on made-up input, so that a mistake in it shows before anything is started."""

from typing import Any

import numpy as np
import safetensors.torch
import torch
from PIL import Image
from torch import nn

from couplformer import saved, user_code
from couplformer.errors import CouplformerError
from couplformer.saved import ModelConfig
from couplformer.training import checkpoint, optimisation
from couplformer.training.augmentation import TrainingTransform, global_generators_restored
from couplformer.training.average import Average
from couplformer.training.best import Best
from couplformer.training.draws import seed_global_generators
from couplformer.training.user_loss import UserLoss
from couplformer_settings.training import TrainSettings
from pipelines.runtime.config.recipe import Recipe
from pipelines.runtime.errors import UsageError
from pipelines.runtime.tasks.specification import TaskSpec

IMAGES = 3
# Until the data is known the classes are made up, and a loss may fail for that alone, but not in these ways.
SLIPS = (NameError, AttributeError, TypeError, ImportError, CouplformerError)


def check_step(recipe: Recipe, task: TaskSpec, config: ModelConfig, model: nn.Module) -> None:
    """Try each piece. The data is not yet known."""
    if config.code_names:
        with user_code.explaining(f"{' with '.join(config.code_names)} failed"):
            task.check_trainable(recipe, config, model)
    else:
        task.check_trainable(recipe, config, model)
    check_loss(recipe, task, config, SLIPS)
    if name := user_code.name_of(recipe.augment.custom):
        preprocessing = config.preprocessing
        noise = np.random.default_rng(0).integers(256, size=(*preprocessing.size, preprocessing.bands or 3))
        picture: Any = noise.astype(np.float32) if preprocessing.depth else Image.fromarray(noise.astype(np.uint8))
        transform = TrainingTransform(recipe.augment, preprocessing, recipe.seed)
        with user_code.explaining(f"{name} failed"):
            transform([picture] * 2 * IMAGES, np.zeros(2 * IMAGES, np.int64), np.arange(2 * IMAGES))
    if name := user_code.name_of(recipe.train.optimizer):
        with user_code.explaining(f"{name} failed"):
            continues = _continues_exactly(recipe.train, config)
        if not continues:
            raise UsageError(f"{name} would not continue from a checkpoint; keep what it remembers in `self.state`")


def check_loss(
    recipe: Recipe, task: TaskSpec, config: ModelConfig, faults: tuple[type[Exception], ...] = (Exception,)
) -> None:
    if not recipe.train.loss:
        return
    loss = UserLoss(recipe.train.loss)
    outputs, targets = task.loss_inputs(config, IMAGES)
    with user_code.explaining(f"{loss.function.name} failed"):
        try:
            loss.summed(outputs.requires_grad_().clone(), targets).backward()
        except Exception as error:
            if isinstance(error, faults):
                raise


def _continues_exactly(settings: TrainSettings, config: ModelConfig) -> bool:
    """Tell whether the optimiser's third step is the same after a checkpoint."""
    straight, resumed = saved.build(config), saved.build(config)
    first, second = (optimisation.make_optimizers(one, settings) for one in (straight, resumed))
    scaler = torch.amp.GradScaler("cpu", enabled=False)
    for step in range(2):
        _step(straight, first, step)
    tensors, about = checkpoint.contents(straight, first, scaler, 2, Best(), Average(straight, None))
    stored = safetensors.torch.save(saved.plain_tensors(tensors), about)
    checkpoint.restore(stored, resumed, second, scaler, Average(resumed, None))
    _step(straight, first, 2)
    _step(resumed, second, 2)
    pairs = zip(straight.parameters(), resumed.parameters(), strict=True)
    return all(torch.allclose(ours, theirs, rtol=0, atol=0, equal_nan=True) for ours, theirs in pairs)


def _step(model: nn.Module, optimizers: list[torch.optim.Optimizer], seed: int) -> None:
    with global_generators_restored():
        seed_global_generators(seed)
        for parameter in model.parameters():
            parameter.grad = torch.randn_like(parameter) if parameter.requires_grad else None
        for optimizer in optimizers:
            optimizer.step()
