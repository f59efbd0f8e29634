"""Taking `val` from the training images.

| draw | rule |
|---|---|
| `content` | an image's bytes decide its side, or its group's name, so adding or renaming files moves none |
| `stratified` | the same share of every class, by a seeded shuffle of the whole list; version 0.1.0 had only this |
"""

import hashlib
from collections.abc import Sequence
from typing import Literal

import numpy as np

Draw = Literal["content", "stratified"]
CONTENT: Draw = "content"
STRATIFIED: Draw = "stratified"
USUAL_HOLDOUT = 0.1


def content_ids(sizes: np.ndarray, checksums: np.ndarray) -> np.ndarray:
    """Name each image by the length and the CRC-32 of its bytes, which every index has."""
    return sizes.astype(np.uint64) << np.uint64(32) | checksums.astype(np.uint64)


def exact_ids(ids: np.ndarray, adler32: np.ndarray) -> np.ndarray:
    """Mix a second checksum into `content_ids`, which among a million PNGs would agree thousands of times by chance."""
    return ids ^ (adler32.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15))


def held_by_content(
    ids: np.ndarray, labels: np.ndarray, groups: Sequence[str | None], fraction: float, seed: int
) -> np.ndarray:
    """Return a mask that is true for about `fraction` of the images. Identical ones and groups stay together."""
    keys = [group.encode(errors="replace") if group else int(one) for one, group in zip(ids, groups, strict=True)]
    lots = np.array([_lot(key, seed) for key in keys])
    unit_of = linked(ids, numbered(groups))
    # A copy can tie two groups together. They then go to train unless both belong in val: in that direction, no image
    # that was trained on is ever scored.
    units_lot = np.zeros(unit_of.max() + 1)
    np.maximum.at(units_lot, unit_of, lots)
    lots = units_lot[unit_of]
    held = lots < fraction
    if np.isin(labels[held], labels[~held]).any():
        return held
    # A handful of images or groups may leave no class on both sides. Then one is held out, if one can be spared.
    classes = len(np.unique(labels))
    spare = (lots == lot for lot in np.unique(lots))
    return next((one for one in spare if len(np.unique(labels[~one])) == classes), np.zeros_like(held))


def _lot(key: bytes | int, seed: int) -> float:
    """Draw a number from 0 to 1 that depends on nothing else."""
    return int.from_bytes(hashlib.blake2b(repr((seed, key)).encode(), digest_size=8).digest()) / 2**64


def linked(*marks: np.ndarray) -> np.ndarray:
    """Number the sets of images that share a value in any of the arrays, directly or through other images."""
    pairs = []
    for mark in marks:
        _, first, place = np.unique(mark, return_index=True, return_inverse=True)
        pairs.append(np.stack([np.arange(len(mark)), first[place]]))
    return connected(len(marks[0]), np.concatenate(pairs, axis=1))


def connected(count: int, pairs: np.ndarray) -> np.ndarray:
    """Number the sets that the columns of `pairs` tie together."""
    from scipy.sparse import coo_array, csgraph

    graph = coo_array((np.ones(pairs.shape[1], dtype=bool), tuple(pairs)), shape=(count, count))
    return csgraph.connected_components(graph, directed=False)[1].astype(np.int64)


def numbered(groups: Sequence[str | None]) -> np.ndarray:
    """Give the images of each named group one number, and every other image its own."""
    first: dict[str, int] = {}
    return np.array([first.setdefault(group, row) if group else row for row, group in enumerate(groups)], dtype=int)


def one_sided_classes(labels: np.ndarray, held: np.ndarray, classes: Sequence[str]) -> str | None:
    """Word a warning of the classes that a draw by content has left on one side only."""
    in_train, in_val = (set(np.unique(labels[side]).tolist()) for side in (~held, held))
    parts = [
        f"{len(lacking)} class(es) have no image in {side}, such as {classes[min(lacking)]!r}"
        for side, lacking in (("train", in_val - in_train), ("val", in_train - in_val))
        if lacking
    ]
    if not parts or not held.any():
        return None
    return (
        f"{'; '.join(parts)}. Add images, or hold out the same share of each class with data.draw=stratified "
        "(for prepare, --draw stratified); that draw changes whenever the files do"
    )


def choose_holdout(labels: np.ndarray, groups: Sequence[str | None], fraction: float, seed: int) -> np.ndarray:
    """Return a mask that is true for about `fraction` of each class.

    The samples of one group stay together, and no class is taken whole.
    """
    units: dict[str | int, list[int]] = {}
    for sample, group in enumerate(groups):
        units.setdefault(group or sample, []).append(sample)
    members = list(units.values())
    label_of = labels.tolist()
    totals = np.bincount(labels).tolist()
    wanted = [max(1, round(total * fraction)) if fraction else 0 for total in totals]
    taken = [0] * len(totals)
    held = np.zeros(len(labels), dtype=bool)

    def try_to_take(unit: list[int], only_if_closer: bool) -> None:
        counts: dict[int, int] = {}
        for sample in unit:
            counts[label_of[sample]] = counts.get(label_of[sample], 0) + 1
        if any(taken[label] + count >= totals[label] for label, count in counts.items()):
            return
        if only_if_closer:
            gain = sum(abs(wanted[c] - taken[c]) - abs(wanted[c] - taken[c] - count) for c, count in counts.items())
            is_wanted = gain > 0
        else:
            is_wanted = any(wanted[label] and not taken[label] for label in counts)
        if is_wanted:
            held[unit] = True
            for label, count in counts.items():
                taken[label] += count

    shuffled = [members[number] for number in np.random.default_rng(seed).permutation(len(members))]
    for unit in shuffled:
        try_to_take(unit, only_if_closer=True)
    if not all(taken):  # a class whose groups are all too large still gets its smallest one
        for unit in sorted(shuffled, key=len):
            try_to_take(unit, only_if_closer=False)
    return held
