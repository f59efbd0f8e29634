"""How long training waits for a checkpoint, beside how long the checkpoint takes to write.

    python benchmarks/checkpoints.py /tmp/scratch                # or s3://BUCKET/scratch; --device cuda

It trains on noise, and saves to a real run folder. Steps with and without a write behind them take turns. The time
that a thread spends queueing for a core is left out, so that other programs do not count; this needs Linux.
"""

import argparse
import statistics
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

import timm
import torch

from couplformer.hardware import choose_device, keep_freed_memory
from couplformer.preprocessing import Preprocessing
from couplformer.tasks.classification import Classification
from couplformer.training.loop import Batch, Trainer
from couplformer.training.saver import BackgroundSaver
from couplformer.training.snapshot import Snapshot
from couplformer.training.world import World
from couplformer_settings.training import TrainSettings
from data_prep.files import Location
from pipelines.runtime.storage import lease
from pipelines.runtime.storage.run_folder import RunFolder
from pipelines.runtime.training.reporter import RunReporter

SIDE = 64  # a checkpoint's size does not depend on it
SAVE = BackgroundSaver.save


class Stopwatch(Trainer):
    """Times both halves of each checkpoint."""

    def __init__(self, task: Classification, settings: TrainSettings, world: World) -> None:
        super().__init__(task, settings, world, seed=0)
        self.waits: list[float] = []
        self.writes: list[float] = []
        self.is_writing = False
        self.size = 0

    def timed_save(self, saver: BackgroundSaver, step: int, take: Callable[[], Snapshot]) -> None:
        started = _now(self.world.device)
        SAVE(saver, step, take)
        self.waits.append(_now(self.world.device) - started)
        self.is_writing = True

    def _write(self, reporter: RunReporter, step: int, snapshot: Snapshot) -> None:  # type: ignore[override]
        self.size = len(snapshot.content)
        started = _now()
        super()._write(reporter, step, snapshot)
        self.writes.append(_now() - started)
        self.is_writing = False


class Noise:
    """Times the steps, which is how a write that held up the other threads would show."""

    def __init__(self, trainer: Stopwatch, steps_per_epoch: int) -> None:
        self.trainer = trainer
        self.steps_per_epoch = steps_per_epoch
        self.seconds: dict[bool, list[float]] = {True: [], False: []}  # by whether a write was under way

    def between(self, start: int, stop: int) -> Iterator[Batch]:
        count = self.trainer.settings.batch_size
        batch = {"images": torch.randint(256, (count, SIDE, SIDE, 3)).byte(), "labels": torch.randint(9, (count,))}
        for step in range(start, stop):
            is_writing = self.trainer.is_writing
            started = _now(self.trainer.world.device)
            yield batch
            if step and (step + 1) % self.steps_per_epoch:
                self.seconds[is_writing].append(_now(self.trainer.world.device) - started)


def _now(device: torch.device | None = None) -> float:
    if device and device.type == "cuda":
        torch.cuda.synchronize(device)
    queued = int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9
    return time.perf_counter() - queued


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("storage")
    parser.add_argument("--model", default="couplformer_tiny")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--checkpoints", type=int, default=5)
    parser.add_argument("--steps", type=int, default=10, help="between two checkpoints; they must outlast a write")
    options = parser.parse_args()

    keep_freed_memory()
    task = Classification(timm.create_model(options.model), Preprocessing((SIDE, SIDE), (0.5,) * 3, (0.25,) * 3))
    settings = TrainSettings(epochs=options.checkpoints, batch_size=options.batch, lr=1e-5)
    trainer = Stopwatch(task, settings, World(choose_device(options.device)))
    batches = Noise(trainer, options.steps)
    run = RunFolder(Location.of(options.storage) / uuid.uuid4().hex)
    try:
        with (
            lease.hold(run.location),
            mock.patch.object(BackgroundSaver, "save", lambda *given: trainer.timed_save(*given)),
        ):
            trainer.fit(batches, None, RunReporter(run, 0, keep=2))
    finally:
        run.location.remove()

    print(f"{options.model}: checkpoints of {trainer.size / 1e6:.0f} MB, with {torch.get_num_threads()} threads")
    print("waited, ms: ", *(f"{1000 * seconds:6.0f}" for seconds in trainer.waits))
    print("written, ms:", *(f"{1000 * seconds:6.0f}" for seconds in trainer.writes))
    print(f"waited / written: {sum(trainer.waits) / sum(trainer.writes):.1%}")
    for is_writing, seconds in batches.seconds.items():
        if seconds:
            when = "during a write" if is_writing else "otherwise"
            print(f"a step {when}: {1000 * statistics.median(seconds):.0f} ms (median of {len(seconds)})")


if __name__ == "__main__":
    main()
