"""Small sets in COCO's format: red squares and blue discs on noise."""

import json

import numpy as np
from making import picture
from PIL import ImageDraw

CATEGORIES = [{"id": 0, "name": "square"}, {"id": 7, "name": "disc"}, {"id": 90, "name": "unused"}]
DETECTOR = ["data.image_size=[48, 64]", "model.dim=16", "model.depths=[1, 1]", "model.heads=2", "detection.channels=16"]
DETECTOR += ["detection.proposals=32", "detection.sampled_boxes=16", "detection.max_objects=10", "train.epochs=1"]


def shapes(folder, count, seed=0, masks=True):
    """Writes the images, wide and tall in turn, and returns what their JSON file holds."""
    folder.mkdir(parents=True, exist_ok=True)
    random, images, annotations = np.random.default_rng(seed), [], []
    for number in range(count):
        size = (81, 59) if number % 2 else (59, 81)
        image = picture(size=size, seed=[seed, number])
        for kind in (0, 7):
            side = int(random.integers(18, 26))
            x, y = (int(random.integers(0, 4)) + (length - 30) * bool(kind) for length in size)
            turn = np.linspace(0, 2 * np.pi, 24, endpoint=False)
            disc = np.stack([x + side * (1 + np.cos(turn)) / 2, y + side * (1 + np.sin(turn)) / 2], 1).ravel().tolist()
            outline = disc if kind else [x, y, x + side, y, x + side, y + side, x, y + side]
            ImageDraw.Draw(image).polygon(outline, "blue" if kind else "red")
            annotation = {"id": len(annotations), "image_id": 10 * number, "category_id": kind, "iscrowd": 0}
            annotations.append(annotation | {"bbox": [x, y, side, side], "segmentation": [outline] * masks})
        image.save(folder / f"{number}.png")
        images.append({"id": 10 * number, "file_name": f"{number}.png", "width": size[0], "height": size[1]})
    return {"images": images, "annotations": annotations, "categories": [dict(one) for one in CATEGORIES]}


def coco_layout(root, train=8, val=5, masks=True):
    (root / "annotations").mkdir(parents=True)
    for seed, (split, count) in enumerate({"train2017": train, "val2017": val}.items()):
        content = shapes(root / split, count, seed, masks)
        (root / f"annotations/instances_{split}.json").write_text(json.dumps(content))
        (root / f"annotations/captions_{split}.json").write_text(json.dumps(content))
    return root
