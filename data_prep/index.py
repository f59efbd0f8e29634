"""The columns of a prepared set's index."""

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
    }
)
ORIGINAL_SIZE = ("original_width", "original_height")


def upgraded_index(index: pa.Table) -> pa.Table:
    """Give an index the columns that an earlier version did not write, with 0 for what is not known."""
    for place, column in enumerate(INDEX_SCHEMA):
        if column.name not in index.column_names:
            index = index.add_column(place, column, pa.repeat(pa.scalar(0, column.type), len(index)))
    return index
