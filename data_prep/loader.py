"""One rank's batches: the order, the reader and a transform, behind a `DataLoader`."""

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
from data_prep.reader import ShardReader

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


class _Batches(Dataset):
    def __init__(self, samples: Samples, transform: Transform, options: LoaderOptions) -> None:
        self.reader = ShardReader(samples, options.cache_bytes)
        self.transform = transform
        self.options = options

    def _make(self, rows: Sequence[int], positions: np.ndarray) -> Any:
        try:
            pictures = self.reader.pictures(rows)
            labels = self.reader.labels(rows)
        except DataError as error:
            return error  # raised by `_raising`; `DataLoader` would bury the message under a traceback
        return self.transform(pictures, labels, positions)

    def _loader(self, numbers: range, is_reused: bool = False) -> DataLoader:
        processes = min(self.options.processes, len(numbers))
        # The S3 and HTTP clients keep threads, which do not survive a fork.
        start_method = "spawn" if self.reader.is_remote else "fork"
        return DataLoader(
            copy.copy(self),  # which does not hold the loader, so its processes end once that is dropped
            batch_size=None,
            sampler=numbers,
            num_workers=processes,
            pin_memory=self.options.pin_memory,
            multiprocessing_context=start_method if processes else None,
            persistent_workers=is_reused and processes > 0 and start_method == "spawn",  # each takes seconds to start
        )


def _raising(loader: DataLoader) -> Iterator[Any]:
    """Yield a loader's batches, and raise any error that a loader process returned in place of one."""
    for batch in loader:
        if isinstance(batch, DataError):
            raise batch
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
    ) -> None:
        super().__init__(samples, transform, options)
        self.batch_size = batch_size
        self.seed = seed
        self.sampler = sampler
        self.steps_per_epoch = order.steps_per_epoch(len(samples), batch_size)
        self._epoch = -1
        self._order = np.empty(0)

    def __getitem__(self, step: int) -> Any:
        epoch, step_in_epoch = divmod(step, self.steps_per_epoch)
        if epoch != self._epoch:
            self._order = order.epoch_order(self.reader.samples.shard, self.seed, epoch, self.batch_size, self.sampler)
            self._epoch = epoch
            self.reader.cache.start_epoch()
        slots = order.share(self.batch_size, self.options.rank, self.options.ranks)
        positions = step * self.batch_size + np.arange(slots.start, slots.stop)
        return self._make(self._order[step_in_epoch, slots].tolist(), positions)

    def between(self, start: int, stop: int) -> Iterator[Any]:
        """Iterate over the batches of the steps from `start` up to, but not including, `stop`."""
        return _raising(self._loader(range(start, stop)))


class EvaluationBatches(_Batches):
    """This rank's share of the samples, in stored order."""

    def __init__(
        self, samples: Samples, transform: Transform, batch_size: int, options: LoaderOptions = LoaderOptions()
    ) -> None:
        super().__init__(samples, transform, options)
        self.batches = order.evaluation_batches(len(samples), batch_size, options.rank, options.ranks)
        self._passes = self._loader(range(len(self)), is_reused=True)

    def __len__(self) -> int:
        return len(self.batches)

    def __getitem__(self, number: int) -> Any:
        return self._make(list(self.batches[number]), np.array(self.batches[number]))

    def __iter__(self) -> Iterator[Any]:
        return _raising(self._passes)
