"""Reading each mask once, to learn its size, its codes, and how much area each code fills."""

import os
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import numpy as np
from PIL import Image

from data_prep.images import UnreadableImageError
from data_prep.mask_files import MOST_CLASSES, codes_of, is_lossy, open_mask

MOST_THREADS = 8
FILES_AT_ONCE = 64
GREY = 0x010101  # a grey level times this is its colour
LEAST_COLOUR = 64  # between a colour's highest and lowest band

Given = TypeVar("Given")
Found = TypeVar("Found")


@dataclass(eq=False)
class Scan:
    """One mask.

    A *code* is what the file holds for a pixel: its value, its palette index, or its colour as 0xRRGGBB. A *key* is
    what that code stands for in all of the set's masks. `keys.py` decides it.
    """

    path: str
    mode: str = ""  # Pillow's
    size: tuple[int, int] = (0, 0)
    crc32: int = 0
    counts: dict[int, int] = field(default_factory=dict)  # the pixels of each code; empty if there are too many codes
    areas: dict[int, int] = field(default_factory=dict)  # the same, of pixels whose eight neighbours have their code
    palette: dict[int, int] = field(default_factory=dict)  # the colour of each code
    is_lossy: bool = False
    problem: str | None = None
    keys: dict[int, int] = field(default_factory=dict)  # by code
    pixels: Counter[int] = field(default_factory=Counter)  # of each key, once strays and soft edges are sorted out
    tones: list[tuple[int, int]] | None = None  # if it has soft edges, the two (colour, key) that it is read as

    def colour_of(self, code: int) -> int:
        if self.mode == "RGB":
            return code
        if self.mode == "P":
            return self.palette[code]
        return 0xFFFFFF * code if self.mode == "1" else GREY * code

    def by_key(self, of_codes: dict[int, int]) -> Counter[int]:
        """Add up `counts` or `areas` by key."""
        totals = Counter[int]()
        for code, count in of_codes.items():
            totals[self.keys[code]] += count
        return totals


def in_threads(function: Callable[[Given], Found], given: list[Given]) -> Iterator[Found]:
    """Work a few files ahead of the caller, so that a caller who refuses the source need not wait."""
    with ThreadPoolExecutor(min(MOST_THREADS, os.cpu_count() or 1)) as threads:
        for start in range(0, len(given), FILES_AT_ONCE):
            yield from threads.map(function, given[start : start + FILES_AT_ONCE])


def scan(path: str) -> Scan:
    if not os.path.isfile(path):
        return Scan(path, problem="no such file")
    try:
        data = Path(path).read_bytes()
        mask = open_mask(data)
        codes = codes_of(mask)
    except OSError as error:
        return Scan(path, problem=error.strerror or str(error))
    except UnreadableImageError as error:
        return Scan(path, problem=str(error))
    found = Scan(path, mask.mode, mask.size, zlib.crc32(data), _counts(mask, codes), _areas(codes))
    found.is_lossy = is_lossy(data)
    if found.is_lossy and mask.mode == "RGB" and found.areas:
        found.areas = _strongest_colour(mask) | found.areas
    if mask.mode == "P":
        bands = bytes(mask.getpalette("RGB") or []).ljust(3 * 256, b"\0")
        found.palette = {code: int.from_bytes(bands[3 * code : 3 * code + 3]) for code in found.counts}
    return found


def _counts(mask: Image.Image, codes: np.ndarray) -> dict[int, int]:
    if mask.mode in ("L", "P"):
        return {code: count for code, count in enumerate(mask.histogram()) if count}
    if mask.mode == "RGB":
        colours: list = mask.getcolors(MOST_CLASSES + 1) or []
        return dict(sorted((int.from_bytes(bytes(colour)), count) for count, colour in colours))
    found, pixels = np.unique(codes, return_counts=True)
    return dict(zip(found.tolist(), pixels.tolist(), strict=True)) if len(found) <= MOST_CLASSES + 1 else {}


def _strongest_colour(mask: Image.Image) -> dict[int, int]:
    """In a JPEG file, a small coloured object has no even area. Give its colour the least one."""
    pixels = np.asarray(mask).reshape(-1, 3)
    strength = np.ptp(pixels, axis=1)
    if strength.max() < LEAST_COLOUR:
        return {}
    middle = np.median(pixels[strength > 0.75 * strength.max()], axis=0)
    return {int.from_bytes(middle.astype(np.uint8).tobytes()): 1}


def _areas(codes: np.ndarray) -> dict[int, int]:
    """Count the squares of 3 x 3 pixels that each code fills. Blur, noise and strays fill next to none."""
    even_rows = (codes[:, :-2] == codes[:, 1:-1]) & (codes[:, 1:-1] == codes[:, 2:])
    middle = codes[:, 1:-1]
    even_columns = (middle[:-2] == middle[1:-1]) & (middle[1:-1] == middle[2:])
    filled = even_rows[:-2] & even_rows[1:-1] & even_rows[2:] & even_columns
    centres = middle[1:-1][filled]
    if not len(centres):
        return {}
    # Counting runs leaves far less to sort than counting pixels.
    starts = np.flatnonzero(np.append(True, centres[1:] != centres[:-1]))
    found, places = np.unique(centres[starts], return_inverse=True)
    areas = np.bincount(places, weights=np.diff(starts, append=len(centres))).astype(int)
    largest = np.argsort(-areas, kind="stable")[: MOST_CLASSES + 1]
    return dict(zip(found[largest].tolist(), areas[largest].tolist(), strict=True))
