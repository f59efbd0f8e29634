"""`predict` for the terminal or a CSV file, with its drawings, heat maps and file of embeddings."""

import contextlib
import hashlib
import io
import logging
import os
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from couplformer.prediction.predictor import Predictor
from couplformer.preprocessing import size_of
from data_prep.files import Location
from data_prep.writer import parquet_bytes
from pipelines.predicting import answering
from pipelines.predicting.entries import Entry, Lister
from pipelines.predicting.listing import Source
from pipelines.runtime.cluster.connection import local_cpus
from pipelines.runtime.console import tables
from pipelines.runtime.console.output import Output, counted, printable
from pipelines.runtime.console.progress import progress
from pipelines.runtime.errors import UsageError
from pipelines.runtime.tasks.registry import task_of

log = logging.getLogger(__name__)

QUIET_IMAGES = 10
LONGEST_STEM_BYTES = 243  # a file's name may have 255, and a drawing's ending takes the rest
SHORTENED_BYTES = 190


@dataclass(frozen=True)
class Destinations:
    table: Location | None
    embeddings: Location | None
    drawings: Location
    with_heat_maps: bool


def predict_here(predictor: Predictor, sources: list[Source], split: str | None, to: Destinations) -> Output:
    if to.with_heat_maps:
        predictor.label_answerer()
    lister = Lister(split, not predictor.answerer.takes_batches, len(sources) == 1, Counter())
    with tempfile.TemporaryDirectory(prefix="couplformer-") as scratch:
        entries = [entry for source in sources for entry in lister.entries(source, Path(scratch))]
        if not entries:
            raise UsageError(f"there are no images to predict in {sources[0].name}")
        return _answer(predictor, entries, to)


def _answer(predictor: Predictor, entries: list[Entry], to: Destinations) -> Output:
    stems = _stems([entry.name for entry in entries])
    rows = []
    embeddings: list[Any] = []
    has_drawn = False
    with progress(len(entries)) if len(entries) > QUIET_IMAGES else contextlib.nullcontext() as update:
        for result in answering.results(predictor, entries, bool(to.embeddings), local_cpus()):
            rows.append(row := result.row)
            if "error" in row:
                row["error"] = f"{row['image']} {'has no answer' if result.given else 'cannot be read'}: {row['error']}"
                if len(entries) == 1:
                    raise UsageError(row["error"])
                log.warning(printable(row["error"]))
            else:
                embeddings.append(result.embedding)
                has_drawn |= _draw(predictor, result, stems[row["image"]], to)
            if update:
                update(len(rows), f"looked at {len(rows)}/{len(entries)} images")

    answerer = predictor.answerer
    answered = [row for row in rows if "error" not in row]
    if to.table:
        to.table.write(tables.as_csv([line for row in rows for line in answerer.csv_lines(row)]).encode())
        lines = [f"{counted(len(answered), 'image')}: {to.table}"]
    else:
        lines = [printable(f"{row['image']}: {answerer.text(row)}") for row in answered]
    if has_drawn:
        lines.append(f"Drawn in {to.drawings}")
    if to.embeddings and answered:
        column = pa.FixedSizeListArray.from_arrays(np.concatenate(embeddings), len(embeddings[0]))
        to.embeddings.write(parquet_bytes(pa.table({"image": [row["image"] for row in answered], "embedding": column})))
        lines.append(f"Embeddings: {to.embeddings}")
    if unreadable := len(rows) - len(answered):
        lines.append(f"{unreadable} of the {len(rows)} images could not be read or answered")
    return Output(rows, "\n".join(lines), 2 if unreadable else 0)


def _draw(predictor: Predictor, result: answering.Result, stem: str, to: Destinations) -> bool:
    """Write an answer's pictures, and name their files in its row. Tell whether it has any."""
    assert result.given is not None
    picture, size = result.given
    if not predictor.answerer.takes_batches and size != size_of(picture):  # a shrunken copy, and its original's answer
        picture = predictor.config.preprocessing.moved(picture, lambda plane, fill: plane.resize(size))
    drawings = task_of(predictor.model).drawings(picture, result.row, predictor.config)
    if to.with_heat_maps:
        assert isinstance(result.content, bytes)
        explanation = predictor.explain(result.content)
        png = io.BytesIO()
        explanation.picture.save(png, "PNG")
        result.row["explained"] = explanation.label
        drawings["heat_map"] = "heat.png", png.getvalue()
    for field, (ending, content) in drawings.items():
        file = to.drawings / f"{stem}.{ending}"
        file.write(content, durable=False)
        result.row[field] = file.uri
    return bool(drawings)


def _stems(names: list[str]) -> dict[str, str]:
    """Name each image's drawings: by its file's name, with a digest if that is too long or is also another's."""
    stems = {name: name.rpartition("/")[2].replace("\0", "") for name in names}
    uses = Counter(stem.casefold() for stem in stems.values())  # some file systems ignore the case
    taken = set(uses)
    for name, stem in stems.items():
        if uses[stem.casefold()] > 1 or len(stem.encode()) > LONGEST_STEM_BYTES:
            base, suffix = os.path.splitext(stem)
            short = base.encode()[:SHORTENED_BYTES].decode(errors="ignore") + suffix[:10]
            digest = name
            while stem.casefold() in taken:  # six digits are shared by some of many thousand namesakes
                digest = hashlib.sha256(digest.encode()).hexdigest()
                stem = f"{short}.{digest[:6]}"
            taken.add(stem.casefold())
            stems[name] = stem
    return stems
