"""A run's metrics, in its own folder. The first worker writes them; progress and MLflow read them.

A segment holds the entries from one checkpoint to the next and is named for the step it starts after. So every step
up to a checkpoint is stored before that checkpoint is, and a resumed run replaces exactly the steps that it repeats.
"""

import json
import re
import time
from collections.abc import Sequence
from typing import Any

from data_prep.files import Location

Entry = dict[str, Any]  # {"step": ..., "time": ..., "metrics": {...}}, and "warnings": [...] if there were any


def _segments(folder: Location) -> dict[int, Location]:
    return {int(name[:-6]): folder / name for name in folder.children() if re.fullmatch(r"\d+\.jsonl", name)}


def rewind(run: Location, step: int) -> None:
    """Forget what came after the checkpoint at `step`."""
    for start, segment in _segments(run / "journal").items():
        if start >= step:
            segment.remove()


class JournalWriter:
    """One thread may append while another flushes or closes a segment."""

    def __init__(self, run: Location, step: int) -> None:
        self.folder = run / "journal"
        self.start = step
        self.flushed = 0
        self.lines: list[tuple[int, str]] = []  # with their steps

    def append(self, step: int, metrics: dict[str, float], warnings: Sequence[str] = ()) -> None:
        entry = {"step": step, "time": time.time(), "metrics": metrics} | ({"warnings": warnings} if warnings else {})
        self.lines.append((step, json.dumps(entry) + "\n"))

    @property
    def has_news(self) -> bool:
        return len(self.lines) > self.flushed

    def flush(self) -> None:
        lines = self.lines[:]
        self._write(lines, durable=False)
        self.flushed = len(lines)

    def close_segment(self, step: int) -> None:
        """End the segment at `step`. Training may have gone on since; its entries begin the next segment."""
        closed = [entry for entry in self.lines[:] if entry[0] <= step]
        if closed or self.flushed:
            self._write(closed, durable=True)
        del self.lines[: len(closed)]
        self.start = step
        self.flushed = 0

    def _write(self, lines: list[tuple[int, str]], durable: bool) -> None:
        (self.folder / f"{self.start:09d}.jsonl").write("".join(line for _, line in lines).encode(), durable)


def last_time(run: Location) -> float:
    """Return the time of the newest entry, or 0 if there is none."""
    entry = last_entry(run)
    return entry["time"] if entry else 0.0


def last_entry(run: Location) -> Entry | None:
    for start in sorted(_segments(run / "journal"), reverse=True):
        if entries := entries_after(run, start):
            return entries[-1]
    return None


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
