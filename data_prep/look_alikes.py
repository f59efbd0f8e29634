"""Finding the images that show the same thing, such as a burst, a video's frames or one part under several lights.

An image's pattern marks where a small grey copy of it is brighter or darker than its surroundings, which exposure
hardly changes. Each image is compared with a bounded number of others, so the time grows as the number of images.
"""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from PIL import Image

from data_prep.holdout import connected, occurrences
from data_prep.images import Picture

SIDE = 48
SKETCH_SIDE = 16
# A row of the pattern is 48 bits in each of two planes: brighter, and darker. The sketch is the pattern, pooled.
PATTERN = np.dtype([("bits", np.uint8, (2, SIDE, SIDE // 8)), ("sketch", np.int8, SKETCH_SIDE**2)])

ALIKE = 0.5  # the least correlation of two siblings' patterns
LEVELS = 1 - (1 - ALIKE) * 0.9 ** np.arange(32)  # ever stricter limits, at which a chain of images is cut
LASTING = 4  # for so many levels, most of a real group stays in one piece
MOST = 0.8
SMALL_GROUP = 40
NEARLY_THE_SAME = 0.85

BLOCK = 1024  # the images in a block are all compared with each other
NEIGHBOURS = 6
PIVOTS_PER_IMAGE = 3
MOST_PIVOTS = 4096
AT_ONCE = 1024


def thumbnail(picture: Picture) -> np.ndarray:
    if isinstance(picture, Image.Image):
        return np.asarray(picture.convert("L").resize((SIDE, SIDE), Image.Resampling.BILINEAR, reducing_gap=3))
    grey = Image.fromarray(picture.mean(2, dtype=np.float32)).resize((SIDE, SIDE), Image.Resampling.BILINEAR)
    values = np.nan_to_num(np.asarray(grey), posinf=0, neginf=0).astype(np.float64)
    return np.rint((values - values.min()) / (np.ptp(values) or 1) * 255).astype(np.uint8)


def patterns_of(thumbnails: Sequence[np.ndarray]) -> np.ndarray:
    patterns = np.zeros(len(thumbnails), PATTERN)
    narrow, wide = _blur(0.7), _blur(2)
    pool = np.eye(SKETCH_SIDE, dtype=np.float32).repeat(SIDE // SKETCH_SIDE, axis=1)
    for start in range(0, len(thumbnails), 64):  # which fit the processor's cache
        light = np.log(np.stack(thumbnails[start : start + 64]).astype(np.float32) + 4)
        contrast = narrow @ light @ narrow.T - wide @ light @ wide.T
        usual = np.median(np.abs(contrast[:, ::2, ::2]), axis=(1, 2), keepdims=True)
        least = np.maximum(usual / 2, 0.002)  # a flat area is neither
        brighter, darker = contrast > least, contrast < -least
        some = patterns[start : start + 64]
        some["bits"] = np.packbits(np.stack([brighter, darker], axis=1), axis=-1, bitorder="little")
        some["sketch"] = (pool @ (brighter.astype(np.float32) - darker) @ pool.T).reshape(len(some), -1)
    return patterns


def _blur(sigma: float) -> np.ndarray:
    weights = np.exp(-0.5 * (np.subtract.outer(np.arange(SIDE), np.arange(SIDE)) / sigma) ** 2)
    return (weights / weights.sum(1, keepdims=True)).astype(np.float32)


def find(patterns: np.ndarray, labels: np.ndarray, by_name: np.ndarray) -> np.ndarray:
    """Number the groups of look-alikes. `by_name` lists the images to compare, in the order of their names."""
    if not len(by_name):
        return np.arange(len(patterns))
    found = [_likely_pairs(patterns, block) for block in _blocks(patterns, by_name)]
    codes = np.unique(np.concatenate([pairs.min(0) * len(patterns) + pairs.max(0) for pairs in found]))
    pairs = np.stack(np.divmod(codes, len(patterns)))
    correlations = np.zeros(len(codes))
    for start in range(0, len(codes), AT_ONCE):
        these, those = patterns["bits"][pairs[:, start : start + AT_ONCE]]
        correlations[start : start + AT_ONCE] = _correlations(these, those)
    return _groups(np.unique(labels, return_inverse=True)[1], pairs, correlations)


def _blocks(patterns: np.ndarray, by_name: np.ndarray) -> Iterator[np.ndarray]:
    """Yield blocks of images that are neighbours by name, and then of those that resemble one randomly chosen image."""
    count = len(by_name)
    if count <= 4 * BLOCK:
        yield by_name
        return
    yield from np.array_split(by_name, -(-count // BLOCK))
    chosen = np.random.default_rng(0).choice(by_name, min(MOST_PIVOTS, 8 * count // BLOCK), replace=False)
    pivots = _sketches(patterns, chosen)
    parts = np.array_split(by_name, count // AT_ONCE)
    nearest = np.concatenate([_best(_sketches(patterns, part) @ pivots.T, PIVOTS_PER_IMAGE)[0] for part in parts])
    members = by_name[np.argsort(nearest, axis=None, kind="stable") // PIVOTS_PER_IMAGE]
    for bucket in np.split(members, np.cumsum(np.bincount(nearest.ravel()))[:-1]):
        if len(bucket):
            yield from np.array_split(bucket, -(-len(bucket) // (2 * BLOCK)))


def _sketches(patterns: np.ndarray, rows: np.ndarray) -> np.ndarray:
    sketches = patterns["sketch"][rows].astype(np.float32)
    return sketches / np.linalg.norm(sketches, axis=1, keepdims=True).clip(min=1)


def _best(scores: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Find the columns and the values of each row's highest scores, which it overwrites."""
    rows = np.arange(len(scores))
    columns, values = [], []
    for _ in range(count):  # several times as fast as `argpartition`
        columns.append(scores.argmax(1))
        values.append(scores[rows, columns[-1]])
        scores[rows, columns[-1]] = -2
    return np.stack(columns, axis=1), np.stack(values, axis=1)


def _likely_pairs(patterns: np.ndarray, block: np.ndarray) -> np.ndarray:
    sketches = _sketches(patterns, block)
    scores = sketches @ sketches.T
    np.fill_diagonal(scores, -2)
    columns, values = _best(scores, NEIGHBOURS)
    rows, places = np.nonzero(values > 0.8 * ALIKE)
    return np.stack([block[rows], block[columns[rows, places]]]).astype(np.int64)


def _correlations(these: np.ndarray, those: np.ndarray) -> np.ndarray:
    """Correlate pairs of patterns, at the best of the shifts by up to one pixel."""
    these, those = (np.pad(bits, [(0, 0), (0, 0), (1, 1), (0, 2)]).view("<u8")[..., 0] for bits in (these, those))

    def count(bits: np.ndarray) -> np.ndarray:
        return np.bitwise_count(bits).sum((1, 2), dtype=np.int32)

    best = np.zeros(len(these))
    for down, moved in itertools.product(range(3), (those, those << 1, those >> 1)):
        here, there = these[..., 1:-1], moved[..., down : down + SIDE]
        best = np.maximum(best, count(here & there) - count(here & there[:, ::-1]))
    return best / np.sqrt(count(these) * count(those)).clip(min=1)


def _groups(labels: np.ndarray, pairs: np.ndarray, correlations: np.ndarray) -> np.ndarray:
    """Join the images that correlate, but not those that merely look alike, as all trousers do.

    Those form large chains, which crumble as the limit rises or hold most of a class. Of such a chain, only the pieces
    that last are groups.
    """
    count = len(labels)
    class_sizes = occurrences(labels)
    pieces = [connected(count, pairs[:, correlations > level]) for level in LEVELS]
    groups = np.arange(count) - count  # below 0 while an image is alone
    for step, (piece, later) in enumerate(zip(pieces, pieces[LASTING:], strict=False)):
        sizes = np.bincount(piece)[piece]
        lasts = _largest(piece, occurrences(later)) >= MOST * sizes
        of_its_class = occurrences(piece * (labels.max() + 1) + labels)
        is_a_class = _largest(piece, of_its_class > MOST * class_sizes) > 0
        is_a_class &= (sizes > SMALL_GROUP) & (LEVELS[step] < NEARLY_THE_SAME)
        is_group = (lasts & ~is_a_class) | ((step == 0) & (sizes <= SMALL_GROUP))
        groups = np.where((groups < 0) & is_group, step * count + piece, groups)
    return np.unique(groups, return_inverse=True)[1]


def _largest(piece: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Give each image the largest value in its piece."""
    largest = np.zeros(len(piece), dtype=int)
    np.maximum.at(largest, piece, values.astype(int))
    return largest[piece]
