"""Several tables for the same images: they are forms of one labelling, or versions that a user must choose from."""

import json
import logging
from pathlib import Path

from data_prep.errors import DataError
from data_prep.labels import MULTI_LABELS
from data_prep.listing import Listing
from data_prep.sources.tables import label_columns, reading
from data_prep.sources.tables.table import Table

log = logging.getLogger(__name__)


def other_forms(tables: list[Table], guessed: list[Table], root: str) -> list[Table]:
    """Find the tables of 0/1 columns that count as labels too. Beside a single-label table, they are remarks."""
    with_flags = [table for table in guessed if table not in tables and len(label_columns.flag_columns(table)) > 1]
    if not with_flags:
        return []
    readings = (_listing_or_problem(table, root) for table in tables)
    is_multi_label = any(isinstance(found, Listing) and found.codec is MULTI_LABELS for found in readings)
    return with_flags if is_multi_label else []


def copies_among(tables: list[Table], root: str) -> list[Table]:
    """List the tables that only repeat another one for their split and folder. Refuse those that differ from it."""
    by_place: dict[tuple[Path, str], list[Table]] = {}
    for table in tables:
        by_place.setdefault((table.file.parent, table.split or "train"), []).append(table)
    copies = []
    for (folder, _), rivals in by_place.items():
        if len(rivals) == 1:
            continue
        names = ", ".join(table.file.name for table in rivals)
        if problems := _problems(rivals, root):
            listed = "".join(f"\n  - {problem}" for problem in problems)
            raise DataError(f"{folder} has several tables ({names}); give one of them{listed}")
        log.info("The tables %s agree, so only the first is used", names)
        copies += rivals[1:]
    return copies


def _listing_or_problem(table: Table, root: str) -> Listing | str:
    try:
        return reading.read([table], root)
    except DataError as error:
        return str(error)


def _problems(rivals: list[Table], root: str) -> list[str]:
    """Say why tables cannot be read, or else give an image on which they disagree."""
    readings = [_listing_or_problem(table, root) for table in rivals]
    if unreadable := [found for found in readings if isinstance(found, str)]:
        return unreadable
    first, *others = [_statements(found) for found in readings if isinstance(found, Listing)]
    problems = []
    for table, other in zip(rivals[1:], others, strict=True):
        if differing := sorted(path for path in first.keys() | other.keys() if first.get(path) != other.get(path)):
            path = differing[0]
            problems.append(
                f"they disagree on {len(differing)} image(s): {path.removeprefix(f'{root}/')} has "
                f"{first.get(path, 'no row')} in {rivals[0].file.name}, "
                f"and {other.get(path, 'no row')} in {table.file.name}"
            )
    return problems


def _statements(listing: Listing) -> dict[str, str]:
    """Put into words all that a table says about each image."""
    statements = {}
    for item in listing.items:
        numbers = json.loads(item.annotation) if item.annotation else [item.label]
        parts = [" + ".join(repr(listing.classes[number]) for number in numbers) or "no label"]
        if item.split:
            parts.append(f"the split {item.split}")
        if item.group:
            parts.append(f"the group {item.group!r}")
        statements[item.path] = " with ".join(parts)
    return statements
