"""The labels of a Parquet file's rows: from a column of classes, a column of lists, or a 0/1 column for each label."""

import json
import logging
import unicodedata
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from data_prep.errors import DataError
from data_prep.names import some_of
from data_prep.sources.tables import flags, lists
from data_prep.sources.tables.label_columns import has_boxes
from data_prep.sources.tables.options import TableOptions, columns_named

log = logging.getLogger(__name__)

LABEL_COLUMNS = ("label", "labels", "fine_label", "class", "target")
LIST_COLUMNS = (*LABEL_COLUMNS, "classes", "targets", "tags", "categories", "label_ids", "label_names")


def read(table: pq.ParquetFile, file: Path, options: TableOptions) -> tuple[list[Any], list[str] | None, list[str]]:
    """Return each row's label or list of labels, the class names if the metadata has them, and the columns read."""
    schema = table.schema_arrow
    if options.label_column:
        columns = [schema.names[column] for column in columns_named(file, schema.names, options.label_column)]
    else:
        columns = _label_column(schema, file) or _flag_columns(table, file)
    log.debug("%s: labels in %s", file.name, some_of(columns, most=12))
    if len(columns) > 1:
        rows = list(zip(*_as_text(table, columns).values(), strict=True))
        return flags.marked(rows, dict(enumerate(columns)), lambda number: f"{file}, row {number}"), None, columns
    kind = schema.field(columns[0]).type
    if pa.types.is_nested(kind) and not _is_flat_list(kind):
        raise DataError(f"{file} has neither classes nor lists of them in {columns[0]!r}")
    values = table.read(columns)[columns[0]].to_pylist()
    if _is_flat_list(kind):
        values = _cleaned(values, f"{file}, column {columns[0]!r}")
    elif options.multi_label:
        values = _as_lists(values)
    return values, _class_names(schema, columns[0]), columns


def _is_flat_list(kind: pa.DataType) -> bool:
    is_list = pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)
    return is_list and not pa.types.is_nested(kind.value_type)


def _label_column(schema: pa.Schema, file: Path) -> list[str]:
    """Return the one column of classes or of lists of them, if there is one."""
    for name in LABEL_COLUMNS:
        if name in schema.names and not pa.types.is_nested(schema.field(name).type):
            return [name]
    flat = [field.name for field in schema if _is_flat_list(field.type)]
    found = [name for name in flat if _class_names(schema, name)] or [name for name in LIST_COLUMNS if name in flat]
    if found and has_boxes([name.replace("bboxes", "bbox") for name in schema.names]):
        raise DataError(
            f"{file} has boxes; convert it to COCO's format to train a detector. "
            f"To classify the whole images, pass --layout parquet --label-column {found[0]}."
        )
    return sorted(found, key=lambda name: name not in LIST_COLUMNS)[:1]


def _flag_columns(table: pq.ParquetFile, file: Path) -> list[str]:
    schema = table.schema_arrow
    numeric = [field.name for field in schema if pa.types.is_primitive(field.type) and flags.may_be_a_label(field.name)]
    columns = [name for name, cells in _as_text(table, numeric).items() if flags.are_marks(cells)]
    if len(columns) > 1:
        return columns
    if any(name in schema.names for name in LABEL_COLUMNS):
        remedy = "Its labels are masks or boxes, which are not read from Parquet."
    else:
        remedy = "Name its column of labels with --layout parquet --label-column."
    raise DataError(
        f"{file} needs a column of labels or of lists of them ({', '.join(LABEL_COLUMNS)}), or a 0/1 column for each "
        f"label; it has {', '.join(schema.names)}. {remedy}"
    )


def _as_text(table: pq.ParquetFile, columns: list[str]) -> dict[str, list[str]]:
    cells = {}
    for name, column in zip(columns, table.read(columns).columns, strict=True):
        values = column.to_pylist()
        written = {value: "" if value is None else str(value) for value in set(values)}  # a string for each value
        cells[name] = list(map(written.__getitem__, values))
    return cells


def _cleaned(rows: list[list[Any] | None], place: str) -> list[list[Any] | None]:
    """Turn 0/1 vectors into class numbers, and drop the nulls in lists and the spaces round names."""
    if lists.are_vectors([row for row in rows if row]):
        return [list(lists.ones_in(row)) if row else None for row in rows]
    if any(isinstance(label, float) for row in rows for label in row or []):
        raise DataError(f"{place} holds floats; a list must hold class names, class numbers, or only 0 and 1")

    def clean(label: Any) -> Any:
        return unicodedata.normalize("NFC", label.strip()) if isinstance(label, str) else label

    return [None if row is None else [one for one in map(clean, row) if one not in (None, "")] for row in rows]


def _as_lists(values: list[Any]) -> list[list[Any] | None]:
    """Take single labels as lists: text is split as in a table's cell."""
    cells = {value for value in values if isinstance(value, str)}
    separator, _ = lists.evident_list(cells) or (lists.PUNCTUATION, None)
    parts = lists.split_cells(cells, separator)
    return [None if value is None else parts.get(value, [value]) for value in values]


def _class_names(schema: pa.Schema, column: str) -> list[str] | None:
    try:
        feature = json.loads(schema.metadata[b"huggingface"])["info"]["features"][column]
        # A list of classes is `[ClassLabel]`, or a `Sequence` or `List` that has it as its `feature`.
        feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        return [str(name) for name in feature["names"]]
    except (AttributeError, LookupError, TypeError, ValueError):
        return None
