"""The scale, the crops and the tiles of a detector, from the sizes of the objects that it is to learn."""

import logging
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from couplformer.tiling import GRID
from data_prep.dataset import Samples
from data_prep.reader import ShardReader
from pipelines.runtime.config.recipe import Recipe

log = logging.getLogger(__name__)

USUAL_SIZE = (800, 1333)
READ_LABELS = 1000
# Sides of small objects, in the pixels that the model sees
LOST_SIDE = 8
LEAST_SIDE = 12
GOOD_SIDE = 20  # a larger one costs time and gains little
MOST_ENLARGING = 4
SIDE_PER_THICKNESS = 3
# Photographs from any distance have objects of all sizes, and this share of them is longer than half of the image.
CLOSE_UP_SHARE = 0.05
OVERLAP_PER_OBJECT = 1.5  # of the longest object
LARGEST_OVERLAP = 1024
LEAST_CROP = 192
MOST_CROPS = 3  # of an image at a time
Size = tuple[int, int]


@dataclass(frozen=True)
class ObjectSizes:
    """Some training images and their objects, in the pixels of the originals."""

    images: np.ndarray  # each one's short and long side
    boxes: np.ndarray  # each object's x, y, width and height
    image_of: np.ndarray
    label_of: np.ndarray
    stored_share: float  # of a side, after `prepare --resize`

    @classmethod
    def of(cls, samples: Samples, cache: int) -> "ObjectSizes":
        rows = list(range(min(len(samples), READ_LABELS)))  # shards are shuffled as they are written
        truths = ShardReader(samples, cache).labels(rows)
        objects = [(row, one) for row in rows for one in truths[row]["objects"] if not one["crowd"]]
        return cls(
            np.sort([[truth["width"], truth["height"]] for truth in truths]),
            np.reshape([one["box"] for _, one in objects], (-1, 4)),
            np.array([row for row, _ in objects], int),
            np.array([one["label"] for _, one in objects], int),
            float(np.median(samples.width[rows] / [truth["width"] for truth in truths])),
        )

    @property
    def sides(self) -> np.ndarray:
        """A thin object, such as a scratch, is lost with its thickness, however long it is."""
        return np.minimum(np.sqrt(self.boxes[:, 2:].prod(1)), SIDE_PER_THICKNESS * self.boxes[:, 2:].min(1))

    @property
    def lengths(self) -> np.ndarray:
        return self.boxes[:, 2:].max(1)

    def fitting(self, size: Size) -> np.ndarray:
        """Return the factor by which each image is resized to fit a short and a long side."""
        return (size / self.images).min(1)

    def small_side(self, factors: np.ndarray | None = None) -> float:
        """Find the side that a tenth of the objects are below, with each class counting alike."""
        sides = self.sides if factors is None else self.sides * factors[self.image_of]
        weights = 1 / np.bincount(self.label_of)[self.label_of]
        return float(np.quantile(sides, 0.1, method="inverted_cdf", weights=weights))

    @property
    def follow_their_images(self) -> bool:
        """Tell whether an image with more pixels shows larger objects, rather than more of them."""
        if self.small_side(self.fitting(USUAL_SIZE)) < LOST_SIDE:
            return False
        short_sides = self.images[self.image_of, 0]
        has_close_ups = np.mean(self.lengths > short_sides / 2) >= CLOSE_UP_SHARE
        small, large = np.quantile(self.sides, [0.1, 0.9])
        is_steadier_as_share = np.log(self.sides / short_sides).std() < np.log(self.sides).std() - 0.1
        return bool((has_close_ups and large > 2 * small) or is_steadier_as_share)

    @property
    def good_scale(self) -> float:
        """Find the least scale at which the small objects are seen well, and a usual image still fills a crop."""
        small = self.small_side()
        enough = max(GOOD_SIDE / small, LEAST_CROP / np.median(self.images[:, 0]))
        scale = np.clip(self.stored_share, LEAST_SIDE / small, enough)
        whole_in_a_tile = LARGEST_OVERLAP / OVERLAP_PER_OBJECT / self.lengths.max()
        return float(f"{min(scale, MOST_ENLARGING, max(whole_in_a_tile, LOST_SIDE / small)):.2g}")

    def are_lost_at(self, scale: float) -> bool:
        return scale * self.small_side() < LOST_SIDE and scale < self.good_scale

    def overlap_at(self, scale: float) -> int:
        """Return the overlap of tiles at which no seam cuts an object."""
        return _on_grid(OVERLAP_PER_OBJECT * scale * self.lengths.max())


