"""Hugging Face style Parquet: a column of image bytes and a column of labels, with class names in the metadata."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from data_prep import label_sets
from data_prep.errors import DataError
from data_prep.files import Location
from data_prep.listing import Item, Listing, file_item, files_under, numbered_classes, subfolders
from data_prep.manifest import is_output
from data_prep.names import SPLIT_NAMES, some_of, split_in_name
from data_prep.selection import EVERYTHING, Selection
from data_prep.sources import parquet_labels
from data_prep.sources.archives import check_expansion
from data_prep.sources.tables.class_names import numbered
from data_prep.sources.tables.label_columns import speaks_of_labels
from data_prep.sources.tables.options import TableOptions
from data_prep.sources.tables.text import plain, usual_columns

ROWS_AT_A_TIME = 64
_ANNOTATION_COLUMNS = {"objects", "bbox", "bboxes", "boxes", "keypoints", "segmentation", "annotations"}


def matches(path: Path, selection: Selection = EVERYTHING) -> bool:
    if path.is_file():
        return _is_parquet(path.name)
    folders = [folder for folder in (path, *subfolders(path)) if not is_output(Location.of(folder))]
    files = (folder / name for folder in folders for name in os.listdir(folder) if name != "index.parquet")
    return any(_is_parquet(file.name) and selection.keeps(file) for file in files)


def read(path: Path, work: Path, options: TableOptions = TableOptions(), selection: Selection = EVERYTHING) -> Listing:
    if options.image_column or options.split_column or options.group_column or options.image_folder:
        raise DataError("of the options for a table's columns, only those for its labels apply to Parquet")
    root = path if path.is_dir() else path.parent
    files = [Path(file) for file in files_under(root) if _is_parquet(file)] if path.is_dir() else [path]
    files = [file for file in files if not is_output(Location.of(file.parent)) and selection.keeps(file)]
    if len({_set_folder(file) for file in files}) > 1:
        raise DataError(f"{root} has Parquet files in several folders, which may be different sets; give one of them")
    labelled: list[tuple[Any, Item]] = []
    names: list[str] | None = None
    unused: set[str] = set()
    with open(work / "parquet.images", "wb") as spool:
        for file in files:
            try:
                table = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
                check_expansion(
                    file, sum(table.metadata.row_group(n).total_byte_size for n in range(table.num_row_groups))
                )
                image_column = _image_column(table.schema_arrow, file)
                labels, own_names, label_columns = parquet_labels.read(table, file, options)
                unused.update(_unused(table.schema_arrow, [image_column, *label_columns], options))
                if names and own_names and own_names != names:
                    raise DataError(f"{file} has other class names than {files[0]}")
                names = names or own_names
                items = _spool(table, image_column, file, str(file.relative_to(root)), spool)
                labelled += zip(labels, _placed(list(items), table, file), strict=True)
            except (pa.ArrowException, OSError) as error:
                raise DataError(f"{file} cannot be read as Parquet: {error}") from error

    if any(isinstance(label, list) for label, _ in labelled):
        listing = _from_lists(labelled, names, path, options)
    else:
        listing = _from_classes(labelled, names, path)
    if left_out := len(labelled) - len(listing.items):
        listing.warnings.append(f"Left out {left_out} image(s) without a label")
    if unused:
        listing.warnings.append(f"Did not use the column(s) {some_of(sorted(unused), most=12)}")
    return listing


def images_in(file: Path, work: Path) -> list[Item]:
    """List one file's images, whatever its labels. A file without a column of bytes has none."""
    try:
        table = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        if not any(_holds_bytes(field.type) for field in table.schema_arrow):
            return []
        check_expansion(file, sum(table.metadata.row_group(n).total_byte_size for n in range(table.num_row_groups)))
        with open(work / "parquet.images", "wb") as spool:
            return list(_spool(table, _image_column(table.schema_arrow, file), file, file.name, spool))
    except (pa.ArrowException, OSError) as error:
        raise DataError(f"{file} cannot be read as Parquet: {error}") from error


def _unused(schema: pa.Schema, used: list[str], options: TableOptions) -> list[str]:
    """List the other columns that hold images, boxes or labels."""
    taken = set(used)
    others = [field for field in schema if field.name not in taken]
    labels = [] if options.label_column else [field.name for field in others if speaks_of_labels(field.name)]
    return labels + [one.name for one in others if _holds_bytes(one.type) or plain(one.name) in _ANNOTATION_COLUMNS]


