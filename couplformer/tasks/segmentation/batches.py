"""From pictures and their masks to a batch. A mask is only ever indexed, so it never gains a value."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image

from couplformer.preprocessing import Fill, Picture, Preprocessing, part_of, size_of
from couplformer.tasks.segmentation.masks import IGNORED
from couplformer.training import draws
from couplformer.training.augmentation import flipped, make_policies, stack_with_policies
from couplformer.training.loop import Batch
from couplformer_settings.training import AugmentSettings

ATTEMPTS = 10
MOST_OF_ONE_CLASS = 0.75  # a crop with more is drawn again, as for Swin's results on ADE20K
FILTER_REACH = 2  # of bicubic resampling, in pixels of the smaller picture


@dataclass(frozen=True)
class SegmentationEvaluation:
    """Each image keeps its own size. `labels` maps the masks' values to the model's classes."""

    preprocessing: Preprocessing
    labels: np.ndarray

    def __call__(self, pictures: Iterable[Picture], masks: Sequence[np.ndarray], positions: np.ndarray) -> Batch:
        return {
            "images": [self.preprocessing.frame(picture) for picture in pictures],
            "masks": [torch.from_numpy(self.labels[mask]) for mask in masks],
        }


@dataclass(frozen=True)
class _Window:
    """Along one axis: the part of a rescaled picture that a crop takes."""

    length: int  # of the rescaled picture
    start: int
    stop: int

    @classmethod
    def drawn(cls, length: int, crop: int, share: float) -> "_Window":
        start = int(share * (max(0, length - crop) + 1))
        return cls(length, start, min(length, start + crop))

    def nearest(self, full_length: int) -> np.ndarray:
        """Find the original pixel under the centre of each of the crop's."""
        return (2 * np.arange(self.start, self.stop) + 1) * full_length // (2 * self.length)

    def edges(self, full_length: int) -> tuple[int, int, float, float]:
        """Return the original pixels that resampling reads, and the crop's edges within those."""
        step = full_length / self.length
        reach = int(FILTER_REACH * max(1, step)) + 1
        first = max(0, int(self.start * step) - reach)
        stop = min(full_length, int(self.stop * step) + 1 + reach)
        return first, stop, self.start * step - first, min(self.stop * step, stop) - first


class SegmentationTraining:
    """Rescales each picture at random, takes a crop, pads it if it is too small, and may flip and jitter it."""

    def __init__(
        self,
        preprocessing: Preprocessing,
        labels: np.ndarray,
        settings: AugmentSettings,
        scales: tuple[float, float],
        seed: int,
    ) -> None:
        self.preprocessing = preprocessing
        self.labels = labels
        self.flip = settings.flip
        self.policies = make_policies(AugmentSettings(color_jitter=settings.color_jitter), preprocessing)
        self.scales = scales
        self.seed = seed

    def __call__(self, pictures: Iterable[Picture], masks: Sequence[np.ndarray], positions: np.ndarray) -> Batch:
        least, most = self.scales
        scales = least + (most - least) * draws.uniforms(self.seed, "scale", positions, 1)[:, 0]
        places = draws.uniforms(self.seed, "crop", positions, 2 * ATTEMPTS).reshape(-1, ATTEMPTS, 2)
        flips = (draws.uniforms(self.seed, "flip", positions, 1)[:, 0] < 0.5) & self.flip
        crops = []
        targets = np.full((len(positions), *self.preprocessing.size), IGNORED, dtype=np.uint8)
        for picture, mask, scale, place, flip, target in zip(
            pictures, masks, scales, places, flips, targets, strict=True
        ):
            down, across, labels = self._chosen(
                mask, scale * self.preprocessing.scale_of(*size_of(picture)), picture, place
            )
            target[: labels.shape[0], : labels.shape[1]] = labels
            target[:] = flipped(target, flip).copy()
            crops.append(flipped(self._crop(picture, down, across), flip))
        images = stack_with_policies(crops, self.policies, self.preprocessing, self.seed, positions)
        return {"images": torch.from_numpy(images), "masks": torch.from_numpy(targets)}

    def _chosen(
        self, mask: np.ndarray, scale: float, picture: Picture, places: np.ndarray
    ) -> tuple[_Window, _Window, np.ndarray]:
        """Take the first of the drawn crops that shows more than one class, or else the last."""
        width, height = (max(1, round(side * scale)) for side in size_of(picture))
        for top, left in places:
            down = _Window.drawn(height, self.preprocessing.size[0], top)
            across = _Window.drawn(width, self.preprocessing.size[1], left)
            # The mask has the source's size, even where `prepare --resize` has shrunk the image.
            labels = self.labels[mask[np.ix_(down.nearest(mask.shape[0]), across.nearest(mask.shape[1]))]]
            counts = np.bincount(labels.ravel(), minlength=IGNORED)[:IGNORED]
            if counts.max() < MOST_OF_ONE_CLASS * counts.sum():
                break
        return down, across, labels

    def _crop(self, picture: Picture, down: _Window, across: _Window) -> Picture:
        width, height = size_of(picture)
        top, bottom, y0, y1 = down.edges(height)
        left, right, x0, x1 = across.edges(width)
        size = across.stop - across.start, down.stop - down.start

        def move(plane: Image.Image, fill: Fill) -> Image.Image:
            canvas = Image.new(plane.mode, self.preprocessing.size[::-1], fill)
            canvas.paste(plane.resize(size, self.preprocessing.resampling, (x0, y0, x1, y1)))
            return canvas

        return self.preprocessing.moved(part_of(picture, left, top, right, bottom), move)
