"""How well the list of likely wrong labels and the heat maps work on real photographs.

python benchmarks/understanding.py swap imagenette/train swapped.csv    # then train on it, and review it
python benchmarks/understanding.py found swapped.csv review/wrong-labels.csv
python benchmarks/understanding.py heat MODEL imagenette/val
"""

import argparse
import os
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from couplformer import Predictor, optimize_for_inference
from couplformer.prediction.occlusion import CELLS, hidden
from couplformer.prediction.pictures import picture_of

SWAPPED = 0.05
LOOKED_AT = 0.07
HIDDEN_CELLS = 8
HEAT_IMAGES = 50


def swap(folder: Path, table: Path) -> None:
    """List the images of class folders, with another label for some of them."""
    random = np.random.default_rng(0)
    files = sorted(folder.glob("*/*"))
    labels = [file.parent.name for file in files]
    classes = set(labels)
    for row in random.choice(len(files), round(SWAPPED * len(files)), replace=False):
        labels[row] = random.choice(sorted(classes - {labels[row]}))
    paths = [os.path.relpath(file, table.parent) for file in files]
    pd.DataFrame({"path": paths, "label": labels}).to_csv(table, index=False)


def found(table: Path, ranking: Path) -> None:
    swapped = {Path(path).name for path, label in pd.read_csv(table).to_numpy() if Path(path).parent.name != label}
    ranked = [Path(image).name for image in pd.read_csv(ranking)["image"]]
    first = ranked[: round(LOOKED_AT * len(ranked))]
    print(
        f"{len(swapped & set(first))} of {len(swapped)} swapped labels are in the first {len(first)} of {len(ranked)}"
    )


@torch.inference_mode()
def heat(model: Path, folder: Path) -> None:
    """Compare the answer's score without the hottest cells with its score without as many random ones."""
    predictor = Predictor(optimize_for_inference(Predictor(str(model), device="cpu").model), batch_size=8)
    config = predictor.config
    random = np.random.default_rng(0)
    scores = []
    for file in random.choice(sorted(map(str, folder.glob("*/*"))), HEAT_IMAGES, replace=False):
        explanation = predictor.explain(file)
        cells = torch.zeros(2, CELLS * CELLS)
        cells[0, np.argsort(-explanation.heat.ravel())[:HIDDEN_CELLS]] = 1
        cells[1, random.choice(CELLS * CELLS, HIDDEN_CELLS, replace=False)] = 1
        image = torch.from_numpy(config.preprocessing(picture_of(file, config.preprocessing)))
        without = predictor.model(hidden(image, cells.view(2, CELLS, CELLS))).double().softmax(1)
        scores.append([explanation.score, *without[:, config.classes.index(explanation.label)].tolist()])
    whole, hottest, by_chance = np.transpose(scores)
    print(f"Hiding the hottest cells lowers the score more on {(hottest < by_chance).sum()} of {len(scores)} images")
    print(f"Mean score: {whole.mean():.3f} whole, {hottest.mean():.3f} without them, {by_chance.mean():.3f} by chance")


def main() -> None:
    steps = {step.__name__: step for step in (swap, found, heat)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("step", choices=steps)
    parser.add_argument("paths", nargs=2, type=Path)
    options = parser.parse_args()
    steps[options.step](*options.paths)


if __name__ == "__main__":
    main()