def _placed(items: list[Item], table: pq.ParquetFile, file: Path) -> list[Item]:
    """Give the items the splits and the groups of the file's columns, if it has such columns."""
    names = table.schema_arrow.names
    columns = {role: names[column] for role, column in usual_columns(names).items()}
    if "split" in columns and items:
        written = list(map(str, table.read([columns["split"]])[0].to_pylist()))
        if unknown := sorted({value for value in written if value.lower() not in SPLIT_NAMES}):
            if len(unknown) < len(set(written)):  # or else the column is about something else
                raise DataError(f"{file}: the split {unknown[0]!r} is none of train, val and test")
        elif len(set(written)) > 1 or not items[0].split:
            items = [item._replace(split=SPLIT_NAMES[one.lower()]) for item, one in zip(items, written, strict=True)]
    if "group" in columns:
        groups = table.read([columns["group"]])[0].to_pylist()
        items = [
            item._replace(group=None if one is None else str(one)) for item, one in zip(items, groups, strict=True)
        ]
    return items


def _from_classes(labelled: list[tuple[Any, Item]], names: list[str] | None, path: Path) -> Listing:
    # Hugging Face marks an unlabelled image with -1; elsewhere -1 may be a class.
    has_labels = {item.split for label, item in labelled if label != -1}
    kept = [
        (label, item)
        for label, item in labelled
        if label not in (None, "") and (label != -1 or (not names and item.split in has_labels))
    ]
    if not kept:
        raise DataError(f"{path} holds no labelled images")
    if all(type(label) is int and label >= 0 for label, _ in kept):
        items = [item._replace(label=label) for label, item in kept]
        return Listing(numbered_classes(items, names), items)
    classes = sorted({str(label) for label, _ in kept})
    numbers = {name: number for number, name in enumerate(classes)}
    return Listing(classes, [item._replace(label=numbers[str(label)]) for label, item in kept])


def _from_lists(
    labelled: list[tuple[Any, Item]], names: list[str] | None, path: Path, options: TableOptions
) -> Listing:
    """An empty list says that an image has no label. A null, [-1] or a split of empty lists says that it is unknown."""
    if not all(labels is None or isinstance(labels, list) for labels, _ in labelled):
        raise DataError(f"{path} has lists of labels in some files, and single labels in others")
    known = [(labels, item) for labels, item in labelled if labels not in (None, [-1])]
    has_labels = {item.split for labels, item in known if labels}
    kept = [(labels, item) for labels, item in known if item.split in has_labels]
    if not kept:
        raise DataError(f"{path} holds no labelled images")
    kept.sort(key=lambda pair: pair[1].name.partition("] ")[2])  # by file name, for the hold-out that a table gets
    if all(type(label) is int for labels, _ in kept for label in labels):
        classes = numbered_classes([item._replace(label=label) for labels, item in kept for label in labels], names)
        sets = [set(labels) for labels, _ in kept]
    else:
        classes, numbers = numbered({str(label) for labels, _ in kept for label in labels})
        sets = [{numbers[str(label)] for label in labels} for labels, _ in kept]
    items = [item for _, item in kept]
    if not options.multi_label and all(len(labels) == 1 for labels in sets):
        return Listing(classes, [item._replace(label=label) for item, (label,) in zip(items, sets, strict=True)])
    if options.single_label:
        raise DataError(f"{path} has images with several labels or none; leave out --single-label")
    return label_sets.listing_of(classes, items, sets)


def _set_folder(file: Path) -> Path:
    """Return the folder of the set that a file belongs to: its own, or the one above if its own names a split."""
    return file.parent.parent if split_in_name(file.parent.name) else file.parent


def _is_parquet(name: str) -> bool:
    return name.lower().endswith(".parquet") and not name.startswith(".")


def _holds_bytes(kind: pa.DataType) -> bool:
    return kind in (pa.binary(), pa.large_binary()) or (pa.types.is_struct(kind) and kind.get_field_index("bytes") >= 0)


def _image_column(schema: pa.Schema, file: Path) -> str:
    images = [field.name for field in schema if _holds_bytes(field.type)]
    if not images:
        raise DataError(
            f"{file} needs a column of image bytes and one of labels; it has {', '.join(schema.names)}. "
            "If it only lies beside the data, pass --layout folders or --layout csv."
        )
    return "image" if "image" in images else images[0]


def _spool(table: pq.ParquetFile, column: str, file: Path, name: str, spool: IO[bytes]) -> Iterator[Item]:
    """Copy the images out in one pass, since Parquet cannot give a single row cheaply."""
    split = split_in_name(name) or split_in_name(file.parent.name)
    start = spool.tell()
    row = 0
    for batch in table.iter_batches(ROWS_AT_A_TIME, columns=[column]):
        for image in batch[column].to_pylist():
            content, original = (image["bytes"], image.get("path")) if isinstance(image, dict) else (image, None)
            source = f"{name}[{row}]" + (f" {original}" if original else "")
            if content is None and original:
                yield file_item(str(file.parent / original), source, 0, split)
            else:
                yield Item(source, 0, split, spool.name, spool.tell(), spool.write(content or b""))
            row += 1
        check_expansion(file, spool.tell() - start)  # repeated values are stored once, so the metadata understates