def suits(recipe: Recipe, size: Size, objects: ObjectSizes) -> bool:
    """Tell whether the recipe's scale keeps the small objects, and its tiles the long ones."""
    settings = recipe.detection
    if isinstance(settings.scale, str):
        return objects.follow_their_images or objects.small_side(objects.fitting(size)) >= LOST_SIDE
    is_cut = settings.overlap is not None and settings.overlap < objects.overlap_at(settings.scale) - GRID
    return not (is_cut or objects.are_lost_at(settings.scale))


def scale_keys(recipe: Recipe, size: Size | None, objects: ObjectSizes) -> dict[str, Any]:
    """Choose what the recipe leaves open. `size` is its short and long side, unless that is open too."""
    settings = recipe.detection
    scale = settings.scale
    if scale == "auto":
        scale = "fit" if objects.follow_their_images else _scale(size, objects)
    if isinstance(scale, str):
        return {"detection.scale": scale, "data.image_size": size or _size_to_fit(objects)}

    if settings.scale != "auto" and objects.are_lost_at(scale):
        log.warning("detection.scale=%g loses the small objects; they need %g", scale, objects.good_scale)
    seen = np.median(objects.images, 0) * scale
    if size is None:
        crop = max(LEAST_CROP, min(LARGEST_OVERLAP, 3 * scale * np.quantile(objects.lengths, 0.95)))
        size = _on_grid(min(crop, seen[0])), _on_grid(min(crop, seen[1]))
    wanted = objects.overlap_at(scale)
    overlap = settings.overlap or min(LARGEST_OVERLAP, wanted)
    if overlap < wanted - GRID:
        log.warning("A seam between tiles may cut the longest objects; they need detection.overlap=%d", wanted)
    # R-CNN's proposals are counted for what it trains on. The other head has none, and wastes less on larger tiles.
    tile = max(size[1] * (2 if settings.head == "centres" else 1), _on_grid(min(3 * overlap, 2 * LARGEST_OVERLAP)))
    return {
        "detection.scale": scale,
        "data.image_size": size,
        "detection.overlap": overlap,
        "detection.tile": settings.tile or tile,
        # Decoding a large image takes as long as learning from a crop of it.
        "detection.crops": settings.crops or int(np.clip(seen.prod() / math.prod(size) / 8, 1, MOST_CROPS)),
    }


def _scale(size: Size | None, objects: ObjectSizes) -> float:
    """Fit a usual image to the size that was asked for, unless that would lose its small objects."""
    if size is None:
        return objects.good_scale
    fitting = float(np.median(objects.fitting(size)))
    return fitting if fitting * objects.small_side() >= LEAST_SIDE else max(fitting, objects.good_scale)


def _size_to_fit(objects: ObjectSizes) -> Size:
    share = GOOD_SIDE / objects.small_side(objects.fitting(USUAL_SIZE))
    all_pixels = objects.stored_share / np.median(objects.fitting(USUAL_SIZE))
    share = np.clip(min(share, all_pixels), LEAST_CROP / USUAL_SIZE[0], 1)
    return round(share * USUAL_SIZE[0]), round(share * USUAL_SIZE[1])


def _on_grid(length: float) -> int:
    return max(1, math.ceil(length / GRID)) * GRID
