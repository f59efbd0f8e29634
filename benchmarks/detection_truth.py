"""What the data path alone costs in AP: the truth, through shards, resizing and back, scored as if it were found.

python benchmarks/detection_truth.py shards/coco
"""

import argparse
from pathlib import Path

import torch
from torchvision.models.detection.roi_heads import project_masks_on_boxes

from couplformer.preprocessing import Preprocessing
from couplformer.tasks.detection import average_precision
from couplformer.tasks.detection.batches import targets
from couplformer.tasks.detection.training import in_original_pixels
from data_prep.dataset import PreparedSet
from data_prep.images import decode
from data_prep.reader import ShardReader

MASK_SIDE = 28  # what the mask head predicts


def round_trip(folder: str | Path, split: str, size: tuple[int, int]) -> dict[str, float]:
    data = PreparedSet(folder)
    preprocessing = Preprocessing(size, (0,) * 3, (1,) * 3, interpolation="bilinear", fit="within")
    reader = ShardReader(data.split(split))
    scored = []
    for row in range(len(reader.samples)):
        truth = reader.labels([row])[0]
        width, height = preprocessing.frame(decode(reader.read([row])[0])).size
        objects = targets(truth, width, height, data.manifest.masks)
        objects["scores"] = torch.ones(len(objects["boxes"]))
        if "masks" in objects:
            own = torch.arange(len(objects["boxes"]))
            objects["masks"] = project_masks_on_boxes(objects["masks"], objects["boxes"], own, MASK_SIDE)[:, None]
        scored.append((truth, in_original_pixels(objects, (height, width), truth["width"], truth["height"])))
    return average_precision.score(scored, data.manifest.masks)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a prepared detection set")
    parser.add_argument("--split", default="all")
    options = parser.parse_args()
    scores = round_trip(options.data, options.split, (800, 1333))
    print(", ".join(f"{name} {scores[name]:.3f}" for name in ("box_ap", "mask_ap") if name in scores))
