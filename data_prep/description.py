"""The index and the manifest of a set whose shards are written."""

import hashlib
import json
import logging
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from data_prep.depth import Depth, pooled
from data_prep.files import Location
from data_prep.holdout import SIBLINGS, Draw
from data_prep.images import PixelRange
from data_prep.listing import Listing
from data_prep.manifest import INDEX, SPLITS, Manifest
from data_prep.pixels import doubts, range_of_set, shared_range
from data_prep.writer import Part, parquet_bytes

log = logging.getLogger(__name__)


def labelling(listing: Listing) -> list[object]:
    """Return what gives the labels their meaning, in the form that fingerprints hash."""
    meaning: list[object] = list(listing.classes)
    if listing.objects:
        meaning.append((listing.objects.category_ids, listing.objects.masks))
    if listing.mask_values:
        meaning.append(listing.mask_values.values)
    return meaning


def write_description(
    listing: Listing,
    parts: list[Part],
    index: pa.Table,
    shards: dict[str, int],
    plan: str,
    draw: Draw | None,
    out: Location,
    depth: Depth | None,
    asked_range: PixelRange | None,
) -> Manifest:
    """Write the index, and then the manifest, which marks the set as finished. A set with its own val has no `draw`."""
    index = index.combine_chunks()
    stored = parquet_bytes(index)
    (out / INDEX).write(stored)

    if depth:
        black, white = asked_range or range_of_set(part.pixels for part in parts) or (0, 1)
        pixel_range: list[float] | None = [float(black), float(white)]
        mean, std = _band_statistics(parts, black, white)
    else:
        pixel_range = shared_range([part.pixels for part in parts])
        mean, std = _channel_statistics(parts)
    counts = {row["values"]: row["counts"] for row in pc.value_counts(index["split"]).to_pylist()}
    manifest = Manifest(
        task=listing.codec.task,
        classes=listing.classes,
        splits={split: counts[split] for split in SPLITS if split in counts},
        skipped=sum(len(part.unreadable) for part in parts),
        holdout="val" in counts and draw is not None,
        draw=draw or SIBLINGS,
        mean=mean.tolist(),
        std=std.tolist(),
        fingerprint=_fingerprint(listing, index, pixel_range if depth else None),
        plan=plan,
        index_sha256=hashlib.sha256(stored).hexdigest(),
        shards=shards,
        pixel_range=pixel_range,
        depth=depth.kind if depth else None,
        class_shares=listing.class_shares,
    )
    if masks := listing.mask_values:
        manifest = replace(manifest, category_ids=masks.values, has_255=masks.has_255, mask_reading=masks.reading)
    for doubt in doubts([part.pixels for part in parts], manifest):
        log.warning(doubt)
    if objects := listing.objects:
        manifest = replace(
            manifest, category_ids=objects.category_ids, masks=objects.masks, dropped_boxes=objects.dropped
        )
    manifest.write(out)
    return manifest


def _channel_statistics(parts: list[Part]) -> tuple[np.ndarray, np.ndarray]:
    """Compute each channel's mean and standard deviation over the training images, or over all if there are none."""
    training = [part for part in parts if _is_training(part)]
    histogram = np.sum([part.histogram for part in training or parts], axis=0, dtype=np.float64)
    shares = histogram / histogram.sum(1, keepdims=True).clip(min=1)  # there may be no data at all
    levels = np.arange(256) / 255
    mean = shares @ levels
    std = np.sqrt((shares * (levels - mean[:, None]) ** 2).sum(1))
    return mean.round(5), std.clip(min=1 / 255).round(5)


def _band_statistics(parts: list[Part], black: float, white: float) -> tuple[np.ndarray, np.ndarray]:
    """The same at full depth. Nothing is rounded, since a channel's values may fill a tiny part of the range."""
    filled = [part for part in parts if len(part.rows)]
    training = [part for part in filled if _is_training(part)]
    _, mean, variance = np.transpose(pooled([part.pixels.moments for part in training or filled]))
    std = np.sqrt(variance) / (white - black)
    return (mean - black) / (white - black), np.where(std > 1e-12, std, 1)


def _is_training(part: Part) -> bool:
    return pc.any(pc.equal(part.rows["split"], "train")).as_py() or False


def _fingerprint(listing: Listing, index: pa.Table, range_at_full_depth: list[float] | None) -> str:
    """Hash everything that training sees. Where the shards lie is left out."""
    digest = hashlib.sha256(json.dumps(labelling(listing)).encode())
    if range_at_full_depth:
        digest.update(json.dumps(range_at_full_depth).encode())
    for column in ("split", "shard", "group"):
        numbered = pc.index_in(index[column], pc.unique(index[column]))
        digest.update(numbered.to_numpy().astype("<i8").tobytes())
    for column in ("label", "size", "crc32", *listing.codec.fingerprint_columns):
        digest.update(index[column].to_numpy().astype("<i8").tobytes())
    return digest.hexdigest()[:16]
