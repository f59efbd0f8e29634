"""`predict` for the terminal or a CSV file, with its drawings, heat maps and file of embeddings."""

import contextlib
import hashlib
import io
import logging
import re
from collections import Counter
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from couplformer.prediction.predictor import Predictor
from data_prep.files import Location
from data_prep.writer import parquet_bytes
from pipelines.predicting import answering
from pipelines.predicting.listing import Entry
from pipelines.runtime.cluster.connection import local_cpus
from pipelines.runtime.console import tables
from pipelines.runtime.console.output import Output, counted, printable
from pipelines.runtime.console.progress import progress
from pipelines.runtime.errors import UsageError
from pipelines.runtime.tasks.registry import task_of

log = logging.getLogger(__name__)

QUIET_IMAGES = 10


@dataclass(frozen=True)
class Destinations:
    table: Location | None
    embeddings: Location | None
    drawings: Location
    with_heat_maps: bool


def predict_here(predictor: Predictor, entries: list[Entry], to: Destinations) -> Output:
    if to.with_heat_maps:
        predictor.label_answerer()
    stems = _stems([entry.name for entry in entries])
    rows = []
    embeddings = []
    has_drawn = False
    with progress(len(entries)) if len(entries) > QUIET_IMAGES else contextlib.nullcontext() as update:
        for result in answering.results(predictor, entries, bool(to.embeddings), local_cpus()):
            rows.append(row := result.row)
            if "error" in row:
                row["error"] = f"{row['image']} cannot be read: {row['error']}"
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
        lines.append(f"{unreadable} of the {len(rows)} images could not be read")
    return Output(rows, "\n".join(lines), 2 if unreadable else 0)


def _draw(predictor: Predictor, result: answering.Result, stem: str, to: Destinations) -> bool:
    """Write an answer's pictures, and name their files in its row. Tell whether it has any."""
    drawings = task_of(predictor.model).drawings(result.prepared, result.row, predictor.config)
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
    """Name each image's drawings, so that they do not replace those of another folder's image."""
    stems = {name: re.sub(".*/", "", name, flags=re.DOTALL) for name in names}
    uses = Counter(stems.values())
    return {
        name: stem if uses[stem] == 1 else f"{stem}.{hashlib.sha256(name.encode()).hexdigest()[:6]}"
        for name, stem in stems.items()
    }
