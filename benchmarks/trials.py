"""The training speed of each of a sweep's settings, on a batch in memory. They take turns, a step each.

python benchmarks/trials.py fast-ablation data.path=shards/cifar10
"""

import argparse
import statistics
import time

import torch

from couplformer import saved
from couplformer.benchmark.counting import multiply_adds
from couplformer.hardware import keep_freed_memory
from couplformer.training.loop import Trainer
from couplformer.training.world import World
from data_prep.dataset import PreparedSet
from data_prep.files import Location
from data_prep.loader import TrainingBatches
from pipelines.runtime.training.plan import make_plan
from pipelines.sweeping.definition import load_sweep
from pipelines.sweeping.trials import list_trials


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sweep")
    parser.add_argument("overrides", nargs="*", help="data.path must be a prepared set")
    parser.add_argument("--rounds", type=int, default=21)
    options = parser.parse_args()
    keep_freed_memory()  # as a run's worker does
    subjects = []
    for trial in list_trials(load_sweep(options.sweep, options.overrides)):
        data = PreparedSet(trial.recipe.data.path)
        recipe = trial.recipe
        plan = make_plan(recipe, Location.of("."), data)
        config = plan.config
        samples = data.split("train")
        model = saved.build(config)
        macs = multiply_adds(model.eval(), (3, *config.preprocessing.size))
        parts = plan.task.training(recipe, config, model, samples)
        batch = TrainingBatches(samples, parts.transform, recipe.train.batch_size, 0)[0]
        subjects.append((trial.name, macs, Trainer(parts.task, recipe.train, World(torch.device("cpu")), 0), batch))

    speeds: dict[str, list[float]] = {name: [] for name, *_ in subjects}
    for _ in range(options.rounds):
        for name, _, trainer, batch in subjects:
            started = time.perf_counter()
            trainer.train_step(batch, 1e-4)
            speeds[name].append(len(batch["labels"]) / (time.perf_counter() - started))
    print("| trial | M multiply-adds | images/s | over the first |\n|---|---|---|---|")
    for name, macs, *_ in subjects:
        ratio = statistics.median(own / first for own, first in zip(speeds[name], speeds[subjects[0][0]], strict=True))
        print(f"| {name} | {(macs or 0) / 1e6:.1f} | {statistics.median(speeds[name]):.0f} | {ratio:.2f} |")


if __name__ == "__main__":
    main()
