"""Reading the image files that a model is asked about."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from couplformer.preprocessing import Preprocessing
from data_prep.images import UnreadableImageError, decode, decoder
from pipelines.runtime.console.output import printable
from pipelines.runtime.console.progress import progress
from pipelines.runtime.errors import UsageError
from pipelines.runtime.tasks.specification import Row

log = logging.getLogger(__name__)

QUIET_FILES = 10


def read_pictures(
    files: list[str], rows: list[Row], preprocessing: Preprocessing | None = None
) -> Iterator[tuple[Row, Any]]:
    """Add a row to `rows` for each file, and yield it with its picture, for the caller to fill in.

    A file that cannot be read gets an `error` and is not yielded, so that the others still get their answers.
    """
    with progress(len(files)) if len(files) > QUIET_FILES else contextlib.nullcontext() as update:
        for file in files:
            row = {"image": file}
            rows.append(row)
            try:
                picture = read_picture(file, preprocessing)
            except UsageError as error:
                if len(files) == 1:
                    raise
                row["error"] = str(error)
                log.warning(printable(row["error"]))
            else:
                yield row, picture
            if update:
                update(len(rows), f"looked at {len(rows)}/{len(files)} images")


def read_picture(file: str, preprocessing: Preprocessing | None = None) -> Any:
    """Decode a file as a model with this preprocessing takes it: as an RGB picture, or at full depth as an array."""
    read = decoder(preprocessing.pixel_range, preprocessing.bands, preprocessing.depth) if preprocessing else decode
    try:
        return read(Path(file).read_bytes())
    except (UnreadableImageError, OSError) as error:
        raise UsageError(f"{file} cannot be read: {error}") from error
