"""From pictures and their objects to a batch. Each image keeps its own size; the task pads them on the device."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torchvision.ops import box_area

from couplformer.preprocessing import Preprocessing
from couplformer.tasks.detection.average_precision import Truth
from couplformer.tasks.detection.centres import Objects
from couplformer.tasks.detection.training import mask_of
from couplformer.training import draws
from couplformer.training.loop import Batch

SMALLEST_SIDE = 0.01  # of a box after scaling, in pixels; below it float32 may make the box empty
LEAST_SHOWN = 0.25  # of a box's area, for it to count as an object of a crop
ON_OBJECTS = 0.75  # the share of crops that are placed on an object; most of a large image may be empty
Part = tuple[int, int, int, int]  # left, top, right and bottom, in the original's pixels


@dataclass(frozen=True)
class DetectionEvaluation:
    """Shrinks the pictures that go through the model in one pass. The others are resized tile by tile."""

    preprocessing: Preprocessing

    def __call__(self, pictures: Iterable[Any], truths: Sequence[Truth], positions: np.ndarray) -> Batch:
        if not self.preprocessing.scale:
            sizes = (self.preprocessing.size_within(truth["width"], truth["height"]) for truth in truths)
            pairs = zip(pictures, sizes, strict=True)
            pictures = (picture.resize(size, self.preprocessing.resampling) for picture, size in pairs)
        return {"images": list(pictures), "truth": list(truths)}


@dataclass(frozen=True)
class DetectionTraining:
    """Resizes each picture by a random share of the usual factor, and may flip it.

    A model with a scale gets `crops` crops of each picture, and any other all of it.
    """

    preprocessing: Preprocessing
    seed: int
    min_scale: float
    flip: bool
    masks: bool
    max_scale: float = 1.0
    crops: int = 1

    def __call__(self, pictures: Iterable[Any], truths: Sequence[Truth], positions: np.ndarray) -> Batch:
        shares = draws.uniforms(self.seed, "scale", positions, self.crops)
        shares = self.min_scale + (self.max_scale - self.min_scale) * shares
        flips = (draws.uniforms(self.seed, "flip", positions, self.crops) < 0.5) & self.flip
        places = draws.uniforms(self.seed, "crop", positions, 5 * self.crops).reshape(-1, self.crops, 5)
        by_picture = [
            [self._sample(picture, truth, *drawn) for drawn in zip(*own, strict=True)]
            for picture, truth, *own in zip(pictures, truths, shares, flips, places, strict=True)
        ]
        samples = [own[crop] for crop in range(self.crops) for own in by_picture]  # a batch begins with one of each
        return {kind: [sample[kind] for sample in samples] for kind in samples[0]}

    def _sample(self, picture: Image.Image, truth: Truth, share: float, flip: bool, place: np.ndarray) -> Objects:
        short, long = self.preprocessing.size
        part = None
        if self.preprocessing.scale:
            scale = share * self.preprocessing.scale
            whole = np.array([truth["width"], truth["height"]])
            largest = np.array([long, short] if whole[0] >= whole[1] else [short, long])
            taken = np.minimum(whole, np.ceil(largest / scale).astype(int))
            part = _placed(truth, taken, place)
            width, height = np.clip((taken * scale).round(), 1, largest).astype(int).tolist()
            box = tuple((np.multiply(part, picture.size * 2) / np.tile(whole, 2)).tolist())
            framed = picture.resize((width, height), self.preprocessing.resampling, box)
        else:
            framed = replace(self.preprocessing, size=(max(1, round(short * share)), long)).frame(picture)
        sample = {"images": torch.from_numpy(np.array(framed))} | targets(truth, *framed.size, self.masks, part)
        return _mirrored(sample) if flip else sample


def _placed(truth: Truth, size: np.ndarray, drawn: np.ndarray) -> Part:
    """Place a crop round a point: the centre of an object, with each class as likely as another, or any point."""
    kind, label_share, object_share, *shares = drawn
    whole = np.array([truth["width"], truth["height"]])
    point = whole * [label_share, object_share]
    if truth["objects"] and kind < ON_OBJECTS:
        labels = sorted({one["label"] for one in truth["objects"]})
        label = labels[int(label_share * len(labels))]
        boxes = [one["box"] for one in truth["objects"] if one["label"] == label]
        x, y, width, height = boxes[int(object_share * len(boxes))]
        point = np.array([x + width / 2, y + height / 2])
    left, top = np.clip(point - size * shares, 0, whole - size).astype(int).tolist()
    return left, top, left + int(size[0]), top + int(size[1])


def targets(truth: Truth, width: int, height: int, masks: bool, part: Part | None = None) -> Objects:
    """Return the objects to be found in the image, or in a part of it, at this size. Crowds are left out, as usual."""
    left, top, right, bottom = part or (0, 0, truth["width"], truth["height"])
    objects = [one for one in truth["objects"] if not one["crowd"]]
    whole = torch.tensor([one["box"] for one in objects], dtype=torch.float32).reshape(-1, 4)
    whole[:, 2:] += whole[:, :2]
    whole -= torch.tensor([left, top] * 2)
    whole *= torch.tensor([width / (right - left), height / (bottom - top)] * 2)
    boxes = whole.clamp(min=0).minimum(torch.tensor([width, height] * 2))
    kept = (boxes[:, 2:] - boxes[:, :2] >= SMALLEST_SIDE).all(1)
    if part:  # an object that is larger than the crop counts by how much of the crop it fills
        kept &= box_area(boxes) >= LEAST_SHOWN * box_area(whole).clamp(max=width * height)
    objects = list(itertools.compress(objects, kept.tolist()))
    found = {"boxes": boxes[kept], "labels": torch.tensor([one["label"] + 1 for one in objects], dtype=torch.int64)}
    if masks:
        found["masks"] = torch.empty(len(objects), height, width, dtype=torch.uint8)
        for slot, one in zip(found["masks"], objects, strict=True):
            own = torch.from_numpy(mask_of(one, truth["width"], truth["height"]))[None, None, top:bottom, left:right]
            resized = F.interpolate(own.contiguous() * 255, (height, width), mode="bilinear", antialias=True)
            slot[:] = resized[0, 0] >= 128
    return found


def _mirrored(sample: Objects) -> Objects:
    left, top, right, bottom = sample["boxes"].unbind(1)
    width = sample["images"].shape[1]
    mirrored = {"images": sample["images"].flip(1), "boxes": torch.stack([width - right, top, width - left, bottom], 1)}
    if "masks" in sample:
        mirrored["masks"] = sample["masks"].flip(2)
    return sample | mirrored
