"""One rank's batches: the order, the reader and a transform, behind a `DataLoader`."""

import contextlib
import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, Dataset

from data_prep import order
from data_prep.cache import DEFAULT_LIMIT
from data_prep.dataset import Samples
from data_prep.errors import DataError
from data_prep.images import Picture
from data_prep.read_ahead import Pass, ReadAhead
from data_prep.reader import ShardReader
from data_prep.remote_shards import Pieces

Transform = Callable[[Iterable[Picture], Any, np.ndarray], Any]
"""(pictures, labels, positions) -> a batch. A position counts samples from the start of training."""


@dataclass(frozen=True)
class LoaderOptions:
    """Where and how batches are made. None of it changes a global batch."""

    rank: int = 0
    ranks: int = 1
    processes: int = 0
    pin_memory: bool = False
    cache_bytes: int = DEFAULT_LIMIT


@dataclass
class _Numbers:
    """The batches that a `DataLoader` is to make. It gets each number once that batch's remote bytes are at hand."""

    numbers: range
    ahead: ReadAhead | None = None

    def __len__(self) -> int:
        return len(self.numbers)

    def __iter__(self) -> Iterator[tuple[int, Pieces]]:
        for number in self.numbers:
            yield number, self.ahead.wait_for(number) if self.ahead else {}


@dataclass
class _WithPieces(Dataset):
    """Makes a batch from the bytes that come with its number, as far as they go."""

    batches: "_Batches"

    def __getitem__(self, asked: tuple[int, Pieces]) -> Any:
        number, self.batches.reader.remote.handed_over = asked
        return self.batches[number]


class _Batches(Dataset):
    def __init__(self, samples: Samples, transform: Transform, options: LoaderOptions) -> None:
        # What was not read ahead is scattered, and the gaps would multiply the bytes of an epoch.
        self.reader = ShardReader(samples, options.cache_bytes, largest_gap=0)
        self.transform = transform
        self.options = options

    def _make(self, rows: Sequence[int], positions: np.ndarray) -> Any:
        try:
            pictures = self.reader.pictures(rows)
            labels = self.reader.labels(rows)
        except DataError as error:
            return error  # raised by `_raising`; `DataLoader` would bury the message under a traceback
        return self.transform(pictures, labels, positions)

    def _loader(self, numbers: _Numbers, is_reused: bool = False) -> DataLoader:
        processes = min(self.options.processes, len(numbers))
        # The S3 and HTTP clients keep threads, which do not survive a fork.
        start_method = "spawn" if self.reader.is_remote else "fork"
        # Spawning takes seconds. So may forking a process that has a GPU's memory mapped, and threads at work on it.
        is_slow_to_start = start_method == "spawn" or self.options.pin_memory
        return DataLoader(
            _WithPieces(copy.copy(self)),  # a copy does not hold the loader, whose processes end once it is dropped
            batch_size=None,
            sampler=numbers,
            num_workers=processes,
            pin_memory=self.options.pin_memory,
            multiprocessing_context=start_method if processes else None,
            persistent_workers=is_reused and processes > 0 and is_slow_to_start,
        )

    def _read(self, loader: DataLoader, numbers: _Numbers, passes: Iterable[Pass]) -> Iterator[Any]:
        """Yield a loader's batches, and raise any error that a loader process returned in place of one."""
        with contextlib.ExitStack() as stack:
            if self.reader.is_remote:
                ahead = ReadAhead(self.reader.samples, passes, self.options.cache_bytes, self.options.ranks)
                numbers.ahead = stack.enter_context(contextlib.closing(ahead))
            for number, batch in zip(numbers.numbers, loader, strict=True):
                if isinstance(batch, DataError):
                    raise batch
                if numbers.ahead:
                    numbers.ahead.done_with(number)
                yield batch


class TrainingBatches(_Batches):
    """Item `step` is this rank's slice of that global batch; steps count on through the epochs."""

    def __init__(
        self,
        samples: Samples,
        transform: Transform,
        batch_size: int,
        seed: int,
        options: LoaderOptions = LoaderOptions(),
        sampler: order.Sampler = order.lane_sampler,
        window: int | None = None,
    ) -> None:
        super().__init__(samples, transform, options)
        self.batch_size = batch_size
        self.seed = seed
        self.sampler = sampler
        self.window = window
        self.slots = order.share(batch_size, options.rank, options.ranks)
        self.steps_per_epoch = order.steps_per_epoch(len(samples), batch_size)
        self._epoch = -1
        self._order = np.empty(0)

    def __getitem__(self, step: int) -> Any:
        epoch, step_in_epoch = divmod(step, self.steps_per_epoch)
        if epoch != self._epoch:
            self._order = self._rows(epoch)
            self._epoch = epoch
        positions = step * self.batch_size + np.arange(self.slots.start, self.slots.stop)
        return self._make(self._order[step_in_epoch].tolist(), positions)

    def between(self, start: int, stop: int) -> Iterator[Any]:
        """Iterate over the batches of the steps from `start` up to, but not including, `stop`."""
        numbers = _Numbers(range(start, stop))
        return self._read(self._loader(numbers), numbers, self._epochs(start, stop))

    def _rows(self, epoch: int) -> np.ndarray:
        """Return this rank's columns of an epoch's order."""
        whole = order.epoch_order(
            self.reader.samples.shard, self.seed, epoch, self.batch_size, self.sampler, self.window
        )
        return whole[:, self.slots].copy()

    def _epochs(self, start: int, stop: int) -> Iterator[Pass]:
        while start < stop:
            epoch, first = divmod(start, self.steps_per_epoch)
            rows = self._rows(epoch)[first : first + stop - start]
            yield Pass(rows.ravel(), np.repeat(start + np.arange(len(rows)), rows.shape[1]))
            start += len(rows)


class EvaluationBatches(_Batches):
    """This rank's share of the samples, in stored order."""

    def __init__(
        self, samples: Samples, transform: Transform, batch_size: int, options: LoaderOptions = LoaderOptions()
    ) -> None:
        super().__init__(samples, transform, options)
        self.batches = order.evaluation_batches(len(samples), batch_size, options.rank, options.ranks)
        numbers = _Numbers(range(len(self)))
        self._passes = self._loader(numbers, is_reused=True), numbers

    def __len__(self) -> int:
        return len(self.batches)

    def __getitem__(self, number: int) -> Any:
        return self._make(list(self.batches[number]), np.array(self.batches[number]))

    def __iter__(self) -> Iterator[Any]:
        rows = np.array([row for batch in self.batches for row in batch], dtype=np.int64)
        numbers = np.repeat(np.arange(len(self)), [len(batch) for batch in self.batches]) if len(rows) else rows
        return self._read(*self._passes, [Pass(rows, numbers)])
