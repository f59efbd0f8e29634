"""Fetching the blocks of remote shards before the loaders need them. The order says exactly when that is."""

import logging
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from data_prep.dataset import Samples
from data_prep.remote_shards import RemoteShards

log = logging.getLogger(__name__)

THREADS = 16
MOST_AHEAD = 1 << 30  # bytes that one worker fetches before they are due
WORKERS_PER_NODE = 8  # assumed, to leave the others their share of a small cache
LEAST_USE = 1 / 16  # a block of which fewer samples are needed is not worth its bytes


@dataclass(frozen=True)
class Pass:
    """The rows that one worker reads in an epoch or an evaluation, and the number of the batch that each is in."""

    rows: np.ndarray
    batches: np.ndarray


@dataclass(frozen=True)
class Need:
    first: int  # the first and the last batch that read the block
    last: int
    shard: int
    block: int
    size: int
    name: str


class ReadAhead:
    """Holds a block in the cache from before its first use until its last. What finds no room is read by sample."""

    def __init__(self, samples: Samples, passes: Iterable[Pass], cache_bytes: int, workers: int) -> None:
        self.shards = RemoteShards(samples, cache_bytes)
        self.most_ahead = min(MOST_AHEAD, self.shards.cache.limit // (3 * min(workers, WORKERS_PER_NODE)))
        self.pool = ThreadPoolExecutor(THREADS)
        self.needs = self._all_needs(iter(passes))
        self.fetching: dict[Need, Future[bool]] = {}
        self.held: set[Need] = set()
        self.has_warned = False
        self.upcoming = next(self.needs, None)

    def wait_for(self, batch: int) -> None:
        """Start further fetches, and return once this batch's blocks are cached or have found no room."""
        # There may be room by now. If there is, blocks that are due later must not take it.
        refused = [need for need, fetch in self.fetching.items() if fetch.done() and not fetch.result()]
        self._start(refused + self._next_needs(batch, 0 if refused else self.most_ahead))
        due = [need for need in self.fetching if need.first <= batch]
        if left_out := {need for need in due if not self.fetching.pop(need).result()}:
            self._hold(self.held - left_out)
            self._warn()

    def done_with(self, batch: int) -> None:
        self._hold({need for need in self.held if need.last > batch})

    def close(self) -> None:
        self.shards.abandoned.set()
        self.pool.shutdown(cancel_futures=True)
        self.shards.cache.release()

    def _next_needs(self, batch: int, most_ahead: int) -> list[Need]:
        ahead = sum(need.size for need in self.fetching if need.first > batch)
        chosen = []
        while (need := self.upcoming) and (need.first <= batch or ahead + need.size <= most_ahead):
            chosen.append(need)
            if need.first > batch:
                ahead += need.size
            self.upcoming = next(self.needs, None)
        return chosen

    def _start(self, needs: list[Need]) -> None:
        self._hold(self.held.union(needs))
        for need in needs:
            self.fetching[need] = self.pool.submit(self.shards.fetch, need.shard, need.block)

    def _hold(self, needs: set[Need]) -> None:
        if needs != self.held:
            self.held = needs
            self.shards.cache.hold(need.name for need in needs)

    def _warn(self) -> None:
        cache = self.shards.cache
        if cache.limit and not self.has_warned:
            self.has_warned = True
            log.warning(
                "The cache in %s (at most %.3g GiB) has no room for all the blocks in use, so some samples cost a "
                "request each. Raise data.cache_gb, or start a run with a smaller data.shuffle_window.",
                cache.folder,
                cache.limit / 2**30,
            )

    def _all_needs(self, passes: Iterator[Pass]) -> Iterator[Need]:
        """Plan each pass in the background, during the one before it. The order of a large set takes a while."""

        def plan() -> list[Need] | None:
            one = next(passes, None)
            return None if one is None else self._needs(one)

        needs = plan()
        while needs is not None:
            following = self.pool.submit(plan)
            yield from needs
            needs = following.result()

    def _needs(self, one: Pass) -> list[Need]:
        """List a pass's blocks in the order of their first use."""
        samples = self.shards.samples
        sizes = np.array([self.shards.block_size(shard) for shard in range(len(samples.shards))])
        counts = -(-np.array([shard.size for shard in samples.shards]) // sizes)
        least_uses = LEAST_USE * np.bincount(samples.shard, minlength=len(sizes)) / counts
        most = int(counts.max())
        which, blocks = _blocks_of(samples, one.rows, sizes)
        keys = samples.shard[one.rows[which]].astype(np.int64) * most + blocks
        distinct, firsts, uses = np.unique(keys, return_index=True, return_counts=True)
        lasts = len(keys) - 1 - np.unique(keys[::-1], return_index=True)[1]
        needs = []
        for at in np.argsort(firsts).tolist():
            shard, block = divmod(int(distinct[at]), most)
            if uses[at] >= least_uses[shard] and not samples.shards[shard].location.is_local:
                first, last = one.batches[which[[firsts[at], lasts[at]]]].tolist()
                needs.append(Need(first, last, shard, block, int(sizes[shard]), self.shards.name(shard, block)))
        return needs


def _blocks_of(samples: Samples, rows: np.ndarray, block_sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """List each block that each row's image and label touch: the row's place in `rows`, and the block in its shard."""
    starts = samples.offset[rows].astype(np.int64)
    stops = starts + samples.size[rows]
    if samples.label_places is not None:  # a label is stored after its image
        stops = np.maximum(stops, samples.label_places[rows, :2].sum(1))
    sizes = block_sizes[samples.shard[rows]]
    firsts = starts // sizes
    counts = (stops - 1) // sizes - firsts + 1
    which = np.repeat(np.arange(len(rows)), counts)
    return which, firsts[which] + np.arange(len(which)) - (np.cumsum(counts) - counts)[which]
