"""Reading each mask once, to learn its size and its values, and whether it is blurred."""

import os
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import Image

from data_prep.images import UnreadableImageError
from data_prep.mask_files import MOST_CLASSES, UNLABELLED, codes_of, open_mask

MOST_THREADS = 8
FILES_AT_ONCE = 64
SMALL_VALUES = 64  # blurring leaves values from all of the grey range, and not only these
FEWEST_IN_A_BLUR = 3
LARGE_SHARE = 0.1


@dataclass
class Scan:
    """One mask. A code is a pixel's value, its palette index, or its colour as 0xRRGGBB."""

    mode: str = ""  # Pillow's
    size: tuple[int, int] = (0, 0)
    crc32: int = 0
    counts: dict[int, int] = field(default_factory=dict)  # the pixels of each code
    palette: dict[int, int] = field(default_factory=dict)  # the colour of each code
    thin: list[int] = field(default_factory=list)  # the codes that occur only in lines and specks
    problem: str | None = None

    def colour_of(self, code: int) -> int:
        if self.mode == "RGB":
            return code
        if self.mode == "P":
            return self.palette[code]
        return 0xFFFFFF * code if self.mode == "1" else 0x010101 * code

    def is_blurred(self, listed: set[int]) -> bool:
        """Tell whether most codes lie only along the edges of a few others. Codes in a class list are meant."""
        if all(code < SMALL_VALUES or code == UNLABELLED for code in self.counts):
            return False
        stray = len(set(self.thin) - listed)
        solid = len(self.counts) - len(self.thin)
        return stray >= FEWEST_IN_A_BLUR and stray > solid > 0


def always_thin(scans: list[Scan]) -> set[int]:
    """Find the codes that are solid in no mask."""
    thin = {code for scan in scans for code in scan.thin}
    return thin.difference(*(scan.counts.keys() - set(scan.thin) for scan in scans))


def scan_all(paths: list[str]) -> Iterator[Scan]:
    """Scan in threads, a few files ahead of the caller, so that a caller who refuses the source need not wait."""
    with ThreadPoolExecutor(min(MOST_THREADS, os.cpu_count() or 1)) as threads:
        for start in range(0, len(paths), FILES_AT_ONCE):
            yield from threads.map(scan, paths[start : start + FILES_AT_ONCE])


def scan(path: str) -> Scan:
    if not os.path.isfile(path):
        return Scan(problem="no such file")
    try:
        data = Path(path).read_bytes()
        mask = open_mask(data)
        counts = _counts(mask)
    except OSError as error:
        return Scan(problem=error.strerror or str(error))
    except UnreadableImageError as error:
        return Scan(problem=str(error))
    found = Scan(mask.mode, mask.size, zlib.crc32(data), counts)
    if mask.mode == "P":
        bands = bytes(mask.getpalette("RGB") or []).ljust(3 * 256, b"\0")
        found.palette = {code: int.from_bytes(bands[3 * code : 3 * code + 3]) for code in counts}
    if len(counts) > 2:
        found.thin = _thin_codes(codes_of(mask), counts)
    return found


def _counts(mask: Image.Image) -> dict[int, int]:
    if mask.mode in ("L", "P"):
        return {code: count for code, count in enumerate(mask.histogram()) if count}
    if mask.mode == "RGB":
        colours: list = mask.getcolors(MOST_CLASSES + 1) or []
        counts = {int.from_bytes(bytes(colour)): count for count, colour in colours}
    else:
        codes, pixels = np.unique(codes_of(mask), return_counts=True)
        counts = dict(zip(codes.tolist(), pixels.tolist(), strict=True))
    if not 0 < len(counts) <= MOST_CLASSES + 1:
        raise UnreadableImageError(
            f"it has more than {MOST_CLASSES} values, the most classes that a set can have; it may be blurred by JPEG "
            "or by resizing"
        )
    return dict(sorted(counts.items()))


def _thin_codes(codes: np.ndarray, counts: dict[int, int]) -> list[int]:
    """List the codes that fill no square of 3 x 3 pixels, and cover little of the mask."""
    even_rows = (codes[:, :-2] == codes[:, 1:-1]) & (codes[:, 1:-1] == codes[:, 2:])
    middle = codes[:, 1:-1]
    even_columns = (middle[:-2] == middle[1:-1]) & (middle[1:-1] == middle[2:])
    filled = even_rows[:-2] & even_rows[1:-1] & even_rows[2:] & even_columns
    filled[:, 1:] &= ~filled[:, :-1].copy()  # the first square of each run is enough, and leaves less to sort
    solid = set(np.unique(middle[1:-1][filled]).tolist())
    return [code for code, count in counts.items() if code not in solid and count < LARGE_SHARE * codes.size]
