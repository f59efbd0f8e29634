"""From pictures and their objects to a batch. Each image keeps its own size; the task pads them on the device."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F

from couplformer.preprocessing import Picture, Preprocessing, size_of
from couplformer.tasks.detection.average_precision import Truth
from couplformer.tasks.detection.model import Objects
from couplformer.tasks.detection.training import mask_of
from couplformer.training import draws
from couplformer.training.loop import Batch

SMALLEST_SIDE = 0.01  # of a box after scaling, in pixels; below it float32 may make the box empty


@dataclass(frozen=True)
class DetectionEvaluation:
    preprocessing: Preprocessing

    def __call__(self, pictures: Iterable[Picture], truths: Sequence[Truth], positions: np.ndarray) -> Batch:
        images = [torch.from_numpy(np.array(self.preprocessing.frame(picture))) for picture in pictures]
        return {"images": images, "truth": list(truths)}


@dataclass(frozen=True)
class DetectionTraining:
    """Resizes each picture to a random short side, from `min_scale` of the usual one up to it, and may flip it."""

    preprocessing: Preprocessing
    seed: int
    min_scale: float
    flip: bool
    masks: bool

    def __call__(self, pictures: Iterable[Picture], truths: Sequence[Truth], positions: np.ndarray) -> Batch:
        scales = self.min_scale + (1 - self.min_scale) * draws.uniforms(self.seed, "scale", positions, 1)[:, 0]
        flips = (draws.uniforms(self.seed, "flip", positions, 1)[:, 0] < 0.5) & self.flip
        short, long = self.preprocessing.size
        samples = []
        for picture, truth, scale, flip in zip(pictures, truths, scales, flips, strict=True):
            framed = replace(self.preprocessing, size=(max(1, round(short * scale)), long)).frame(picture)
            sample = {"images": torch.from_numpy(np.array(framed))} | targets(truth, *size_of(framed), self.masks)
            samples.append(_mirrored(sample) if flip else sample)
        return {kind: [sample[kind] for sample in samples] for kind in samples[0]}


def targets(truth: Truth, width: int, height: int, masks: bool) -> Objects:
    """Return the objects to be found in the image at this size. Crowds are left out, as usual."""
    objects = [one for one in truth["objects"] if not one["crowd"]]
    boxes = torch.tensor([one["box"] for one in objects], dtype=torch.float32).reshape(-1, 4)
    boxes[:, 2:] += boxes[:, :2]
    boxes *= torch.tensor([width / truth["width"], height / truth["height"]] * 2)
    boxes = boxes.clamp(min=0).minimum(torch.tensor([width, height] * 2))
    kept = (boxes[:, 2:] - boxes[:, :2] >= SMALLEST_SIDE).all(1)
    found = {"boxes": boxes, "labels": torch.tensor([one["label"] + 1 for one in objects], dtype=torch.int64)}
    if masks:
        found["masks"] = torch.empty(len(objects), height, width, dtype=torch.uint8)
        for slot, one in zip(found["masks"], objects, strict=True):
            whole = torch.from_numpy(mask_of(one, truth["width"], truth["height"]))[None, None] * 255
            slot[:] = F.interpolate(whole.contiguous(), (height, width), mode="bilinear", antialias=True)[0, 0] >= 128
    return {kind: values[kept] for kind, values in found.items()}


def _mirrored(sample: Objects) -> Objects:
    left, top, right, bottom = sample["boxes"].unbind(1)
    width = sample["images"].shape[1]
    mirrored = {"images": sample["images"].flip(1), "boxes": torch.stack([width - right, top, width - left, bottom], 1)}
    if "masks" in sample:
        mirrored["masks"] = sample["masks"].flip(2)
    return sample | mirrored
