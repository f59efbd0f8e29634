"""The columns of a prepared set's index."""

import pyarrow as pa

from data_prep import manifest

ORIGINAL_SIZE = ("original_width", "original_height")  # before `prepare --resize`
INDEX_SCHEMA = pa.schema([*manifest.INDEX_SCHEMA, *((name, pa.int32()) for name in ORIGINAL_SIZE)])


def upgraded_index(index: pa.Table) -> pa.Table:
    """Give an index the columns that an earlier version did not write, with 0 for what is not known."""
    for place, column in enumerate(INDEX_SCHEMA):
        if column.name not in index.column_names:
            index = index.add_column(place, column, pa.repeat(pa.scalar(0, column.type), len(index)))
    return index
