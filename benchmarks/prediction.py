"""`predict` on a folder of photographs, and `Predictor` on one at a time, against the bare optimised network.

python benchmarks/prediction.py couplformer_tiny.swin_in1k photos/ --images 1000 --rounds 3

The photographs are repeated if there are too few. The bare network is timed before and after each run of the command,
at its best batch size. Start-up is what the same command takes for one photograph.
"""

import argparse
import itertools
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from couplformer import Predictor, optimize_for_inference
from couplformer.hardware import keep_freed_memory
from couplformer.prediction.pictures import picture_of
from pipelines import predict
from pipelines.predicting.listing import image_files

BATCH_SIZES = (1, 16, 32)
BARE_IMAGES = 64
SINGLE_IMAGES = 100


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def bare_seconds(network: torch.nn.Module, image: torch.Tensor) -> float:
    """Time one image of the batch size that suits the network best."""
    means = []
    for size in BATCH_SIZES:
        call = partial(network, torch.cat([image] * size))
        means.append(statistics.mean(seconds(call) for _ in range(BARE_IMAGES // size)) / size)
    return min(means)


def command_seconds(model: str, images: Path, out: Path) -> float:
    words = [sys.executable, predict.__file__, model, images, "--device", "cpu", "--out", out, "--overwrite"]
    return seconds(partial(subprocess.run, words, check=True, capture_output=True))


def compare_single(predictor: Predictor, network: torch.nn.Module, image: torch.Tensor, files: list[Path]) -> None:
    added: dict[str, list[float]] = {"a decoded photograph": [], "a file": []}
    bare = []
    for file in files:
        picture = picture_of(file, predictor.config.preprocessing)
        bare.append(seconds(partial(network, image)))
        for times, given in zip(added.values(), (picture, file), strict=True):
            times.append(seconds(partial(predictor, given)) - bare[-1])
    print(f"the bare network at batch 1: {1000 * statistics.median(bare):.1f} ms")
    for name, times in added.items():
        print(f"Predictor on {name} adds {1000 * statistics.median(times):.1f} ms")


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a classifier's run folder or pretrained name")
    parser.add_argument("photographs", help="a folder")
    parser.add_argument("--images", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    predictor = Predictor(options.model, device="cpu")
    network = optimize_for_inference(predictor.model)
    preprocessing = predictor.config.preprocessing
    image = torch.randn(1, *preprocessing.size, preprocessing.channels).permute(0, 3, 1, 2)
    with tempfile.TemporaryDirectory() as scratch:
        folder, out = Path(scratch, "photographs"), Path(scratch, "answers.csv")
        folder.mkdir()
        originals = itertools.islice(itertools.cycle(image_files([options.photographs])), options.images)
        files = [Path(shutil.copy(file, folder / f"{n}{Path(file).suffix}")) for n, file in enumerate(originals)]
        compare_single(predictor, network, image, files[:SINGLE_IMAGES])

        keep_freed_memory()  # the network at its best
        ratios = []
        before = bare_seconds(network, image)
        for _ in range(options.rounds):
            start_up = command_seconds(options.model, files[0], out)
            whole = command_seconds(options.model, folder, out)
            after = bare_seconds(network, image)
            bare, before = (before + after) / 2, after
            ratios.append((bare * len(files) / whole, bare * (len(files) - 1) / (whole - start_up)))
            print(f"bare {1000 * bare:.1f} ms an image; predict {whole:.1f} s, of which start-up {start_up:.1f} s")
    included, left_out = map(statistics.median, zip(*ratios, strict=True))
    print(f"predict on {len(files)} photographs: {included:.1%} of the bare speed, and {left_out:.1%} without start-up")


if __name__ == "__main__":
    main()
