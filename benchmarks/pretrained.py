"""Top-1 of Swin-T and of the pretrained Couplformers, with and without their content scores.

python benchmarks/pretrained.py imagenette/val held-out/

Each folder has ImageNet photographs in class folders named by wnid. They are scored among all 1,000 classes.
"""

import argparse
from pathlib import Path

import numpy as np
import torch

from couplformer import optimize_for_inference
from couplformer.class_names import in_words
from couplformer.conversion.shipped import COUPLED_STAGES, SWIN
from couplformer.models.attention import CoupledAttention, GridAttention
from couplformer.pretrained import load_pretrained
from couplformer.saved import ModelConfig, config_of
from data_prep.images import decode


def read(folder: Path, config: ModelConfig) -> tuple[torch.Tensor, torch.Tensor]:
    files = sorted(folder.glob("*/*"))
    images = np.stack([config.preprocessing(decode(file.read_bytes())) for file in files])
    return torch.from_numpy(images), torch.tensor([config.classes.index(in_words(file.parent.name)) for file in files])


@torch.no_grad()
def report(title: str, model: torch.nn.Module, sets: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
    fast = optimize_for_inference(model)
    cells = []
    for images, labels in sets:
        answers = torch.cat([fast(batch).argmax(1) for batch in images.split(8)])
        cells.append(f"{100 * (answers == labels).float().mean():.1f} of {len(labels)}")
    print(" | ".join([title, *cells]), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    options = parser.parse_args()
    swin = load_pretrained(SWIN)
    sets = [read(folder, config_of(swin)) for folder in options.folders]
    report("Swin-T", swin, sets)
    for tag in COUPLED_STAGES:
        model = load_pretrained(f"couplformer_tiny.{tag}")
        report(tag, model, sets)
        for kind, which in ((CoupledAttention, "the coupled stages'"), (GridAttention, "all")):
            gains = [part.get_parameter("gain") for part in model.modules() if isinstance(part, kind)]
            gains = [gain for gain in gains if gain.any()]
            for gain in gains:
                gain.data.zero_()
            if gains:
                report(f"{tag}, {which} gains at 0", model, sets)


if __name__ == "__main__":
    main()
