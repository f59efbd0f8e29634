"""How a worker is fed: where its images are decoded, and by how many loader processes."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch

from couplformer.preprocessing import Picture, Preprocessing
from couplformer.training.device.assembly import AssembledBatches
from couplformer.training.device.jpeg import KeepingJpegs, decodes_quickly
from couplformer.training.device.kit import takes_jpegs
from couplformer.training.loop import BatchSource
from couplformer.training.world import World
from data_prep.dataset import Samples
from data_prep.loader import LoaderOptions, TrainingBatches
from pipelines.runtime.config.recipe import Recipe
from pipelines.runtime.inputs.shared_memory import fitting_processes
from pipelines.runtime.tasks.specification import Training

READING_PROCESSES = 4  # where the device decodes, more would only take memory
KEPT_BYTES = 1 << 29  # of decoded pictures, over a worker's loader processes


@dataclass(frozen=True)
class _KeepingPictures:
    """Decodes each image once. A large one takes longer to decode than its crops take to learn from."""

    decode: Callable[[bytes], Picture]
    kept: dict[bytes, Picture] = field(default_factory=dict)

    def __call__(self, data: bytes) -> Picture:
        if data not in self.kept:
            self.kept[data] = self.decode(data)
        return self.kept[data]


def feed(
    recipe: Recipe, preprocessing: Preprocessing, parts: Training, samples: Samples, world: World, cpus: int
) -> tuple[BatchSource, LoaderOptions]:
    """Return a worker's training batches, and the options for its evaluation's loader."""
    on_gpu = world.device.type == "cuda"
    kit_transform = parts.kit_transform if _asks_for_device(recipe, preprocessing, world.device) else None
    only_reads = kit_transform is not None and takes_jpegs(recipe.augment, preprocessing)

    images = math.ceil(recipe.train.batch_size / world.size)
    image_bytes = preprocessing.framed_bytes
    if only_reads:
        image_bytes = max(image_bytes, int(samples.size.mean()))
    processes = recipe.data.loader_workers
    if processes is None and on_gpu:
        processes = max(1, cpus - 1)
    elif processes is None:  # a loader process would only take cores from the model, unless it waits on a network
        processes = 0 if samples.shards[0].location.is_local else 1
    processes = fitting_processes(processes, images * image_bytes, is_asked=recipe.data.loader_workers is not None)
    options = LoaderOptions(world.rank, world.size, processes, on_gpu, recipe.data.cache_bytes)

    training = options
    if only_reads:
        samples = replace(samples, decode=KeepingJpegs(samples.decode, preprocessing.size))  # type: ignore[arg-type]
        training = replace(options, processes=recipe.data.loader_workers or min(processes, READING_PROCESSES))
    elif (repeats := recipe.data.repeats or 1) > 1:
        pixel_bytes = 4 * (preprocessing.bands or 1)  # Pillow pads RGB to four
        held = pixel_bytes * (samples.width.astype(float) * samples.height).sum() + samples.size.sum()
        if max(1, processes) * held / repeats <= KEPT_BYTES:
            samples = replace(samples, decode=_KeepingPictures(samples.decode))
    transform = kit_transform or parts.transform
    window = recipe.data.shuffle_window
    batches = TrainingBatches(samples, transform, recipe.train.batch_size, recipe.seed, training, parts.sampler, window)
    return AssembledBatches(batches, world.device) if kit_transform else batches, options


def _asks_for_device(recipe: Recipe, preprocessing: Preprocessing, device: torch.device) -> bool:
    if recipe.augment.custom:
        return False
    if recipe.data.decode == "auto":
        return decodes_quickly(device) and not preprocessing.depth and takes_jpegs(recipe.augment, preprocessing)
    return recipe.data.decode == "device"
