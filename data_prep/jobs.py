"""A listing cut into one job per shard."""

import itertools
import logging
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from data_prep.depth import Depth
from data_prep.errors import DataError
from data_prep.files import Location
from data_prep.images import PixelRange
from data_prep.labels import LabelCodec
from data_prep.listing import Item
from data_prep.manifest import SPLITS
from data_prep.pixels import range_of_set
from data_prep.writer import Part, ShardJob, read_part

log = logging.getLogger(__name__)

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


def rescaling_jobs(jobs: list[ShardJob], parts: list[Part], asked: PixelRange | None) -> list[ShardJob]:
    """Choose one range for the deep images of finished jobs, and return the jobs that must run again with it.

    The range is known only once every image has been seen. Most sets have no deep image, and so are read only once.
    """
    pixel_range = (float(asked[0]), float(asked[1])) if asked else range_of_set(part.pixels for part in parts)
    if pixel_range is None:
        return []
    again = [job for job, part in zip(jobs, parts, strict=True) if not part.pixels.fits(pixel_range)]
    if again:
        if again[0].out is None:
            raise DataError(
                "the shards' images have more than 8 bits, and need one scale from {:g} to {:g}. Shards are indexed "
                "where they lie, so unpack them into class folders first.".format(*pixel_range)
            )
        log.info("Scaling the values from %g to %g to the grey range; --pixel-range chooses others", *pixel_range)
    return [replace(job, pixel_range=pixel_range) for job in again]


def is_done(job: ShardJob, depth: Depth | None) -> bool:
    """Tell whether an earlier attempt has finished this job, at this depth."""
    if not (job.part.exists() and job.patterns.exists()):
        return False
    part = read_part(job.part)
    if bool(part.pixels.moments) != bool(depth):
        return False
    # A file that could not be read gets another try: it may only have lacked a permission.
    return not part.unreadable and (job.out is None or (job.out / job.shard).size() == part.shard_bytes)
