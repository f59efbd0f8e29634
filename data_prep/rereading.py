"""Whether a set that an earlier version prepared is what its source is read as today."""

import contextlib
import io
import tempfile
from pathlib import Path

import pyarrow.parquet as pq
from PIL import Image

from data_prep import sources
from data_prep.files import Location
from data_prep.images import FORMATS, is_deep
from data_prep.manifest import INDEX, Manifest
from data_prep.names import suffix_of
from data_prep.preparation import PrepareOptions, preview
from data_prep.writer import some_files


def is_read_the_same(source: str, folder: Location, options: PrepareOptions) -> bool:
    """Compare the labels and the splits. Images of more than 8 bits count as different, since their scale may be."""
    manifest = Manifest.read(folder)
    reading = preview(source, options)
    if reading.plan != manifest.plan or reading.depth or manifest.depth or manifest.pixel_range:
        return False
    # Version 0.1.0, whose index lacks this column, did not note that it had met such images.
    would_have_a_range = "adler32" in pq.read_schema(io.BytesIO((folder / INDEX).read())).names
    return would_have_a_range or not _has_deep_images(source, options)


def _has_deep_images(source: str, options: PrepareOptions) -> bool:
    with tempfile.TemporaryDirectory(prefix="couplformer-") as work:
        listing = sources.read(source, Path(work), options.layout, options.table, keep_downloads=False)
        items = [item for item in listing.items if suffix_of(item.name) not in (".jpg", ".jpeg")]
        for content in some_files(items, len(items) or 1):
            with contextlib.suppress(OSError, ValueError, Image.DecompressionBombError):
                if is_deep(Image.open(io.BytesIO(content), formats=FORMATS)):
                    return True
    return False
