"""Each pixel's class, and how sure the model is of it."""

from typing import NamedTuple

import numpy as np
from torch import Tensor, nn

from couplformer.errors import NotFiniteError
from couplformer.preprocessing import Picture, Preprocessing, size_of
from couplformer.tasks.segmentation import tiles


class PixelMap(NamedTuple):
    """Both arrays are (height, width)."""

    labels: np.ndarray  # class numbers
    confidence: np.ndarray  # the probability of that class

    @classmethod
    def empty(cls, width: int, height: int) -> "PixelMap":
        return cls(np.empty((height, width), np.uint8), np.empty((height, width), np.float16))

    def fill(self, rows: slice, columns: slice, logits: Tensor) -> None:
        """Take a piece's answers from its (classes, rows, columns) logits."""
        largest, numbers = logits.max(0)  # `argmax` is far slower on this axis
        self.labels[rows, columns] = numbers.byte().cpu().numpy()
        self.confidence[rows, columns] = (logits - largest).exp_().sum(0).reciprocal_().half().cpu().numpy()


def segment(
    model: nn.Module, preprocessing: Preprocessing, picture: Picture, tile: int, size: tuple[int, int] | None = None
) -> PixelMap:
    """Answer at the picture's own size, or at another width and height."""
    size = size or size_of(picture)
    answer = PixelMap.empty(*size)
    for rows, columns, logits in tiles.pieces(model, preprocessing, preprocessing.frame(picture), size, tile):
        if not logits.amax(0).isfinite().all():
            raise NotFiniteError
        answer.fill(rows, columns, logits)
    return answer
