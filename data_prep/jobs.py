"""A listing cut into one job per shard."""

import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from data_prep.errors import DataError
from data_prep.files import Location
from data_prep.labels import LabelCodec
from data_prep.listing import Item
from data_prep.manifest import SPLITS
from data_prep.writer import ShardJob, read_part

SHARD_BYTES = 96 << 20


def shard_jobs(
    items: list[Item], codec: LabelCodec, out: Location, parts: Path, seed: int, shard_samples: int, resize: int | None
) -> list[ShardJob]:
    """Shuffle each split's items and make one job for each shard to write."""
    jobs = []
    key = 0
    for number, split in enumerate(SPLITS):
        members = [item for item in items if item.split == split]
        # Sources are usually sorted by class; shuffled shards let a short stretch of them stand for the whole.
        shuffled = [members[i] for i in np.random.default_rng([seed, number]).permutation(len(members))]
        for shard, group in enumerate(_cut(shuffled, shard_samples)):
            name = f"{split}-{shard:06d}.tar"
            jobs.append(ShardJob(name, group, key, out, parts / f"{name}.parquet", resize, codec))
            key += len(group)
    return jobs


def _cut(items: list[Item], shard_samples: int) -> Iterator[list[Item]]:
    """Cut items into groups that stay within a shard's limits on samples and bytes."""
    group: list[Item] = []
    size = 0
    for item in items:
        if group and (len(group) == shard_samples or size + item.size > SHARD_BYTES):
            yield group
            group = []
            size = 0
        group.append(item)
        size += item.size
    if group:
        yield group


def index_jobs(items: list[Item], parts: Path, resize: int | None) -> list[ShardJob]:
    """Make one job for each foreign shard, which is indexed and not copied."""
    if resize:
        raise DataError("WebDataset shards are indexed where they lie, so they cannot be resized")
    jobs = []
    key = 0
    for number, (shard, group) in enumerate(itertools.groupby(items, key=lambda item: item.path)):
        jobs.append(ShardJob(shard, list(group), key, None, parts / f"{number}.parquet"))
        key += len(jobs[-1].items)
    return jobs


def is_done(job: ShardJob) -> bool:
    """Tell whether an earlier attempt has finished this job."""
    if not job.part.exists():
        return False
    part = read_part(job.part)
    # A file that could not be read gets another try: it may only have lacked a permission.
    return not part.unreadable and (job.out is None or (job.out / job.shard).size() == part.shard_bytes)
