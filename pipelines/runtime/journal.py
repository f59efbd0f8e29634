"""A run's metrics, in its own folder. The first worker writes them; progress and MLflow read them.

A segment holds the entries from one checkpoint to the next and is named for the step it starts after. So every step
up to a checkpoint is stored before that checkpoint is, and a resumed run replaces exactly the steps that it repeats.
"""

import contextlib
import json
import re
import time
from typing import Any

from data_prep.errors import UnreachableError
from data_prep.files import Location

FLUSH_SECONDS = 2

Entry = dict[str, Any]  # {"step": ..., "time": ..., "metrics": {...}}


def _segments(folder: Location) -> dict[int, Location]:
    return {int(name[:-6]): folder / name for name in folder.children() if re.fullmatch(r"\d+\.jsonl", name)}


def rewind(run: Location, step: int) -> None:
    """Forget what came after the checkpoint at `step`."""
    for start, segment in _segments(run / "journal").items():
        if start >= step:
            segment.remove()


class JournalWriter:
    def __init__(self, run: Location, step: int) -> None:
        self.folder, self.start = run / "journal", step
        self.lines: list[str] = []
        self.flushed_at = -float("inf")

    def append(self, step: int, metrics: dict[str, float]) -> None:
        self.lines.append(json.dumps({"step": step, "time": time.time(), "metrics": metrics}) + "\n")
        if time.monotonic() - self.flushed_at >= FLUSH_SECONDS:
            with contextlib.suppress(OSError, UnreachableError):  # the lines are kept, and go with the next flush
                self._flush(durable=False)
            self.flushed_at = time.monotonic()

    def close_segment(self, step: int) -> None:
        self._flush(durable=True)
        self.start, self.lines = step, []

    def _flush(self, durable: bool) -> None:
        (self.folder / f"{self.start:09d}.jsonl").write("".join(self.lines).encode(), durable)


def entries_after(run: Location, step: int) -> list[Entry]:
    segments = _segments(run / "journal")
    first = max((start for start in segments if start <= step), default=0)
    entries: list[Entry] = []
    for start, segment in segments.items():
        if start >= first:
            try:
                entries += map(json.loads, segment.read().splitlines())
            except FileNotFoundError:  # rewound since it was listed
                break
    return [entry for entry in entries if entry["step"] > step]
