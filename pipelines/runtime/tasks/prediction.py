"""Reading the image files that a model is asked about."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path

from PIL import Image

from data_prep.images import PixelRange, UnreadableImageError, decode
from pipelines.runtime.console.output import printable
from pipelines.runtime.console.progress import progress
from pipelines.runtime.errors import UsageError
from pipelines.runtime.tasks.specification import Row

log = logging.getLogger(__name__)

QUIET_FILES = 10


def read_pictures(
    files: list[str], rows: list[Row], pixel_range: PixelRange | None = None
) -> Iterator[tuple[Row, Image.Image]]:
    """Add a row to `rows` for each file, and yield it with its picture, for the caller to fill in.

    A file that cannot be read gets an `error` and is not yielded, so that the others still get their answers.
    """
    with progress(len(files)) if len(files) > QUIET_FILES else contextlib.nullcontext() as update:
        for file in files:
            row = {"image": file}
            rows.append(row)
            try:
                picture = read_picture(file, pixel_range)
            except UsageError as error:
                if len(files) == 1:
                    raise
                row["error"] = str(error)
                log.warning(printable(row["error"]))
            else:
                yield row, picture
            if update:
                update(len(rows), f"looked at {len(rows)}/{len(files)} images")


def read_picture(file: str, pixel_range: PixelRange | None = None) -> Image.Image:
    try:
        return decode(Path(file).read_bytes(), pixel_range)
    except (UnreadableImageError, OSError) as error:
        raise UsageError(f"{file} cannot be read: {error}") from error
