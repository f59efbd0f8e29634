"""Choosing the mistakes that a review shows, and the part of a large image in which a small one can be seen."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from PIL import Image

T = TypeVar("T")

USUAL_PICTURES = 18
MOST_PICTURES = 60
WORST_IMAGES = 6
SURROUNDINGS = 2.0  # a close-up's side, as a multiple of its subject's
LEAST_SIDE = 64  # in the image's pixels
LEAST_MARK = 12  # the side of a drawn box, which leaves a speck inside it visible


def in_turn(groups: Sequence[Sequence[T]]) -> list[T]:
    """Take the first of each group, then the second, so that a rare class is shown. A group's stay together."""
    groups = [group for group in groups if group][:MOST_PICTURES]
    places = sorted((turn, number) for number, group in enumerate(groups) for turn in range(len(group)))
    chosen = sorted(places[: max(USUAL_PICTURES, len(groups))], key=lambda place: place[1])
    return [groups[number][turn] for turn, number in chosen]


@dataclass(frozen=True)
class View:
    """A part of an image, scaled so that its longer side is `side`. It is in the pixels of the image's labels."""

    full_size: tuple[int, int]
    left: int
    top: int
    width: int
    height: int
    side: int

    @classmethod
    def whole(cls, size: tuple[int, int], side: int) -> "View":
        return cls(size, 0, 0, *size, side)

    @classmethod
    def around(cls, box: Sequence[float], size: tuple[int, int], side: int) -> "View":
        """Centre a square on a box of x, y, width and height, and move it into the image."""
        wanted = max(LEAST_SIDE, round(SURROUNDINGS * max(box[2:])))
        width, height = min(wanted, size[0]), min(wanted, size[1])
        left = min(max(0, round(box[0] + (box[2] - width) / 2)), size[0] - width)
        top = min(max(0, round(box[1] + (box[3] - height) / 2)), size[1] - height)
        return cls(size, left, top, width, height, side)

    @property
    def scale(self) -> float:
        return self.side / max(self.width, self.height)

    def of(self, picture: Image.Image, resampling: Image.Resampling = Image.Resampling.BICUBIC) -> Image.Image:
        """Cut the view out. The picture is smaller than its labels if `prepare --resize` has shrunk it."""
        edges = self.left, self.top, self.left + self.width, self.top + self.height
        left, top, right, bottom = (
            edge * own / full for edge, own, full in zip(edges, 2 * picture.size, 2 * self.full_size, strict=True)
        )
        size = max(1, round(self.width * self.scale)), max(1, round(self.height * self.scale))
        return picture.resize(size, resampling, (left, top, right, bottom))

    def place_of(self, box: Sequence[float]) -> tuple[float, float, float, float]:
        """Turn a box into the view's pixels."""
        width, height = (max(LEAST_MARK, side * self.scale) for side in box[2:])
        x = (box[0] + box[2] / 2 - self.left) * self.scale - width / 2
        y = (box[1] + box[3] / 2 - self.top) * self.scale - height / 2
        return x, y, width, height
