"""The order of an epoch, as a pure function of the index, the seed, the epoch and the global batch.

An order is a (steps, global batch) array of sample numbers. Workers only slice it, so it cannot depend on how many
of them there are, and any step can be entered directly.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from data_prep.errors import DataError

MAX_LANES = 64
LANE_WINDOW = 1024  # a shuffle window is shared among as many lanes as can each have this much of it

Sampler = Callable[[np.ndarray, int, np.random.Generator, int | None], np.ndarray]
"""(each sample's shard, global batch, the epoch's generator, the shuffle window) -> an order."""


def share(batch_size: int, part: int, parts: int) -> slice:
    """Return one of `parts` adjacent slices of a batch. They differ by at most a pair, and never split a pair."""
    pairs = (batch_size + 1) // 2
    return slice(2 * (pairs * part // parts), min(batch_size, 2 * (pairs * (part + 1) // parts)))


def lane_sampler(shard_of: np.ndarray, batch_size: int, random: np.random.Generator, window: int | None) -> np.ndarray:
    """Cut the shuffled shards into lanes. Each lane is shuffled within itself and feeds fixed slots of every batch.

    Adjacent slots come from adjacent lanes, so a node reads one stretch of the shards rather than all of them.
    With a `window`, a sample moves only a short way along its lane. All lanes together then draw on `window` stored
    samples at any time, so a small cache is enough to read the shards in large ranges.
    """
    steps, left_out = divmod(len(shard_of), batch_size)
    by_shard = np.argsort(random.permutation(shard_of.max() + 1)[shard_of], kind="stable")
    # Without the roll, a set with one shard would have the same lanes in every epoch.
    stream = np.roll(by_shard, random.integers(len(by_shard)))
    stream = np.delete(stream, random.choice(len(stream), left_out, replace=False))

    order = np.empty((steps, batch_size), dtype=np.int64)
    lanes = _lanes(batch_size, window)
    for slots in lanes:
        lane = stream[slots.start * steps : slots.stop * steps]
        order[:, slots] = _shuffled(lane, random, window and window / len(lanes)).reshape(steps, -1)
    return order


@dataclass(frozen=True)
class GroupedSampler:
    """The same lanes, with each step's samples from one group, such as tall or wide images, so that little is padded.

    Only the few steps where a lane runs out of one group are mixed.
    """

    group_of: np.ndarray

    def __call__(
        self, shard_of: np.ndarray, batch_size: int, random: np.random.Generator, window: int | None
    ) -> np.ndarray:
        order = lane_sampler(shard_of, batch_size, random, window)
        stretches = np.array_split(order, min(len(order), -(-order.size // window)) if window else 1)
        for steps in stretches:
            for slots in _lanes(batch_size, window):
                lane = steps[:, slots].ravel()
                steps[:, slots] = lane[np.argsort(self.group_of[lane], kind="stable")].reshape(len(steps), -1)
        return np.concatenate([random.permutation(steps) for steps in stretches])


@dataclass(frozen=True)
class BalancedSampler:
    """An epoch of the usual length in which all classes are equally frequent. A class's samples take even turns."""

    label_of: np.ndarray

    def __call__(
        self, shard_of: np.ndarray, batch_size: int, random: np.random.Generator, window: int | None
    ) -> np.ndarray:
        by_label = np.argsort(self.label_of, kind="stable")
        classes = np.split(by_label, np.flatnonzero(np.diff(self.label_of[by_label])) + 1)
        quotas = random.permutation([len(part) for part in np.array_split(by_label, len(classes))])
        drawn = [np.resize(random.permutation(rows), quota) for rows, quota in zip(classes, quotas, strict=True)]
        # Shuffled, or a lane would get one class, and so would the worker whose slots it feeds.
        chosen = random.permutation(np.concatenate(drawn))
        return chosen[lane_sampler(shard_of[chosen], batch_size, random, window)]


def _lanes(batch_size: int, window: int | None) -> list[slice]:
    # A power of two, as the number of nodes usually is, so that no lane is read by two nodes.
    most = 1 << (max(1, window // LANE_WINDOW).bit_length() - 1) if window else MAX_LANES
    lanes = min(most, (batch_size + 1) // 2)
    return [share(batch_size, lane, lanes) for lane in range(lanes)]


def _shuffled(lane: np.ndarray, random: np.random.Generator, reach: float | None) -> np.ndarray:
    """Shuffle a lane wholly, or put each sample off by a random number of places up to `reach`."""
    if reach is None or reach >= len(lane):
        return random.permutation(lane)
    return lane[np.argsort(np.arange(len(lane)) + reach * random.random(len(lane)), kind="stable")]


def steps_per_epoch(samples: int, batch_size: int) -> int:
    if samples < batch_size:
        raise DataError(f"a batch of {batch_size} is larger than the {samples} training images; lower train.batch_size")
    return samples // batch_size


def epoch_order(
    shard_of: np.ndarray,
    seed: int,
    epoch: int,
    batch_size: int,
    sampler: Sampler = lane_sampler,
    window: int | None = None,
) -> np.ndarray:
    """Return the sample numbers of one epoch, as a (steps, global batch) array."""
    steps_per_epoch(len(shard_of), batch_size)  # refuses a batch that is larger than the set
    return sampler(shard_of, batch_size, np.random.default_rng([seed, epoch]), window)


def evaluation_batches(samples: int, batch_size: int, rank: int, ranks: int) -> list[range]:
    """Return this rank's batches. Over all ranks each sample appears exactly once, so a rank may have none."""
    start = samples * rank // ranks
    stop = samples * (rank + 1) // ranks
    return [range(first, min(stop, first + batch_size)) for first in range(start, stop, batch_size)]


def sortedness(labels: np.ndarray) -> float:
    """Measure how often neighbours share their class: about 0 for shuffled samples, and 1 class by class."""
    by_chance = np.square(np.bincount(labels) / len(labels)).sum()
    return float(((labels[1:] == labels[:-1]).mean() - by_chance) / (1 - by_chance)) if by_chance < 1 else 0.0
