"""Hugging Face style Parquet: a column of image bytes and a column of labels, with class names in the metadata."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from data_prep.errors import DataError
from data_prep.files import Location
from data_prep.listing import Item, Listing, file_item, files_under, numbered_classes, subfolders
from data_prep.manifest import is_output
from data_prep.names import split_in_name
from data_prep.sources.archives import check_expansion

LABEL_COLUMNS = ("label", "labels", "fine_label", "class", "target")
ROWS_AT_A_TIME = 64


def matches(path: Path) -> bool:
    if path.is_file():
        return _is_parquet(path.name)
    folders = [folder for folder in (path, *subfolders(path)) if not is_output(Location.of(folder))]
    return any(_is_parquet(name) and name != "index.parquet" for folder in folders for name in os.listdir(folder))


def read(path: Path, work: Path) -> Listing:
    root = path if path.is_dir() else path.parent
    files = [Path(file) for file in files_under(root) if _is_parquet(file)] if path.is_dir() else [path]
    files = [file for file in files if not is_output(Location.of(file.parent))]
    if len({_set_folder(file) for file in files}) > 1:
        raise DataError(f"{root} has Parquet files in several folders, which may be different sets; give one of them")
    labelled: list[tuple[Any, Item]] = []
    names: list[str] | None = None
    with open(work / "parquet.images", "wb") as spool:
        for file in files:
            try:
                table = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
                image_column, label_column = _columns(table.schema_arrow, file)
                own_names = _class_names(table.schema_arrow, label_column)
                if names and own_names and own_names != names:
                    raise DataError(f"{file} has other class names than {files[0]}")
                names = names or own_names
                labelled += _spool(table, [image_column, label_column], file, str(file.relative_to(root)), spool)
            except (pa.ArrowException, OSError) as error:
                raise DataError(f"{file} cannot be read as Parquet: {error}") from error

    # Hugging Face marks an unlabelled image with -1; elsewhere -1 may be a class.
    has_labels = {item.split for label, item in labelled if label != -1}
    kept = [
        (label, item)
        for label, item in labelled
        if label not in (None, "") and (label != -1 or (not names and item.split in has_labels))
    ]
    if not kept:
        raise DataError(f"{path} holds no labelled images")
    left_out = len(labelled) - len(kept)
    if all(type(label) is int and label >= 0 for label, _ in kept):
        items = [item._replace(label=label) for label, item in kept]
        classes = numbered_classes(items, names)
    else:
        classes = sorted({str(label) for label, _ in kept})
        numbers = {name: number for number, name in enumerate(classes)}
        items = [item._replace(label=numbers[str(label)]) for label, item in kept]
    return Listing(classes, items, warnings=[f"Left out {left_out} image(s) without a label"] if left_out else [])


def _set_folder(file: Path) -> Path:
    """Return the folder of the set that a file belongs to: its own, or the one above if its own names a split."""
    return file.parent.parent if split_in_name(file.parent.name) else file.parent


def _is_parquet(name: str) -> bool:
    return name.lower().endswith(".parquet") and not name.startswith(".")


def _columns(schema: pa.Schema, file: Path) -> tuple[str, str]:
    """Choose the column of images and the column of labels."""

    def holds_bytes(kind: pa.DataType) -> bool:
        return kind in (pa.binary(), pa.large_binary()) or (
            pa.types.is_struct(kind) and kind.get_field_index("bytes") >= 0
        )

    images = sorted((field.name for field in schema if holds_bytes(field.type)), key=lambda name: name != "image")
    labels = [
        name for name in LABEL_COLUMNS if name in schema.names and not pa.types.is_nested(schema.field(name).type)
    ]
    if not images or not labels:
        wanted = f"a column of image bytes and one of single labels ({', '.join(LABEL_COLUMNS)})"
        if not images:
            remedy = "If it only lies beside the data, pass --layout folders or --layout csv."
        elif any(name in schema.names for name in LABEL_COLUMNS):
            remedy = "Its labels are lists or masks: multi-label classification and segmentation are not supported."
        else:
            remedy = "Rename its column of labels."
        raise DataError(f"{file} needs {wanted}; it has {', '.join(schema.names)}. {remedy}")
    return images[0], labels[0]


def _class_names(schema: pa.Schema, column: str) -> list[str] | None:
    try:
        return [str(name) for name in json.loads(schema.metadata[b"huggingface"])["info"]["features"][column]["names"]]
    except (KeyError, TypeError, ValueError):
        return None


def _spool(
    table: pq.ParquetFile, columns: list[str], file: Path, name: str, spool: IO[bytes]
) -> Iterator[tuple[Any, Item]]:
    """Copy the images out in one pass, since Parquet cannot give a single row cheaply."""
    check_expansion(file, sum(table.metadata.row_group(n).total_byte_size for n in range(table.num_row_groups)))
    split = split_in_name(name) or split_in_name(file.parent.name)
    start = spool.tell()
    row = 0
    for batch in table.iter_batches(ROWS_AT_A_TIME, columns=columns):
        for image, label in zip(*(batch[column].to_pylist() for column in columns), strict=True):
            content, original = (image["bytes"], image.get("path")) if isinstance(image, dict) else (image, None)
            source = f"{name}[{row}]" + (f" {original}" if original else "")
            if content is None and original:
                yield label, file_item(str(file.parent / original), source, 0, split)
            else:
                yield label, Item(source, 0, split, spool.name, spool.tell(), spool.write(content or b""))
            row += 1
        check_expansion(file, spool.tell() - start)  # repeated values are stored once, so the metadata understates
