"""How preparing and starting to read grow with the number of samples.

python benchmarks/scale.py /tmp/scale --samples 125000 250000 500000
"""

import argparse
import contextlib
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

from couplformer.preprocessing import Preprocessing
from couplformer.training.augmentation import TrainingTransform
from couplformer_settings.training import AugmentSettings
from data_prep.dataset import PreparedSet
from data_prep.loader import TrainingBatches

CLASSES = 1000


def make_source(root: Path, samples: int) -> None:
    """Write class folders of 32 x 32 noise. A class's files are hard links, which spares the disk, not `prepare`."""
    for label in range(CLASSES):
        folder = root / f"class-{label:04d}"
        folder.mkdir(parents=True)
        noise = np.random.default_rng(label).integers(256, size=(32, 32, 3), dtype=np.uint8)
        Image.fromarray(noise).save(folder / "0.png")
        for number in range(1, samples // CLASSES):
            os.link(folder / "0.png", folder / f"{number}.png")


def timed_prepare(source: Path, out: Path) -> tuple[float, float]:
    """Run `prepare`, and return its seconds and the most MiB that any one of its processes held."""
    started = time.perf_counter()
    peak = 0
    command = [Path(sys.executable).with_name("couplformer"), "prepare", source, "--out", out]
    process = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while process.poll() is None:
        with contextlib.suppress(psutil.Error, OSError, IndexError):
            for member in (process, *process.children(recursive=True)):
                peak = max(peak, int(Path(f"/proc/{member.pid}/status").read_text().split("VmHWM:")[1].split()[0]))
        time.sleep(0.5)
    if process.returncode:
        sys.exit(f"`couplformer prepare {source} --out {out}` failed")
    return time.perf_counter() - started, peak / 1024


def first_batch_seconds(out: Path, step: int) -> float:
    """Measure the time from opening the set to holding that step's batch of 1,024."""
    started = time.perf_counter()
    transform = TrainingTransform(
        AugmentSettings(crop=True, flip=True), Preprocessing((32, 32), (0.5,) * 3, (0.5,) * 3), seed=0
    )
    next(TrainingBatches(PreparedSet(out).split("train"), transform, 1024, seed=0).between(step, step + 1))
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scratch", type=Path, help="a folder that does not exist yet; it is removed afterwards")
    parser.add_argument("--samples", type=int, nargs="+", default=[125_000, 250_000, 500_000])
    options = parser.parse_args()
    print("| samples | prepare, s | ms per sample | largest process, MiB | first batch, s |\n|---|---|---|---|---|")
    for samples in options.samples:
        options.scratch.mkdir()
        source = options.scratch / "source"
        out = options.scratch / "shards"
        make_source(source, samples)
        seconds, memory = timed_prepare(source, out)
        wait = max(first_batch_seconds(out, step) for step in (0, 333, 123_456))
        print(
            f"| {samples:,} | {seconds:.0f} | {1000 * seconds / samples:.2f} | {memory:.0f} | {wait:.2f} |", flush=True
        )
        shutil.rmtree(options.scratch)


if __name__ == "__main__":
    main()
