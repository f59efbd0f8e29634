"""A folder of predictions. docs/reference/formats.md lists its files.

Each image is given to one numbered part before any is looked at. A part's answers are one file, written in one step.
So each image has exactly one row, however often a part is begun or repeated.
"""

import hashlib
import json
import os
import re
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from couplformer.saved import CONFIG
from data_prep.files import PARTIAL_NAME, Location
from data_prep.sources import foreign_shards
from data_prep.writer import MAX_IMAGE_BYTES, parquet_bytes
from pipelines.predicting import changes
from pipelines.predicting.entries import Entry, Lister
from pipelines.predicting.listing import PLAN, RECORD, Kind, Source
from pipelines.runtime.errors import UsageError

FORMAT_VERSION = 2
FINGERPRINT = "the model's fingerprint"
PART = re.compile(r"part-(\d+)\.parquet")
LARGEST_COPY_BYTES = 256 << 20
SHA256_DIGITS = 64
ENTRY_COLUMNS = {
    "name": pa.string(),
    "path": pa.binary(),
    "offset": pa.int64(),
    "size": pa.int64(),
    "crc32": pa.int64(),
    "original_size": pa.list_(pa.int64()),
    "source": pa.struct(dict.fromkeys(Source._fields, pa.string()) | {"uri": pa.binary()}),
}

Planned = tuple[Source, Entry]


class PredictionFolder:
    def __init__(self, location: Location) -> None:
        self.location = location
        self.plan = location / PLAN
        self.record_file = location / RECORD
        self.success = location / "_SUCCESS"

    def check_is_free(self) -> None:
        if self.location.is_file():
            raise UsageError(f"{self.location} is a file; a Parquet --out is a folder of parts, so choose another name")
        others = {name for name in self.location.children() if name[0] != "."} - {self.plan.name}
        if others and not self.record_file.is_file():
            raise UsageError(f"{self.location} holds other files; choose another --out")

    def upgrade(self, settings: dict[str, Any], schema: pa.Schema) -> None:
        """Give the parts of format 1 today's columns, so that all parts read as one table. New fields are null."""
        if not self.record_file.is_file() or self.record()["format_version"] != 1:
            return
        for number in range(len(self._record_for(settings)["parts"])):
            file = self._answers(number)
            if file.is_file() and not (answers := _table_in(file)).schema.equals(schema):
                file.write(parquet_bytes(pa.Table.from_pylist(answers.to_pylist(), schema)))

    def add(self, sources: dict[Source, str], settings: dict[str, Any], part_size: int, with_sizes: bool) -> None:
        """Plan parts for the sources that are new, or were changed or moved. `settings` decide an answer."""
        record = self._record_for(settings)
        parts_of: dict[Source, set[int]] = defaultdict(set)
        names: Counter[str] = Counter()
        for number in range(len(record["parts"])):
            planned = self._planned_in(number)
            record["parts"][number] = len(planned)
            for source, entry in planned:
                parts_of[source].add(number)
                names[entry.name] += 1
        new, outdated = changes.compare(list(sources), list(parts_of))
        for number in sorted({number for source in outdated for number in parts_of[source]}):
            for name in self._take_out(outdated, number, record):
                names[name] -= 1

        kept = [source.uri for source in parts_of if source not in outdated]
        disks = {disk for disk in record["disks"] if any(uri.startswith(disk) for uri in kept)}
        lister = Lister(settings["--split"], with_sizes, len(new) == 1 and not kept, names)
        places = {source.uri: place for source, place in sources.items()}
        for part in _in_parts(_listed(new, lister), part_size):
            self.success.remove()
            self._write_entries(len(record["parts"]), part)
            record["parts"].append(len(part))
            in_place = {places[source.uri] for source, entry in part if entry.path.startswith("/")}
            disks |= {place if os.path.isdir(place) else os.path.dirname(place) for place in in_place}
        if not any(record["parts"]):
            raise UsageError(f"there are no images to predict in {', '.join(dict.fromkeys(sources.values()))}")
        # Only now do the new parts count. The text is ASCII, since a path may not be valid Unicode.
        self.record_file.write(json.dumps(record | {"disks": sorted(disks)}).encode())

    def record(self) -> dict[str, Any]:
        return self.record_file.read_json()

    def fingerprint_of(self, model_files: dict[str, bytes]) -> str:
        """Identify a model by its files. A folder that knows it by its configuration in format 1 keeps that name."""
        stored = self.record()["settings"][FINGERPRINT] if self.record_file.is_file() else None
        config = json.loads(model_files[CONFIG]) | {"format_version": 1}
        config.pop("data_draw", None)
        config["preprocessing"].pop("scales_by_type", None)
        as_it_was = model_files | {CONFIG: json.dumps(config, indent=2, ensure_ascii=False).encode()}
        return stored if stored and stored == _digest(as_it_was) else _digest(model_files)

    def disks(self) -> list[Location]:
        """List the local folders that the parts still read from, and that every worker must therefore see."""
        return list(map(Location, self.record()["disks"]))

    def parts_left(self) -> dict[int, int]:
        """Map the number of each part that has no answers yet to its count of images."""
        done = {int(found[1]) for found in map(PART.fullmatch, self.location.children()) if found}
        return {number: count for number, count in enumerate(self.record()["parts"]) if count and number not in done}

    def entries(self, number: int) -> list[Entry]:
        copy = self._planned(number, "images").uri
        return [entry._replace(path=entry.path or copy) for _, entry in self._planned_in(number)]

    def write_answers(self, number: int, table: pa.Table) -> None:
        if unreadable := len(table) - table["error"].null_count:
            self._planned(number, "unreadable").write_json(unreadable)  # so that the sum needs no part to be read
        else:
            self._planned(number, "unreadable").remove()
        self._answers(number).write(parquet_bytes(table))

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
            return {"format_version": FORMAT_VERSION, "settings": settings, "disks": [], "parts": []}
        record = self.record()
        if (version := record["format_version"]) > FORMAT_VERSION:
            raise UsageError(f"{self.location} has prediction format {version}; this version reads {FORMAT_VERSION}")
        if differing := [key for key in settings if record["settings"].get(key) != settings[key]]:
            lines = "".join(f"\n  {key}: {record['settings'].get(key)} -> {settings[key]}" for key in differing)
            raise UsageError(f"{self.location} holds predictions with other settings:{lines}\nChoose another --out.")
        return record | {"format_version": FORMAT_VERSION}

    def _planned_in(self, number: int) -> list[Planned]:
        rows = _table_in(self._planned(number, "entries")).to_pylist()
        if rows and "source" not in rows[0]:
            signatures = self.record()["sources"]
            copied_from = "\n".join(uri for uri, signature in signatures.items() if _was_copied(uri, signature))
            rows = [
                row | {"source": _source_in_format_1(row, signatures, copied_from), "original_size": None}
                for row in rows
            ]
        planned = []
        for row in rows:
            stored = row.pop("source")
            source = Source(**stored | {"uri": os.fsdecode(stored["uri"]), "kind": Kind(stored["kind"])})
            size = tuple(row["original_size"] or ()) or None
            planned.append((source, Entry(**row | {"path": os.fsdecode(row["path"]), "original_size": size})))
        return planned

    def _take_out(self, outdated: set[Source], number: int, record: dict[str, Any]) -> list[str]:
        """Remove some sources' images from a part, and return their names. After a kill it can be done again."""
        planned = self._planned_in(number)
        names = [entry.name for source, entry in planned if source in outdated]
        self.success.remove()
        if self._answers(number).is_file():
            answers = _table_in(self._answers(number))
            self.write_answers(number, answers.filter(pc.invert(pc.is_in(answers["image"], pa.array(names)))))
        self._write_entries(number, [(source, entry) for source, entry in planned if source not in outdated])
        record["parts"][number] -= len(names)
        return names

    def _write_entries(self, number: int, part: list[Planned]) -> None:
        """Store a part's list. Images that only this process can get at are copied beside it."""
        copy = bytearray()
        rows = []
        for source, entry in part:
            if entry.content is not None:
                entry = entry._replace(offset=len(copy), size=len(entry.content))
                copy += entry.content or b""
            stored = source._asdict() | {"uri": os.fsencode(source.uri)}
            rows.append(entry._asdict() | {"path": os.fsencode(entry.path), "source": stored})
        if copy:
            self._planned(number, "images").write(bytes(copy))
        self._planned(number, "entries").write(parquet_bytes(pa.Table.from_pylist(rows, pa.schema(ENTRY_COLUMNS))))

    def _planned(self, number: int, suffix: str) -> Location:
        return self.plan / f"{number:06d}.{suffix}"

    def _answers(self, number: int) -> Location:
        return self.location / f"part-{number:06d}.parquet"


