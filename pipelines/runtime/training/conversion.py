"""The fit of `convert`: in this process, on image files, with one checkpoint in the output folder."""

import hashlib
import logging
import os
import re
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from couplformer.conversion import fitting
from couplformer.conversion.fitting import AUGMENTATION, BATCH, Agreement, Effort
from couplformer.hardware import keep_freed_memory
from couplformer.saved import config_of
from couplformer.training.augmentation import EvaluationTransform, TrainingTransform
from couplformer.training.loop import Batch
from data_prep.files import PARTIAL_NAME, Location
from data_prep.images import UnreadableImageError, decode
from data_prep.loader import Transform
from pipelines.runtime.console.output import printable
from pipelines.runtime.errors import UsageError

log = logging.getLogger(__name__)

HELD_OUT_SHARE = 16  # one image in this many
MOST_HELD_OUT = 1000
STEPS_BETWEEN_CHECKPOINTS = 100
CHECKPOINT_NAME = r"unfinished-[0-9a-f]{8}\.safetensors"


def checkpoint_in(
    out: Location, name: str, coupled_stages: int, merge: str, effort: Effort, files: list[str], earlier: bytes | None
) -> Location:
    """Name the checkpoint of this fit."""
    fit = [name, coupled_stages, effort, _seed(earlier), *map(os.path.abspath, files)]
    digest = hashlib.sha256(ascii(fit if merge == "concat" else [*fit, merge]).encode()).hexdigest()[:8]
    return out / f"unfinished-{digest}.safetensors"


def check_is_free(out: Location, checkpoint: Location) -> None:
    """Refuse a folder that holds anything but what this same command left when it was stopped."""
    is_used = out.is_file() or any(not name.startswith(".") for name in out.children())
    if is_used and not checkpoint.is_file():
        raise UsageError(
            f"{out} already holds a model, other files, or a different fit; choose another --out, or pass --overwrite"
        )


def remove_leftovers(out: Location) -> None:
    """Remove the checkpoints, and what a kill has left half written."""
    for name in out.children():
        if re.fullmatch(f"{CHECKPOINT_NAME}|{PARTIAL_NAME}", name):
            (out / name).remove()


def fit_on_files(
    student: nn.Module,
    teacher: nn.Module,
    files: list[str],
    effort: Effort,
    device: torch.device,
    checkpoint: Location,
    earlier: bytes | None = None,
) -> tuple[bytes, Agreement | None]:
    """Return the corrections and their agreement on a few held-out files. Unreadable files are skipped."""
    keep_freed_memory()
    files = list(filter(_is_readable, files))
    if not files:
        raise UsageError("none of the images can be read")
    files = [files[number] for number in np.random.default_rng(0).permutation(len(files))]
    count = min(MOST_HELD_OUT, len(files) // HELD_OUT_SHARE)
    preprocessing = config_of(teacher).preprocessing
    processes = len(os.sched_getaffinity(0)) - 1 if device.type == "cuda" else 0
    seed = _seed(earlier)
    batches = _Batches(files[count:], TrainingTransform(AUGMENTATION, preprocessing, seed), seed, processes)
    framed = EvaluationTransform(preprocessing)
    held_out = [_batch(files[first : min(first + BATCH, count)], framed, first) for first in range(0, count, BATCH)]
    state = checkpoint.read() if checkpoint.size() else None
    return fitting.fit(
        student, teacher, batches, held_out or None, effort, device, _Reporter(checkpoint, effort), state, earlier
    )


def _is_readable(file: str) -> bool:
    try:
        decode(Location(file).read())
    except (UnreadableImageError, OSError) as error:
        log.warning(printable(f"{file} cannot be read: {error}"))
        return False
    return True


def _seed(earlier: bytes | None) -> int:
    """A fit that goes on from an earlier one must not be shown the same views again."""
    return zlib.crc32(earlier or b"")


def _batch(files: list[str], transform: Transform, position: int) -> Batch:
    no_labels = np.zeros(len(files), dtype=np.int64)
    return transform((decode(Location(file).read()) for file in files), no_labels, position + np.arange(len(files)))


class _Batches(Dataset):
    """Each step draws its files at random, so a fit can begin at any step."""

    steps_per_epoch = STEPS_BETWEEN_CHECKPOINTS  # the loop saves at the end of each

    def __init__(self, files: list[str], transform: Transform, seed: int, processes: int) -> None:
        self.files = files
        self.transform = transform
        self.seed = seed
        self.processes = processes

    def __getitem__(self, step: int) -> Batch:
        drawn = np.random.default_rng(self.seed + step).integers(len(self.files), size=BATCH)
        return _batch([self.files[number] for number in drawn], self.transform, step * BATCH)

    def between(self, start: int, stop: int) -> Iterator[Any]:
        return iter(DataLoader(self, batch_size=None, sampler=range(start, stop), num_workers=self.processes))


class _Reporter:
    def __init__(self, checkpoint: Location, effort: Effort) -> None:
        self.checkpoint = checkpoint
        self.steps = effort.steps

    def log(self, step: int, metrics: dict[str, float]) -> None:
        errors = metrics["loss/logits"], metrics["loss/features"]
        log.info("Step %d/%d: loss %.3f on the logits, %.3f on the features", step, self.steps, *errors)

    def save(self, step: int, state: memoryview) -> None:
        self.checkpoint.write(state)

    def wants_stop(self) -> bool:
        return False

    def wants_save(self) -> bool:
        return False
