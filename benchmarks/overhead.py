"""What shards and MLflow cost: `couplformer train` beside a bare PyTorch loop on tensors in memory.

    python benchmarks/overhead.py shards/cifar10 couplformer_cifar couplformer_micro

The two take turns on the same cores. While the bare loop runs, all of the command's processes are suspended.
"""

import argparse
import contextlib
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil
import timm
import torch
import torch.nn.functional as F

import couplformer  # noqa: F401 - registers the models
from data_prep.files import Location
from pipelines.runtime.storage import journal

BATCH = 128
SETTLE_SECONDS = 1  # for Ray's timers to catch up after a suspension
REPORT_SECONDS = 2  # oftener than by default, so that a round can be short


def bare_step(name: str) -> Callable[[], None]:
    model = timm.create_model(name)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    images = torch.randn(BATCH, 3, 32, 32)
    labels = torch.randint(10, (BATCH,))

    def step() -> None:
        F.cross_entropy(model(images), labels).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def bare_speed(step: Callable[[], None], seconds: float) -> float:
    step()
    steps = 0
    started = time.perf_counter()
    while time.perf_counter() - started < seconds:
        step()
        steps += 1
    return steps * BATCH / (time.perf_counter() - started)


def command_speed(run: Location, seconds: float) -> float:
    """Measure the run's images per second by the clock between its reports, so that all it does is counted."""
    time.sleep(SETTLE_SECONDS)
    since = time.time()
    entries: list[dict[str, Any]] = []
    time.sleep(seconds)
    while len(entries) < 2 or entries[-1]["time"] - entries[0]["time"] < seconds:
        time.sleep(1)
        entries = [entry for entry in journal.entries_after(run, 0) if entry["time"] > since]
    return (entries[-1]["step"] - entries[0]["step"]) * BATCH / (entries[-1]["time"] - entries[0]["time"])


@contextlib.contextmanager
def suspended(command: psutil.Process) -> Iterator[None]:
    family = [command, *command.children(recursive=True)]
    try:
        for process in family:
            process.suspend()
        yield
    finally:
        for process in family:
            process.resume()


def compare(data: str, name: str, rounds: int, seconds: float) -> list[tuple[float, float]]:
    step = bare_step(name)
    every = max(1, round(REPORT_SECONDS * bare_speed(step, 0.1) / BATCH))
    with tempfile.TemporaryDirectory() as storage:
        words = [
            f"data.path={data}",
            f"model.name={name}",
            f"storage={storage}",
            "name=run",
            "augment.crop=true",
            "augment.flip=true",
            f"train.batch_size={BATCH}",
            f"train.log_every={every}",
            "ray.workers=1",
            "ray.gpu=false",
        ]
        program = Path(sys.executable).with_name("couplformer")
        command = psutil.Popen([program, "train", *words], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        try:
            run = Location.of(storage) / "run"
            pairs = []
            while len(journal.entries_after(run, 0)) < 2:
                if command.poll() is not None:
                    raise SystemExit(f"this failed: couplformer train {' '.join(words)}")
                time.sleep(1)
            for _ in range(rounds):
                ours = command_speed(run, seconds)
                with suspended(command):
                    pairs.append((ours, bare_speed(step, seconds)))
            return pairs
        finally:
            command.terminate()
            command.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", help="prepared CIFAR-10")
    parser.add_argument("models", nargs="+")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=6, help="the least that each side runs for in a round")
    options = parser.parse_args()
    for name in options.models:
        pairs = compare(options.data, name, options.rounds, options.seconds)
        ours, bare = (statistics.median(side) for side in zip(*pairs, strict=True))
        shares = [a / b for a, b in pairs]
        print(
            f"{name}: {ours:.1f} against {bare:.1f} images/s; "
            f"{statistics.median(shares):.1%} (rounds: {min(shares):.1%} to {max(shares):.1%})"
        )


if __name__ == "__main__":
    main()
