"""Our loader beside stock webdataset + torchvision: one core, the same shards, the same augmentation.

    python benchmarks/loader.py --cifar shards/cifar10 --imagenet shards/imagenet

Both sides end with normalised float batches, although in training ours normalises on the GPU.
"""

import argparse
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import timm
import torch
import webdataset
from torch.utils.data import DataLoader
from torchvision import transforms

from couplformer.preprocessing import Preprocessing
from couplformer.tasks.normalise import Normalise
from couplformer.training.augmentation import TrainingTransform
from couplformer_settings.training import AugmentSettings
from data_prep.dataset import PreparedSet
from data_prep.loader import TrainingBatches

MEAN = (0.485, 0.456, 0.406)
STD = (0.229, 0.224, 0.225)
RAND_AUGMENT = "rand-m9-mstd0.5-inc1"


def ours(data: PreparedSet, side: int, batch_size: int, settings: AugmentSettings) -> Iterator[torch.Tensor]:
    preprocessing = Preprocessing((side, side), MEAN, STD)
    batches = TrainingBatches(data.split("train"), TrainingTransform(settings, preprocessing, 0), batch_size, 0)
    normalise = Normalise(preprocessing)
    return (normalise(batch["images"]) for batch in batches.between(0, 10**9))


def stock(data: PreparedSet, batch_size: int, transform: Callable[[Any], torch.Tensor]) -> Iterator[torch.Tensor]:
    shards = [shard.location.uri for shard in data.split("train").shards]
    samples = webdataset.WebDataset(shards, shardshuffle=len(shards)).repeat().shuffle(1000)
    pairs = samples.decode("pil", only="jpg png webp cls").to_tuple("jpg;png;webp", "cls").map_tuple(transform, None)
    return (images for images, _ in DataLoader(pairs.batched(batch_size), batch_size=None))


def compare(name: str, loaders: list[Iterator[torch.Tensor]], batches: int, repeats: int) -> None:
    speeds: list[list[float]] = [[] for _ in loaders]
    for repeat in range(repeats + 1):
        for loader, measured in zip(loaders, speeds, strict=True):
            started = time.perf_counter()
            images = sum(len(batch) for batch in itertools.islice(loader, batches))
            if repeat:  # the first round is the warm-up
                measured.append(images / (time.perf_counter() - started))
    ratios = [a / b for a, b in zip(*speeds, strict=True)]
    first, second, ratio = map(statistics.median, (*speeds, ratios))
    print(
        f"| {name} | {first:,.0f} | {second:,.0f} | {ratio:.2f}x ({min(ratios):.2f} to {max(ratios):.2f}) |", flush=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cifar", help="a prepared set of 32 x 32 images")
    parser.add_argument("--imagenet", help="a prepared set of photographs")
    parser.add_argument("--repeats", type=int, default=9)
    options = parser.parse_args()
    torch.set_num_threads(1)
    print("| images/s on one core | ours | stock | ratio: median (range) |\n|---|---|---|---|")
    if options.cifar:
        data = PreparedSet(options.cifar)
        start = [transforms.RandomCrop(32, padding=4), transforms.RandomHorizontalFlip()]
        end = [transforms.ToTensor(), transforms.Normalize(MEAN, STD)]
        policy = transforms.AutoAugment(transforms.AutoAugmentPolicy.CIFAR10)
        for name, middle in (("crop and flip", []), ("crop, flip and AutoAugment", [policy])):
            settings = AugmentSettings(crop=True, flip=True, auto_augment=bool(middle))
            transform = transforms.Compose(start + middle + end)
            compare(f"CIFAR, {name}", [ours(data, 32, 128, settings), stock(data, 128, transform)], 12, options.repeats)
    if options.imagenet:
        data = PreparedSet(options.imagenet)
        settings = AugmentSettings(crop=True, flip=True, rand_augment=RAND_AUGMENT, erase=0.25)
        transform = timm.data.create_transform(
            224, is_training=True, auto_augment=RAND_AUGMENT, interpolation="bicubic", re_prob=0.25, re_mode="pixel"
        )
        compare(
            "ImageNet, timm's recipe", [ours(data, 224, 31, settings), stock(data, 31, transform)], 8, options.repeats
        )


if __name__ == "__main__":
    main()
