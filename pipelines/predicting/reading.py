"""A part's bytes, read ahead of the model and in few requests."""

import sys
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from data_prep.errors import DataError
from data_prep.files import Location
from data_prep.images import UnreadableImageError
from data_prep.writer import MAX_IMAGE_BYTES
from pipelines.predicting.entries import Entry

A = TypeVar("A")
B = TypeVar("B")

READING_THREADS = 8
LONGEST_RUN_BYTES = 8 << 20
WIDEST_GAP_BYTES = 256 << 10  # reading past tar headers and labels is cheaper than another request
TOO_LARGE = f"larger than the limit of {MAX_IMAGE_BYTES >> 20} MiB"

Content = bytes | UnreadableImageError


def contents(entries: list[Entry]) -> Iterator[Content]:
    """Yield each image's bytes, or what is wrong with that one image. Trouble with the storage itself is raised."""
    for run in ahead(_read_run, _runs(entries), READING_THREADS):
        yield from run


def ahead(
    work: Callable[[A], B], items: Iterable[A], threads: int, most: int = 0, start: Callable[[], None] | None = None
) -> Iterator[B]:
    """Map in threads and in order. Unlike `Executor.map`, it gets only `most` results ahead, or one a thread.

    Each thread first calls `start`.
    """
    pool = ThreadPoolExecutor(threads, initializer=start)
    try:
        begun: deque[Future[B]] = deque()
        for item in items:
            begun.append(pool.submit(work, item))
            if len(begun) > max(most, threads):
                yield begun.popleft().result()
        while begun:
            yield begun.popleft().result()
    finally:
        pool.shutdown(wait=not isinstance(sys.exception(), KeyboardInterrupt), cancel_futures=True)


def _runs(entries: list[Entry]) -> list[list[Entry]]:
    """Group the neighbours that lie close together in one file."""
    runs: list[list[Entry]] = []
    for entry in entries:
        if runs and _continues(runs[-1], entry):
            runs[-1].append(entry)
        else:
            runs.append([entry])
    return runs


def _continues(run: list[Entry], entry: Entry) -> bool:
    last = run[-1]
    if entry.path != last.path or entry.size is None or last.size is None:
        return False
    gap = entry.offset - last.offset - last.size
    return 0 <= gap <= WIDEST_GAP_BYTES and entry.offset + entry.size - run[0].offset <= LONGEST_RUN_BYTES


def _read_run(run: list[Entry]) -> list[Content]:
    first, last = run[0], run[-1]
    if first.content is not None:
        return [first.content]
    file = Location(first.path)
    if last.size is None:
        return [_whole_file(file)]
    if last.size > MAX_IMAGE_BYTES:
        return [UnreadableImageError(TOO_LARGE)]
    length = last.offset + last.size - first.offset
    try:
        data = file.read_range(first.offset, length) if length else b""
    except FileNotFoundError:
        raise DataError(f"{file} is missing") from None
    if len(data) > length:  # a web server ignored the range
        data = data[first.offset :][:length]
    if len(data) < length:
        raise DataError(f"{file} is truncated")
    found: list[Content] = []
    for entry in run:
        start = entry.offset - first.offset
        image = data[start : start + (entry.size or 0)]
        is_intact = entry.crc32 is None or zlib.crc32(image) == entry.crc32
        found.append(image if is_intact else UnreadableImageError(f"it fails its checksum in {file}"))
    return found


def _whole_file(file: Location) -> Content:
    try:
        if file.is_local and file.path.stat().st_size > MAX_IMAGE_BYTES:
            return UnreadableImageError(TOO_LARGE)
        return file.read()
    except FileNotFoundError:
        return UnreadableImageError("no such file")
    except (PermissionError, IsADirectoryError, NotADirectoryError) as error:
        return UnreadableImageError(error.strerror)
