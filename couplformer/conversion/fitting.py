"""Fit a converted model's corrections to its Swin on unlabelled images: block by block, and then end to end."""

import logging
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from couplformer.conversion import blockwise, corrections
from couplformer.saved import config_of
from couplformer.tasks.classification import Classification
from couplformer.tasks.classification.distillation import Distillation
from couplformer.training.loop import Batch, BatchSource, Reporter, Trainer
from couplformer.training.world import World
from couplformer_settings.training import AugmentSettings, DistillSettings, TrainSettings

log = logging.getLogger(__name__)

BATCH = blockwise.BATCH
BLOCK_BYTES = 640 << 20  # of first-stage grids, which the fit holds three times over; 69 batches for a Swin-T
AUGMENTATION = AugmentSettings(
    crop="resized", crop_min_area=0.25, flip=True, color_jitter=0.4, mixup=0.2, cutmix=1.0, mix_probability=0.5
)
DISTILLATION = DistillSettings(labels=0, logits=1, features=4)


@dataclass(frozen=True)
class Effort:
    block_steps: int  # for each block
    steps: int  # end to end


@dataclass(frozen=True)
class Agreement:
    percent: float  # of the images, on which the student gives the teacher's answer
    images: int


def fit(
    student: nn.Module,
    teacher: nn.Module,
    batches: BatchSource,
    held_out: Iterable[Batch] | None,
    effort: Effort,
    device: torch.device,
    reporter: Reporter,
    checkpoint: bytes | None = None,
    earlier: bytes | None = None,
) -> tuple[bytes, Agreement | None]:
    """Return the corrections, and their agreement with the teacher on `held_out`. `student` is used up.

    The fit starts from `earlier`, the corrections of a finished fit, if they are given.
    """
    torch.manual_seed(0)
    corrections.attach(student)
    if earlier:
        corrections.restore(student, earlier)
    config = config_of(teacher)
    classification = Classification(student, config.preprocessing, classes=config.classes)
    task = Distillation(classification, teacher.to(device), DISTILLATION)
    trainer = Trainer(task, _settings(effort.steps), World(device), seed=0)
    if checkpoint:
        trainer.restore(checkpoint)
        log.info("Continuing from step %d", trainer.step)
    elif effort.block_steps:
        # Later batches than the end-to-end fit takes, so that it sees new views.
        later = batches.between(effort.steps, effort.steps + min(effort.block_steps, _batches_that_fit(teacher)))
        images = [classification.normalise(batch["images"].to(device)) for batch in later]
        blockwise.fit_blocks(student, teacher, images, effort.block_steps)
    scores = trainer.fit(batches, held_out, reporter) if effort.steps else trainer.evaluate(held_out)
    agreement = Agreement(scores["top1"], int(scores["count"])) if scores else None
    return corrections.pack(student), agreement


def _batches_that_fit(swin: Any) -> int:
    grid_bytes = 4 * swin.embed_dim * math.prod(swin.patch_embed.grid_size)
    return max(1, BLOCK_BYTES // (BATCH * grid_bytes))


def _settings(steps: int) -> TrainSettings:
    steps = max(1, steps)
    return TrainSettings(
        epochs=steps,
        max_steps=steps,
        eval_every=steps,
        batch_size=BATCH,
        lr=6e-4,
        schedule="linear",
        warmup_steps=20,
        weight_decay=0,
        log_every=50,
    )
