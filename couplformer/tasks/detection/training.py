"""A detector with its loss and its scores."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from pycocotools import mask as rle
from torch import Tensor, nn

from couplformer.preprocessing import Preprocessing
from couplformer.tasks.detection import average_precision, tiles
from couplformer.tasks.detection.average_precision import Found, Truth
from couplformer.tasks.detection.centres import Objects
from couplformer.training.loop import Batch
from couplformer.training.loss import Loss
from couplformer.training.world import World


class Detection:
    """A detector with its loss and its scores.

    Args:
        labels: turns the model's labels into the data's, where they differ.
        masks: whether the data has any.
    """

    def __init__(
        self,
        model: nn.Module,
        preprocessing: Preprocessing,
        labels: Mapping[int, int] | None = None,
        masks: bool = True,
    ) -> None:
        self.model = model
        self.preprocessing = preprocessing
        self.labels = labels
        self.scores_masks = masks and bool(model.has_masks)
        self.scored: list[tuple[Truth, list[Found]]] = []  # the last evaluation's images, on the first rank
        self.matches: average_precision.Matches = {}

    def loss_with_parts(self, model: nn.Module, batch: Batch) -> Loss:
        """Sum the loss over the images. Its parts are classifier and box_reg, and R-CNN has more."""
        kinds = [kind for kind in ("boxes", "labels", "masks") if kind in batch]
        targets = [{kind: batch[kind][number] for kind in kinds} for number in range(len(batch["images"]))]
        means = {name: loss.float() for name, loss in model(*self._padded(batch["images"]), targets).items()}
        total = torch.stack(list(means.values())).sum() * len(targets)
        return Loss(total, {name.removeprefix("loss_"): mean * len(targets) for name, mean in means.items()})

    def detect(self, picture: Image.Image, size: tuple[int, int] | None = None) -> list[Found]:
        """Find a picture's objects, the surest first: in its own pixels, or in those of a width and height."""
        size = size or picture.size
        tiles.warn_of_shrinking(self.preprocessing, size)
        seen = self.preprocessing.size_within(*size)
        return in_original_pixels(tiles.find(self._objects, self.preprocessing, picture, seen), seen[::-1], *size)

    def evaluate(self, batches: Iterable[Batch], world: World) -> dict[str, float]:
        """Compute pycocotools' AP, from 0 to 1, over all ranks' images. Only the first rank gets the scores."""
        mine = []
        for batch in batches:
            for picture, truth in zip(batch["images"], batch["truth"], strict=True):
                found = self.detect(picture, (truth["width"], truth["height"]))
                if (labels := self.labels) is not None:
                    found = [one | {"label": labels[one["label"]]} for one in found if one["label"] in labels]
                mine.append((truth, found))
        self.scored = [image for part in world.gather(mine) for image in part]
        scores = average_precision.score(self.scored, self.scores_masks, self.matches) if world.rank == 0 else {}
        return scores | {"count": len(self.scored)}

    @torch.no_grad()
    def _objects(self, image: Tensor) -> Objects:
        """Run on one image. The pyramid sees padding, and a score must not depend on which images share a batch."""
        device = next(self.model.parameters(), image).device
        return self.model.eval()(*self._padded([image.to(device)]))[0]

    def _padded(self, images: list[Tensor]) -> tuple[Tensor, list[tuple[int, int]]]:
        sizes = [(image.shape[0], image.shape[1]) for image in images]
        mean, std = torch.tensor([self.preprocessing.mean, self.preprocessing.std], device=images[0].device) * 255
        padded = mean.new_zeros(len(images), *map(max, zip(*sizes, strict=True)), 3)
        for slot, image in zip(padded, images, strict=True):
            slot[: image.shape[0], : image.shape[1]] = (image - mean) / std
        return padded.permute(0, 3, 1, 2), sizes


def in_original_pixels(objects: Objects, seen: tuple[int, ...], width: int, height: int) -> list[Found]:
    """Turn a detector's output for an image of size `seen` into boxes [x, y, width, height] and COCO's masks."""
    scale = torch.tensor([width / seen[1], height / seen[0]] * 2, device=objects["boxes"].device)
    corners = objects["boxes"].float() * scale
    boxes = torch.cat([corners[:, :2], corners[:, 2:] - corners[:, :2]], 1).tolist()
    found = [
        {"label": label - 1, "score": score, "box": [round(value, 2) for value in box]}
        for label, score, box in zip(objects["labels"].tolist(), objects["scores"].tolist(), boxes, strict=True)
    ]
    # torchvision cuts the masks that it trains on half a pixel below and to the right of their boxes.
    for one, mask, box in zip(found, objects.get("masks", ()), (corners + scale / 2).tolist(), strict=False):
        one["mask"] = _pasted(mask.float(), box, width, height)
    return found


def _pasted(mask: Tensor, box: list[float], width: int, height: int) -> str:
    """Paste a mask into its box, sampled at the pixels' centres. torchvision rounds the box, blurring small objects."""
    left, top = max(0, int(box[0])), max(0, int(box[1]))
    right, bottom = min(width, int(box[2]) + 1), min(height, int(box[3]) + 1)
    patch = np.zeros((0, 0), bool)
    if right > left and bottom > top and box[2] > box[0] and box[3] > box[1]:
        across = (torch.arange(left, right, device=mask.device) + 0.5 - box[0]) / (box[2] - box[0])
        down = (torch.arange(top, bottom, device=mask.device) + 0.5 - box[1]) / (box[3] - box[1])
        grid = torch.stack(torch.meshgrid(across, down, indexing="xy"), -1)[None] * 2 - 1
        patch = (F.grid_sample(mask[None], grid, align_corners=False)[0, 0] >= 0.5).cpu().numpy()
    return encoded_patch(patch, left, top, width, height)


def encoded_patch(patch: np.ndarray, left: int, top: int, width: int, height: int) -> str:
    """Give COCO's string for an image's mask that is empty but for a patch, without making the whole mask."""
    columns, rows = np.diff(patch.T, prepend=False, append=False).nonzero()
    changes, times = np.unique((left + columns) * height + top + rows, return_counts=True)
    # A run that ends at the foot of a column may go on at the top of the next.
    changes = changes[(times == 1) & (changes < width * height)]
    runs = np.diff(changes, prepend=0, append=width * height).tolist()
    return rle.frPyObjects({"size": [height, width], "counts": runs}, height, width)["counts"].decode()


def mask_of(one: Mapping[str, Any], width: int, height: int) -> np.ndarray:
    """Decode a stored or a found object's mask into a (height, width) array of 0 and 1."""
    return rle.decode(average_precision.encoded_mask(one, width, height))