def _table_in(file: Location) -> pa.Table:
    return pq.ParquetFile(pa.BufferReader(file.read())).read()


def _source_in_format_1(row: dict[str, Any], signatures: dict[str, str], copied_from: str) -> dict[str, Any]:
    """Upgrade an entry. Only a prepared set's signature is a stamp; other sources count as changed."""
    path = os.fsdecode(row["path"])
    if row["size"] is None:
        return {"name": row["name"], "uri": path, "kind": Kind.IMAGE, "stamp": ""}
    if path and row["crc32"] is None:
        return {"name": path, "uri": path, "kind": Kind.ARCHIVE, "stamp": ""}
    if path:
        sets = [uri for uri, signature in signatures.items() if len(signature) == SHA256_DIGITS]
        uri = next((uri for uri in sets if path.startswith(f"{uri}/")), sets[0])
        return {"name": uri, "uri": uri, "kind": Kind.PREPARED, "stamp": signatures[uri]}
    return {"name": "", "uri": copied_from, "kind": Kind.ARCHIVE, "stamp": changes.MERGED}


def _was_copied(uri: str, signature: str) -> bool:
    """Tell whether format 1 copied a source's images, which then do not say where they came from."""
    is_in_place = len(signature) == SHA256_DIGITS or uri.lower().endswith((".tar", ".csv", ".tsv", ".txt", ".json"))
    return not is_in_place and not foreign_shards.shards_at(Location(uri))


def _listed(sources: list[Source], lister: Lister) -> Iterator[Planned]:
    """List the sources' images. Those that had to be unpacked come with their content, since the workers lack them."""
    with tempfile.TemporaryDirectory(prefix="couplformer-") as scratch:
        for source in sources:
            for entry in lister.entries(source, Path(scratch)):
                if entry.path.startswith(f"{scratch}/"):
                    size = MAX_IMAGE_BYTES + 1 if entry.size is None else entry.size
                    size = min(size, os.path.getsize(entry.path))
                    entry = entry._replace(path="", content=Location(entry.path).read_range(entry.offset, size))
                yield source, entry
            if source.kind is not Kind.IMAGE:
                for name in os.listdir(scratch):
                    Location.of(Path(scratch, name)).remove()


def _in_parts(planned: Iterator[Planned], most: int) -> Iterator[list[Planned]]:
    part: list[Planned] = []
    held = 0
    for source, entry in planned:
        part.append((source, entry))
        held += len(entry.content or b"")
        if len(part) == most or held >= LARGEST_COPY_BYTES:
            yield part
            part = []
            held = 0
    if part:
        yield part


def _digest(files: dict[str, bytes]) -> str:
    return hashlib.sha256(b"".join(files.values())).hexdigest()[:16]
