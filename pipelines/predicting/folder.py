"""A folder of predictions. docs/reference/formats.md lists its files.

Each image is given to one numbered part before any is looked at. A part's answers are one file, written in one step.
So each image has exactly one row, however often a part is begun or repeated.
"""

import itertools
import json
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from data_prep.files import PARTIAL_NAME, Location
from data_prep.writer import parquet_bytes
from pipelines.predicting.listing import Entry, Source
from pipelines.runtime.errors import UsageError

FORMAT_VERSION = 1
PART = re.compile(r"part-(\d+)\.parquet")
LARGEST_COPY_BYTES = 256 << 20
ENTRY_COLUMNS = {
    "name": pa.string(),
    "path": pa.binary(),
    "offset": pa.int64(),
    "size": pa.int64(),
    "crc32": pa.int64(),
}


class PredictionFolder:
    def __init__(self, location: Location) -> None:
        self.location = location
        self.plan = location / "_plan"  # readers of Parquet skip the names that start with an underscore
        self.record_file = self.plan / "prediction.json"
        self.success = location / "_SUCCESS"

    def check_is_free(self) -> None:
        if self.location.is_file():
            raise UsageError(f"{self.location} is a file; a Parquet --out is a folder of parts, so choose another name")
        others = {name for name in self.location.children() if name[0] != "."} - {self.plan.name}
        if others and not self.record_file.is_file():
            raise UsageError(f"{self.location} holds other files; choose another --out")

    def add(self, sources: list[Source], settings: dict[str, Any], part_size: int) -> None:
        """Plan parts for the images that no part has yet. `settings` are all that decides an answer."""
        record = self._record_for(settings)
        before = len(record["parts"])
        if loose := [source for source in sources if source.files]:
            self._add_parts(record, self._new_files(record, loose), part_size)
            record["disks"] += [source.root for source in loose]
        for source in (source for source in sources if not source.files):
            signature = source.signature(self.location)
            if source.uri not in record["sources"]:
                with tempfile.TemporaryDirectory(prefix="couplformer-") as scratch:
                    if self._add_parts(record, source.entries(settings["--split"], Path(scratch)), part_size):
                        record["disks"].append(source.root)
                record["sources"][source.uri] = signature
            elif record["sources"][source.uri] != signature:
                raise UsageError(f"{source.text} has changed since {self.location} was begun; choose another --out")
        record["disks"] = sorted({root for root in record["disks"] if root.startswith("/")})
        if len(record["parts"]) > before:
            self.success.remove()
        # Only now do the new parts count. The text is ASCII, since a path may not be valid Unicode.
        self.record_file.write(json.dumps(record).encode())

    def record(self) -> dict[str, Any]:
        return self.record_file.read_json()

    def disks(self) -> list[Location]:
        """List the local folders that the parts still read from, and that every worker must therefore see."""
        return list(map(Location, self.record()["disks"]))

    def parts_left(self) -> dict[int, int]:
        """Map the number of each part that has no answers yet to its count of images."""
        done = {int(found[1]) for found in map(PART.fullmatch, self.location.children()) if found}
        return {number: count for number, count in enumerate(self.record()["parts"]) if number not in done}

    def entries(self, number: int) -> list[Entry]:
        table = pq.ParquetFile(pa.BufferReader(self._planned(number, "entries").read())).read()
        copy = self._planned(number, "images").uri
        return [Entry(**row | {"path": os.fsdecode(row["path"]) or copy}) for row in table.to_pylist()]

    def write_answers(self, number: int, table: pa.Table) -> None:
        if unreadable := len(table) - table["error"].null_count:
            self._planned(number, "unreadable").write_json(unreadable)  # so that the sum needs no part to be read
        else:
            self._planned(number, "unreadable").remove()
        (self.location / f"part-{number:06d}.parquet").write(parquet_bytes(table))

    def finish(self) -> int:
        """Mark the folder as complete, remove what only a continuation needed, and count the unreadable images."""
        self.success.write(b"")
        self.record_file.write(json.dumps(self.record() | {"disks": []}).encode())
        for name in filter(re.compile(PARTIAL_NAME).fullmatch, self.location.children()):
            (self.location / name).remove()
        unreadable = 0
        for name in self.plan.children():
            if name.endswith(".images") or re.fullmatch(PARTIAL_NAME, name):
                (self.plan / name).remove()
            elif name.endswith(".unreadable"):
                unreadable += (self.plan / name).read_json()
        return unreadable

    def _record_for(self, settings: dict[str, Any]) -> dict[str, Any]:
        if not self.record_file.is_file():
            return {"format_version": FORMAT_VERSION, "settings": settings, "sources": {}, "disks": [], "parts": []}
        record = self.record()
        if (version := record["format_version"]) != FORMAT_VERSION:
            raise UsageError(f"{self.location} has prediction format {version}; this version reads {FORMAT_VERSION}")
        if changes := [key for key in settings if record["settings"].get(key) != settings[key]]:
            lines = "".join(f"\n  {key}: {record['settings'].get(key)} -> {settings[key]}" for key in changes)
            raise UsageError(f"{self.location} holds predictions with other settings:{lines}\nChoose another --out.")
        return record

    def _new_files(self, record: dict[str, Any], loose: list[Source]) -> Iterator[Entry]:
        planned = itertools.chain.from_iterable(map(self.entries, range(len(record["parts"]))))
        known = {entry.path for entry in planned if entry.size is None}
        for entry in itertools.chain.from_iterable(source.file_entries() for source in loose):
            if entry.path not in known:
                known.add(entry.path)
                yield entry

    def _add_parts(self, record: dict[str, Any], entries: Iterator[Entry], part_size: int) -> bool:
        """Plan the entries, and tell whether any of them is read where it lies."""
        is_in_place = False
        for part in _in_parts(entries, part_size):
            self._write_entries(len(record["parts"]), part)
            record["parts"].append(len(part))
            is_in_place |= any(entry.content is None for entry in part)
        return is_in_place

    def _write_entries(self, number: int, entries: list[Entry]) -> None:
        """Store a part's list. Images that only this process can get at are copied beside it."""
        copy = bytearray()
        rows = []
        for entry in entries:
            if entry.content is not None:
                copy += entry.content
                entry = Entry(entry.name, "", len(copy) - len(entry.content), len(entry.content))
            rows.append(entry._asdict() | {"path": os.fsencode(entry.path)})
        if any(entry.content is not None for entry in entries):
            self._planned(number, "images").write(bytes(copy))
        self._planned(number, "entries").write(parquet_bytes(pa.Table.from_pylist(rows, pa.schema(ENTRY_COLUMNS))))

    def _planned(self, number: int, suffix: str) -> Location:
        return self.plan / f"{number:06d}.{suffix}"


def _in_parts(entries: Iterator[Entry], most: int) -> Iterator[list[Entry]]:
    part: list[Entry] = []
    held = 0
    for entry in entries:
        part.append(entry)
        held += len(entry.content or b"")
        if len(part) == most or held >= LARGEST_COPY_BYTES:
            yield part
            part = []
            held = 0
    if part:
        yield part
