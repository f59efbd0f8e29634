"""A large prepared set from a few photographs, for the benchmarks of feeding. It takes one shard's disk space."""

import hashlib
import itertools
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pyarrow as pa

from data_prep.dataset import PreparedSet
from data_prep.files import Location
from data_prep.jobs import SHARD_BYTES
from data_prep.manifest import INDEX
from data_prep.preparation import PrepareOptions, prepare
from data_prep.writer import parquet_bytes


def large_set(photographs: Path, scratch: Path, shards: int) -> Path:
    """Fill one shard with copies of the photographs, and link to it under `shards` names."""
    one, out = scratch / "one-shard", scratch / f"shards-{shards}"
    if not one.exists():
        size = 0
        files = sorted(file for file in photographs.rglob("*") if file.suffix.lower() in (".jpg", ".jpeg"))
        for number, file in enumerate(itertools.cycle(files)):
            if (size := size + file.stat().st_size) > SHARD_BYTES:
                break
            (folder := scratch / "source" / file.parent.name).mkdir(parents=True, exist_ok=True)
            shutil.copy(file, folder / f"{number}.jpg")
        prepare(scratch / "source", one, PrepareOptions(holdout=0))
        shutil.rmtree(scratch / "source")
    if not out.exists():
        out.mkdir()
        data = PreparedSet(one)
        [(first, size)] = data.manifest.shards.items()
        names = [f"train-{number:06d}.tar" for number in range(shards)]
        column = data.index.schema.get_field_index("shard")
        copies = [data.index.set_column(column, "shard", pa.array([name] * len(data.index))) for name in names]
        (out / INDEX).write_bytes(index := parquet_bytes(pa.concat_tables(copies)))
        for name in names:
            os.link(one / first, out / name)
        manifest = replace(
            data.manifest,
            splits={"train": shards * len(data.index)},
            shards=dict.fromkeys(names, size),
            index_sha256=hashlib.sha256(index).hexdigest(),
        )
        manifest.write(Location.of(out))
    return out
