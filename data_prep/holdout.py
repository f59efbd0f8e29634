"""Taking `val` from the training images.

| draw | rule |
|---|---|
| `siblings` | as `content`, and look-alikes take the side of their group's first image |
| `content` | an image's bytes decide its side, or its group's name, so adding or renaming files moves none |
| `stratified` | the same share of every class, by a seeded shuffle of the whole list; version 0.1.0 had only this |
"""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa

from data_prep.errors import DataError
from data_prep.index import exact_ids, stored_ids

Draw = Literal["siblings", "content", "stratified"]
SIBLINGS: Draw = "siblings"
CONTENT: Draw = "content"
STRATIFIED: Draw = "stratified"
USUAL_HOLDOUT = 0.1
USUAL_FOLDS = 5


class Fold(NamedTuple):
    number: int  # from 1
    folds: int


Holdout = float | Literal["auto"] | Fold | None


def groups_in(index: pa.Table) -> np.ndarray:
    """Number the groups of siblings: the images that the source groups, copies, and look-alikes."""
    ids = exact_ids(stored_ids(index), index["adler32"].to_numpy())
    return linked(ids, numbered(index["group"].to_pylist()), _look_alikes(index))


def _look_alikes(index: pa.Table) -> np.ndarray:
    numbers = index["look_alikes"].to_numpy()
    return np.where(numbers > 0, -numbers, np.arange(len(index)))


def held_in(index: pa.Table, draw: Draw, fraction: float, seed: int, ids: np.ndarray) -> np.ndarray:
    """Return a mask of the rows that a draw holds out. `ids` name their bytes."""
    labels, groups = index["label"].to_numpy(), index["group"].to_pylist()
    if draw == STRATIFIED or not len(index):
        return choose_holdout(labels, groups, fraction, seed)
    lots = index["lot"].to_numpy()
    if draw == SIBLINGS and lots.any():
        names = [None if lot else group for lot, group in zip(lots, groups, strict=True)]
        held = held_by_content(np.where(lots > 0, lots, ids), labels, names, fraction, seed, groups_in(index))
        if held.any():  # if not, each class is one group; the score then says that it rests on siblings
            return held
    return held_by_content(ids, labels, groups, fraction, seed)


def held_in_fold(index: pa.Table, fold: Fold, seed: int) -> np.ndarray:
    """Return a mask of one fold's rows."""
    labels, groups = index["label"].to_numpy(), groups_in(index)
    count = len(np.unique(groups))
    if fold.folds > min(count, occurrences(labels).max(initial=0)):
        raise DataError(f"{len(index)} images in {count} groups of siblings are too few for {fold.folds} folds")
    return _in_folds(labels, groups, fold.folds, seed) == fold.number - 1


def fitting_folds(labels: np.ndarray, groups: np.ndarray, seed: int) -> np.ndarray:
    """Give each image a fold, from 0. There are `USUAL_FOLDS`, or as many as the largest class has groups.

    A class's only group gets -1, since a model that is fitted without it would not know the class. If that leaves
    one class, all get -1: a model that always names it would score best.
    """
    label, group = np.unique([labels, groups], axis=1)
    is_spare = ~np.isin(group, group[occurrences(label) == 1])
    count = min(USUAL_FOLDS, int(occurrences(label[is_spare]).max(initial=0)))
    folds = np.full(len(labels), -1)
    if count > 1 and len(np.unique(label[is_spare])) > 1:
        rows = np.isin(groups, group[is_spare])
        folds[rows] = _in_folds(labels[rows], groups[rows], count, seed)
    return folds


def _in_folds(labels: np.ndarray, groups: np.ndarray, folds: int, seed: int) -> np.ndarray:
    """Give each image a fold. Each group is in one fold, and each class is spread as evenly as it can be."""
    _, first, place, sizes = np.unique(groups, return_index=True, return_inverse=True, return_counts=True)
    # The largest groups go first, each to the fold that has the least of its class, and of those to the smallest.
    lots = np.array([_lot(group, seed) for group in range(len(sizes))])
    of_class: dict[int, list[int]] = defaultdict(lambda: [0] * folds)
    totals = [0] * folds
    fold_of = np.empty(len(sizes), dtype=int)
    for group in np.lexsort((lots, -sizes)):
        counts = of_class[labels[first[group]]]
        fold_of[group] = chosen = min(zip(counts, totals, range(folds), strict=True))[2]
        counts[chosen] += sizes[group]
        totals[chosen] += sizes[group]
    return fold_of[place]


def held_by_content(
    ids: np.ndarray, labels: np.ndarray, groups: Sequence[str | None], fraction: float, seed: int, *ties: np.ndarray
) -> np.ndarray:
    """Return a mask that is true for about `fraction` of the images. Copies, groups and `ties` stay together."""
    keys = [group.encode(errors="replace") if group else int(one) for one, group in zip(ids, groups, strict=True)]
    lots = np.array([_lot(key, seed) for key in keys])
    unit_of = linked(ids, numbered(groups), *ties)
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


def occurrences(values: np.ndarray) -> np.ndarray:
    """Count for each value how often it occurs."""
    _, place, counts = np.unique(values, return_inverse=True, return_counts=True)
    return counts[place]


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
        f"{'; '.join(parts)}. Add images, cross-validate with `sweep RECIPE folds=5`, or hold out the same share of "
        "each class with data.draw=stratified (for prepare, --draw stratified), which parts look-alikes and changes "
        "whenever the files do"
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
