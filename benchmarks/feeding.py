"""The host's CPU time for an image of the `imagenet` recipe, with `data.decode=loader` and with `device`.

    python benchmarks/feeding.py photographs/ scratch/

Each side has one loader process, whose time counts, as does the worker's time to receive a batch.
The device's arithmetic is left out. The host's time to launch it is not: that is measured on images of 4 x 4 pixels,
with the same operations, where the arithmetic costs next to nothing.
"""

import argparse
import itertools
import json
import statistics
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import psutil
import torch
from large_set import large_set
from torch.utils._python_dispatch import TorchDispatchMode

from couplformer.hardware import keep_freed_memory
from couplformer.preprocessing import Preprocessing
from couplformer.training.augmentation import EvaluationTransform, TrainingTransform
from couplformer.training.device import assembly, jpeg
from couplformer.training.device.kit import Kit, KitTransform
from data_prep.dataset import PreparedSet, Samples
from data_prep.loader import LoaderOptions, TrainingBatches
from data_prep.order import epoch_order
from pipelines.runtime.config.loading import load_recipe

BATCH = 128
PREPROCESSING = Preprocessing((224, 224), (0.485, 0.456, 0.406), (0.229, 0.224, 0.225), crop_pct=0.875)
CPU = torch.device("cpu")


def kits(samples: Samples, options: LoaderOptions, window: int | None = None) -> TrainingBatches:
    encoded = replace(samples, decode=jpeg.KeepingJpegs(samples.decode, PREPROCESSING.size))  # type: ignore[arg-type]
    transform = KitTransform(load_recipe("imagenet").augment, PREPROCESSING, 0)
    return TrainingBatches(encoded, transform, BATCH, 0, options, window=window)


def cpu_seconds() -> float:
    """Count the time of this process and of its children that have ended."""
    return time.process_time() + sum(psutil.Process().cpu_times()[2:4])


def microseconds(batches: TrainingBatches, start: int, steps: int) -> float:
    before = cpu_seconds()
    for batch in batches.between(start, start + steps):
        (batch.payload if isinstance(batch, Kit) else batch["images"]).clone()  # stands for the copy to pinned memory
    return 1e6 * (cpu_seconds() - before) / (steps * BATCH)


def launching(some_kits: list[Kit]) -> tuple[float, float]:
    """Return the microseconds an image, and the operators a batch, that assembling takes on tiny images."""
    tiny = [
        replace(
            kit,
            preprocessing=replace(PREPROCESSING, size=(4, 4)),
            payload=torch.zeros(len(kit.file_sizes) + 48 * kit.boxes.count(None)).byte(),
            file_sizes=[1] * len(kit.file_sizes),
            boxes=[box and (0, 0, 4, 4) for box in kit.boxes],
            erasures=[(number, slice(1), slice(1), 0) for number, *_ in kit.erasures],
        )
        for kit in some_kits
    ]
    operators = itertools.count()

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, operator: Any, _: Any, arguments: Any = (), keywords: Any = None) -> Any:
            if not operator.is_view:
                next(operators)
            return operator(*arguments, **keywords or {})

    with mock.patch.object(jpeg, "decode_all", lambda files, _: [torch.zeros(3, 4, 4).byte() for _ in files]):
        with Counting():
            assembly.assemble(tiny[0], CPU)
        before = time.process_time()
        for kit in tiny:
            assembly.assemble(kit, CPU)
    return 1e6 * (time.process_time() - before) / (len(tiny) * BATCH), next(operators) - 2 * len(tiny[0].file_sizes)


def agreement(host: TrainingBatches, some_kits: list[Kit]) -> dict[str, float]:
    """Compare the two forms' images, in levels of 0 to 255. Erasing's noise differs, so only the histograms have it."""
    ours = torch.cat([assembly.assemble(kit, CPU)["images"] for kit in some_kits])
    theirs = torch.cat([batch["images"] for batch in host.between(0, len(some_kits))])
    erased_pairs = {(BATCH * step + one[0]) // 2 for step, kit in enumerate(some_kits) for one in kit.erasures}
    others = [number for number in range(len(ours)) if number // 2 not in erased_pairs]
    errors = torch.stack([(ours[number].float() - theirs[number]).abs().mean() for number in others])
    below = [torch.bincount(images.flatten(), minlength=256).cumsum(0) / images.numel() for images in (ours, theirs)]
    return {
        "compared_images": len(errors),
        "median_difference": float(errors.median()),
        "largest_difference": float(errors.max()),
        "distance_of_histograms": float((below[0] - below[1]).abs().max()),
    }


def rounds(samples: Samples, count: int) -> Iterator[dict[str, float]]:
    options = LoaderOptions(processes=1)
    host = TrainingBatches(
        samples, TrainingTransform(load_recipe("imagenet").augment, PREPROCESSING, 0), BATCH, 0, options
    )
    scoring = TrainingBatches(samples, EvaluationTransform(PREPROCESSING), BATCH, 0, options)
    device = kits(samples, options)
    some_kits = list(device.between(0, 8))
    compared = agreement(host, some_kits[:4])
    for number in range(count):
        measured = {"loader_us": microseconds(host, 8 * number, 8), "device_us": microseconds(device, 80 * number, 80)}
        measured["launching_us"], measured["operators"] = launching(some_kits)
        measured["ratio"] = (measured["device_us"] + measured["launching_us"]) / measured["loader_us"]
        measured["evaluation_us"] = microseconds(scoring, 0, 3)
        before = time.process_time()
        epoch_order(np.arange(1_281_167) // 900, 0, number, 1024, window=65_536)
        measured["order_seconds"] = time.process_time() - before
        yield measured | compared | {"file_bytes": float(samples.size.mean())}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photographs", type=Path, help="class folders of JPEGs of ImageNet's size")
    parser.add_argument("scratch", type=Path, help="a folder for the shards, and for feeding.json")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    torch.set_num_threads(1)
    keep_freed_memory()  # as a worker does
    samples = PreparedSet(large_set(options.photographs, options.scratch, 48)).split("train")
    measured = list(rounds(samples, options.rounds))
    medians = {name: statistics.median(one[name] for one in measured) for name in measured[0]}
    for name, median in medians.items():
        values = [one[name] for one in measured]
        print(f"{name:24} {median:10.4g}  ({min(values):.4g} to {max(values):.4g})")
    (options.scratch / "feeding.json").write_text(json.dumps(medians, indent=2))


if __name__ == "__main__":
    main()
