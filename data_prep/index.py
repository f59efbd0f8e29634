"""The columns of a prepared set's index."""

import numpy as np
import pyarrow as pa

# `offset`, `size` and `crc32` describe the image's bytes in its shard; `width` and `height` are the upright picture's.
INDEX_SCHEMA = pa.schema(
    {
        "key": pa.string(),
        "split": pa.string(),
        "shard": pa.string(),
        "offset": pa.int64(),
        "size": pa.int64(),
        "crc32": pa.uint32(),
        "width": pa.int32(),
        "height": pa.int32(),
        "label": pa.int32(),
        "source": pa.string(),
        "group": pa.string(),
        # A PNG holds a CRC of its own, which leaves only 16 bits of the file's CRC-32 to tell images apart.
        "adler32": pa.uint32(),
        "original_width": pa.int32(),  # before `prepare --resize`
        "original_height": pa.int32(),
        "original_id": pa.uint64(),  # of the source's file, if the shard holds other bytes; else 0
        "original_adler32": pa.uint32(),
        "look_alikes": pa.int64(),  # the number of its group of look-alikes; 0 if it has none
        "lot": pa.uint64(),  # the id of the look-alike whose bytes decide its side; 0 for its own
    }
)
ORIGINAL_SIZE = ("original_width", "original_height")


def content_ids(sizes: np.ndarray, checksums: np.ndarray) -> np.ndarray:
    """Name each image by the length and the CRC-32 of its bytes, which every index has."""
    return sizes.astype(np.uint64) << np.uint64(32) | checksums.astype(np.uint64)


def exact_ids(ids: np.ndarray, adler32: np.ndarray) -> np.ndarray:
    """Mix a second checksum into `content_ids`, which among a million PNGs would agree thousands of times by chance."""
    return ids ^ (adler32.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15))


def stored_ids(index: pa.Table) -> np.ndarray:
    return content_ids(index["size"].to_numpy(), index["crc32"].to_numpy())


def source_ids(index: pa.Table) -> np.ndarray:
    """Name each image by its source's file, which `prepare --resize` does not change."""
    original = index["original_id"].to_numpy()
    return np.where(original > 0, original, stored_ids(index))


def with_column(index: pa.Table, name: str, values: np.ndarray) -> pa.Table:
    return index.set_column(index.schema.get_field_index(name), name, pa.array(values, index[name].type))


def upgraded_index(index: pa.Table) -> pa.Table:
    """Give an index the columns that an earlier version did not write, with 0 for what is not known."""
    for place, column in enumerate(INDEX_SCHEMA):
        if column.name not in index.column_names:
            index = index.add_column(place, column, pa.repeat(pa.scalar(0, column.type), len(index)))
    return index
