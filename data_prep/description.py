"""The index and the manifest of a set whose shards are written."""

import hashlib
import json
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from data_prep.files import Location
from data_prep.listing import Listing
from data_prep.manifest import INDEX, SPLITS, Manifest
from data_prep.writer import Part, parquet_bytes


def labelling(listing: Listing) -> list[object]:
    return [*listing.classes, *([listing.objects[:2]] if listing.objects else [])]


def write_description(listing: Listing, parts: list[Part], plan: str, has_own_val: bool, out: Location) -> Manifest:
    index = pa.concat_tables([part.rows for part in parts]).combine_chunks()
    stored = parquet_bytes(index)
    (out / INDEX).write(stored)

    levels = np.arange(256) / 255
    shares = sum(part.histogram for part in parts if _is_training(part)) + np.zeros((3, 256))
    shares = shares if shares.any() else sum(part.histogram for part in parts) + shares
    shares /= shares.sum(1, keepdims=True)
    mean = shares @ levels
    std = np.sqrt((shares * (levels - mean[:, None]) ** 2).sum(1))
    counts = {row["values"]: row["counts"] for row in pc.value_counts(index["split"]).to_pylist()}
    manifest = Manifest(
        task="detection" if listing.objects else "classification",
        classes=listing.classes,
        splits={split: counts[split] for split in SPLITS if split in counts},
        skipped=sum(len(part.unreadable) for part in parts),
        holdout="val" in counts and not has_own_val,
        mean=mean.round(5).tolist(),
        std=std.clip(min=1 / 255).round(5).tolist(),
        fingerprint=_fingerprint(listing, index),
        plan=plan,
        index_sha256=hashlib.sha256(stored).hexdigest(),
        shards={part.rows["shard"][0].as_py(): part.shard_bytes for part in parts if len(part.rows)},
    )
    if objects := listing.objects:
        manifest = replace(
            manifest, category_ids=objects.category_ids, masks=objects.masks, dropped_boxes=objects.dropped
        )
    manifest.write(out)
    return manifest


def _is_training(part: Part) -> bool:
    return pc.any(pc.equal(part.rows["split"], "train")).as_py() or False


def _fingerprint(listing: Listing, index: pa.Table) -> str:
    """Of everything that training sees, and not of where the shards lie."""
    digest = hashlib.sha256(json.dumps(labelling(listing)).encode())
    for column in ("split", "shard", "group"):
        numbered = pc.index_in(index[column], pc.unique(index[column]))
        digest.update(numbered.to_numpy().astype("<i8").tobytes())
    for column in ("label", "size", "crc32", *(["json_crc32"] if listing.objects else [])):
        digest.update(index[column].to_numpy().astype("<i8").tobytes())
    return digest.hexdigest()[:16]
