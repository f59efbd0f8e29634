"""What decided an answer: hide each part of the image in turn, and see how far the answer's score falls.

This needs only the model's outputs, so it works for any backbone.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from PIL import Image
from torch import Tensor

CELLS = 8  # a side
WINDOW = 2  # cells a side that are hidden at once; a good model barely notices the loss of a single one
HOT = (255, 40, 0)
HOTTEST_OPACITY = 0.65


@dataclass(frozen=True)
class Explanation:
    label: str
    score: float
    heat: np.ndarray = field(repr=False)  # by cell, the fall in the label's log-odds when that cell is hidden
    picture: Image.Image = field(repr=False)  # what the model saw, with the heat laid over it


def heat_of(image: Tensor, log_odds: Callable[[Tensor], Tensor], batch_size: int) -> np.ndarray:
    """Give each cell of a normalised (channels, H, W) image the mean fall over the windows that hold it."""
    corners = list(itertools.product(range(CELLS - WINDOW + 1), repeat=2))
    windows = torch.zeros(len(corners), CELLS, CELLS)
    for window, (top, left) in zip(windows, corners, strict=True):
        window[top : top + WINDOW, left : left + WINDOW] = 1
    without = torch.cat([log_odds(hidden(image, part)) for part in windows.split(batch_size)])
    falls = (log_odds(image[None]) - without).cpu()
    return (torch.einsum("n,nij->ij", falls, windows) / windows.sum(0)).numpy()


def hidden(image: Tensor, cells: Tensor) -> Tensor:
    """Make a copy of the image for each (CELLS, CELLS) mask, with the marked cells in the mean colour."""
    pixels = torch.nn.functional.interpolate(cells[:, None].float(), image.shape[1:], mode="nearest-exact")
    return image * (1 - pixels.to(image.device))


def with_heat(picture: Image.Image, heat: np.ndarray) -> Image.Image:
    """Tint the cells that speak for the label. Those that speak against it stay as they are."""
    shares = heat.clip(min=0) / max(float(heat.max()), 1e-6)
    opacity = Image.fromarray(np.rint(255 * HOTTEST_OPACITY * shares).astype(np.uint8))
    tint = Image.new("RGB", picture.size, HOT)
    return Image.composite(tint, picture, opacity.resize(picture.size, Image.Resampling.BICUBIC))
