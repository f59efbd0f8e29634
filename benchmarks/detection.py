"""Training steps of the `coco` recipe at 800 x 1333, on Couplformer-T and on Swin-T.

    python benchmarks/detection.py shards/coco

Each model lives in a process of its own, for its peak memory, and the two take turns. A step is one image of the set,
stretched to the recipe's largest size.
"""

import argparse
import multiprocessing
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
import torch.nn.functional as F

from couplformer import saved
from couplformer.hardware import choose_device, keep_freed_memory, peak_memory
from couplformer.precision import autocast
from couplformer.tasks.detection.batches import targets
from couplformer.tasks.detection.model import PADDED_TO
from couplformer.training.loop import Trainer
from couplformer.training.world import World
from data_prep.dataset import PreparedSet
from data_prep.files import Location
from data_prep.images import decode
from data_prep.reader import ShardReader
from pipelines.runtime.config.loading import load_recipe
from pipelines.runtime.training.plan import make_plan

BACKBONES = ("couplformer_tiny", "swin_tiny_patch4_window7_224")
HEIGHT = 800
WIDTH = 1333


class Subject:
    current: "Subject"  # this process's

    def __init__(self, name: str, path: str) -> None:
        data = PreparedSet(path)
        self.device = choose_device("auto")
        plan = make_plan(load_recipe("coco", [f"model.name={name}", "train.batch_size=1"]), Location.of("."), data)
        torch.manual_seed(0)
        self.model: Any = saved.build(plan.config)
        task = plan.task.training(plan.recipe, plan.config, self.model, data.split("train")).task
        self.trainer = Trainer(task, plan.recipe.train, World(self.device), 0)
        reader = ShardReader(data.split("train"))
        picture = decode(reader.read([0])[0]).resize((WIDTH, HEIGHT))
        image = torch.frombuffer(bytearray(picture.tobytes()), dtype=torch.uint8).view(HEIGHT, WIDTH, 3)
        sample = {"images": image} | targets(reader.labels([0])[0], WIDTH, HEIGHT, data.manifest.masks)
        self.batch = {kind: [values] for kind, values in sample.items()}
        keep_freed_memory()  # as a run's worker does
        Subject.current = self

    def timed(self, work: Callable[[], object]) -> float:
        started = time.perf_counter()
        work()
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - started


def step() -> dict[str, float]:
    subject = Subject.current
    seconds = subject.timed(lambda: subject.trainer.train_step(subject.batch, 1e-6))
    return {"step, s": seconds, "peak, MiB": peak_memory(subject.device) / 2**20}


def backbone() -> dict[str, float]:
    """Time the backbone's forward and backward pass, and count the memory that it keeps between them."""
    subject = Subject.current
    kept = {}
    weights = {parameter.data_ptr() for parameter in subject.model.parameters()}
    images = F.pad(torch.randn(1, 3, HEIGHT, WIDTH), (0, -WIDTH % PADDED_TO, 0, -HEIGHT % PADDED_TO)).to(subject.device)

    def note(tensor: torch.Tensor) -> torch.Tensor:
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    def both_ways() -> None:
        with (
            torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor),
            autocast(subject.trainer.dtype, subject.device),
        ):
            levels = subject.model.train().backbone.features(images, [(HEIGHT, WIDTH)])
        torch.autograd.backward(levels, [torch.ones_like(level) for level in levels])

    seconds = subject.timed(both_ways)
    subject.model.zero_grad()
    return {
        "backbone, s": seconds,
        "backbone keeps, MiB": sum(n for at, n in kept.items() if at not in weights) / 2**20,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", help="a prepared detection set")
    parser.add_argument("--rounds", type=int, default=3, help="of the backbone alone")
    parser.add_argument("--steps", type=int, default=2, help="whole steps")
    options = parser.parse_args()
    context = multiprocessing.get_context("spawn")
    pools = [ProcessPoolExecutor(1, context, Subject, (name, options.data)) for name in BACKBONES]
    for pool in pools:
        pool.submit(backbone).result()  # warm-up
    print(f"| | {' | '.join(BACKBONES)} | ratio (range) |\n|---|---|---|---|")
    for measure, count in ((backbone, options.rounds), (step, options.steps)):
        rounds = [[pool.submit(measure).result() for pool in pools] for _ in range(count)]
        for key in rounds[0][0]:
            ours, swin = (statistics.median(one[side][key] for one in rounds) for side in (0, 1))
            ratios = [other[key] / own[key] for own, other in rounds]
            spread = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
            print(f"| {key} | {ours:.1f} | {swin:.1f} | {spread} |", flush=True)


if __name__ == "__main__":
    main()
