"""Top-1 of Swin-T and of the pretrained Couplformers, with and without their content scores.

python benchmarks/pretrained.py imagenet-val/

The folder has ImageNet photographs in class folders named by wnid. Each is resized whole, with no crop, and scored
among all 1,000 classes.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from couplformer import optimize_for_inference
from couplformer.class_names import in_words
from couplformer.conversion.shipped import SHAPES, SWIN
from couplformer.models.attention import CoupledAttention
from couplformer.pretrained import load_pretrained
from couplformer.saved import ModelConfig, config_of
from couplformer.tasks.uncertainty import paired_difference
from data_prep.images import decode


def read(folder: Path, config: ModelConfig) -> tuple[torch.Tensor, torch.Tensor]:
    files = sorted(folder.glob("*/*"))
    whole = replace(config.preprocessing, fit="squash", crop_pct=1.0)
    images = np.stack([whole(decode(file.read_bytes())) for file in files])
    return torch.from_numpy(images), torch.tensor([config.classes.index(in_words(file.parent.name)) for file in files])


@torch.no_grad()
def scores(model: torch.nn.Module, images: torch.Tensor, labels: torch.Tensor) -> list[float]:
    """100 for each right answer, and 0 for each wrong one."""
    fast = optimize_for_inference(model)
    answers = torch.cat([fast(batch).argmax(1) for batch in images.split(4)])
    return (100.0 * (answers == labels)).tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tags", nargs="+", choices=SHAPES, default=list(SHAPES))
    options = parser.parse_args()
    swin = load_pretrained(SWIN)
    data = read(options.folder, config_of(swin))
    theirs = scores(swin, *data)
    print("| model | top-1 | against Swin-T, with its 95% interval | coupled stages' gains at 0 |\n|---|---|---|---|")
    print(f"| Swin-T | {np.mean(theirs):.1f} | | |", flush=True)
    for tag in options.tags:
        model = load_pretrained(f"couplformer_tiny.{tag}")
        ours = scores(model, *data)
        for part in model.modules():
            if isinstance(part, CoupledAttention):
                part.gain.data.zero_()
        difference = "{:+.1f} ({:+.1f} to {:+.1f})".format(*paired_difference(ours, theirs))
        print(f"| `{tag}` | {np.mean(ours):.1f} | {difference} | {np.mean(scores(model, *data)):.1f} |", flush=True)


if __name__ == "__main__":
    main()
