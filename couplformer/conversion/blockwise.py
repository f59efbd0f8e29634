"""Fit a converted model one block at a time, from its own input to the teacher's output."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from couplformer.tasks.classification.distillation import feature_error

log = logging.getLogger(__name__)

BATCH = 8
LEARNING_RATE = 3e-3


def fit_blocks(student: Any, teacher: Any, images: list[Tensor], steps: int) -> None:
    """Fit the corrections of each of the student's blocks in turn. `images` are normalised batches of `BATCH`."""
    ours = _through(lambda batch: student.stem(batch.permute(0, 2, 3, 1), None), images)
    theirs = _through(teacher.patch_embed, images)
    for number, (stage, layer) in enumerate(zip(student.stages, teacher.layers, strict=True), 1):
        if stage.downsample is not None:
            ours = _through(lambda grids, merge=stage.downsample: merge(grids, None), ours)  # type: ignore[misc]
            theirs = _through(layer.downsample, theirs)
        for place, (block, original) in enumerate(zip(stage.blocks, layer.blocks, strict=True), 1):
            theirs = _through(original, theirs)
            _fit(block, ours, theirs, steps)
            ours = _through(block, ours)
            error = torch.cat(list(map(feature_error, ours, theirs))).mean()
            log.info("Stage %d, block %d: error %.3f", number, place, error)


@torch.no_grad()
def _through(layer: Callable[[Tensor], Tensor], batches: list[Tensor]) -> list[Tensor]:
    return [layer(batch) for batch in batches]


def _fit(block: nn.Module, inputs: list[Tensor], targets: list[Tensor], steps: int) -> None:
    optimizer = torch.optim.Adam([weight for weight in block.parameters() if weight.requires_grad], betas=(0.8, 0.95))
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * min((step + 1) / 5, 1, 2 * (1 - step / steps))
        batch = step % len(inputs)
        feature_error(block(inputs[batch]), targets[batch]).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
