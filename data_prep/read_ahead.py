"""Fetching the blocks of remote shards before the loaders need them. The order says exactly when that is."""

import logging
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from data_prep.dataset import Samples
from data_prep.order import LANE_WINDOW, sortedness
from data_prep.remote_shards import Pieces, RemoteShards

log = logging.getLogger(__name__)

THREADS = 16
MOST_AHEAD = 1 << 30  # bytes that one worker fetches before they are due
MOST_IN_MEMORY = 256 << 20  # bytes of the blocks that find no room in the cache, for each worker
WORKERS_PER_NODE = 8  # assumed, to leave the others their share of a small cache
LEAST_USE = 1 / 16  # a block of which fewer samples are needed is not worth its bytes
LEAST_WINDOW = 64
MOST_SORTED = 0.25  # beyond it, a window would hold only a few classes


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


def fitting_window(samples: Samples, cache_bytes: int) -> int | None:
    """Choose a shuffle window whose blocks all find room, or None if the samples need none or are sorted by class."""
    shards = RemoteShards(samples, cache_bytes)
    remote = [number for number, shard in enumerate(samples.shards) if not shard.location.is_local]
    total = sum(samples.shards[number].size for number in remote)
    if not remote or total <= max(shards.cache.limit, MOST_IN_MEMORY) or sortedness(samples.label) > MOST_SORTED:
        return None
    # Each lane is partway through a block at both of its ends. Half of the room is left for reading ahead.
    for_a_sample = total / len(samples) + 2 * max(map(shards.block_size, remote)) / LANE_WINDOW
    window = max(LEAST_WINDOW, int((shards.cache.limit + MOST_IN_MEMORY) / 2 / for_a_sample))
    return 1 << (window.bit_length() - 1)  # so that a little more free space does not give another order


class ReadAhead:
    """Holds a block from before its first use until its last: in the cache, or else in memory.

    What finds no room in either is read by sample.
    """

    def __init__(self, samples: Samples, passes: Iterable[Pass], cache_bytes: int, workers: int) -> None:
        self.shards = RemoteShards(samples, cache_bytes)
        own_room = self.shards.cache.limit // min(workers, WORKERS_PER_NODE) + MOST_IN_MEMORY
        self.most_ahead = min(MOST_AHEAD, own_room // 3)
        self.in_memory: dict[Need, bytes] = {}
        self.memory_lock = threading.Lock()
        self.passes: deque[Pass] = deque()
        self.pool = ThreadPoolExecutor(THREADS)
        self.needs = self._all_needs(iter(passes))
        self.fetching: dict[Need, Future[bool]] = {}
        self.held: set[Need] = set()
        self.has_warned = False
        self.upcoming = next(self.needs, None)

    def wait_for(self, batch: int) -> Pieces:
        """Start further fetches, and wait for this batch's. Return its bytes if some are only in this process."""
        # There may be room by now. If there is, blocks that are due later must not take it.
        refused = [need for need, fetch in self.fetching.items() if fetch.done() and not fetch.result()]
        self._start(refused + self._next_needs(batch, 0 if refused else self.most_ahead))
        due = [need for need in self.fetching if need.first <= batch]
        if left_out := {need for need in due if not self.fetching.pop(need).result()}:
            self._hold(self.held - left_out)
            self._warn()
        return self._hand_over(batch)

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
            self.fetching[need] = self.pool.submit(self._fetch, need)

    def _fetch(self, need: Need) -> bool:
        if self.shards.fetch(need.shard, need.block):
            return True
        with self.memory_lock:
            if need.size + sum(other.size for other in self.in_memory) > MOST_IN_MEMORY:
                return False
            self.in_memory[need] = b""  # takes the room before the bytes are here
        block = self.shards.read_block(need.shard, need.block)
        with self.memory_lock:
            self.in_memory[need] = block
        return True

    def _hand_over(self, batch: int) -> Pieces:
        while len(self.passes) > 1 and all(self.passes[0].batches[-1:] < batch):
            self.passes.popleft()
        with self.memory_lock:
            blocks = {need.name: block for need, block in self.in_memory.items() if need.first <= batch}
            self.in_memory = {need: block for need, block in self.in_memory.items() if need.last > batch}
        if not blocks:
            return {}
        samples = self.shards.samples
        current = self.passes[0]
        rows = current.rows[slice(*np.searchsorted(current.batches, [batch, batch + 1]))]
        places = [np.stack([samples.shard[rows], samples.offset[rows], samples.size[rows]], 1)]
        if samples.label_places is not None:
            places.append(np.column_stack([samples.shard[rows], samples.label_places[rows, :2]]))
        pieces = {}
        for shard, offset, size in np.concatenate(places).tolist():
            if piece := self.shards.read_from_blocks(shard, offset, size, blocks):
                pieces[shard, offset] = piece
        return pieces

    def _hold(self, needs: set[Need]) -> None:
        if needs != self.held:
            self.held = needs
            self.shards.cache.hold(need.name for need in needs)

    def _warn(self) -> None:
        cache = self.shards.cache
        if not self.has_warned:
            self.has_warned = True
            log.warning(
                "The cache in %s (at most %.3g GiB) has no room for all the blocks in use, so some samples cost a "
                "request each. Raise data.cache_gb, or %s.",
                cache.folder,
                cache.limit / 2**30,
                "shuffle the shards, which are sorted by class: unpack them into class folders, and prepare those"
                if sortedness(self.shards.samples.label) > MOST_SORTED
                else "start a run with a smaller data.shuffle_window",
            )

    def _all_needs(self, passes: Iterator[Pass]) -> Iterator[Need]:
        """Plan each pass in the background, during the one before it. The order of a large set takes a while."""

        def plan() -> list[Need] | None:
            one = next(passes, None)
            if one is None:
                return None
            self.passes.append(one)
            return self._needs(one)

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
