"""Rows as Markdown and as CSV. Users' text stays text in both."""

import csv
import io
import re
from typing import Any

from pipelines.runtime.console.output import printable

Row = dict[str, Any]
WIDEST_COLUMN = 70  # one long cell should not make every line wrap


def _headings(rows: list[Row]) -> list[str]:
    return list(dict.fromkeys(key for row in rows for key in row))


def markdown(rows: list[Row]) -> str:
    """Write the rows as a Markdown table, padded so that it also reads well in a terminal."""
    columns = []
    for heading in _headings(rows):
        cells = [escaped(value) for value in (heading, *(row.get(heading) for row in rows))]
        width = min(WIDEST_COLUMN, max(3, *map(len, cells)))
        columns.append([cell.ljust(width) for cell in (cells[0], "-" * width, *cells[1:])])
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*columns, strict=True))


def escaped(value: Any) -> str:
    return "" if value is None else re.sub(r"([\\|<>*`&]|\](?=\())", r"\\\1", printable(str(value)))


def _inert(value: Any) -> Any:
    """Put a quote before text that starts like a formula, which a spreadsheet would run."""
    if not isinstance(value, str):
        return value
    text = value.encode(errors="backslashreplace").decode()  # a file's name need not be valid UTF-8
    if text.lstrip(" \n").startswith(("=", "+", "-", "@", "\t", "\r", "'")):
        return "'" + text
    return text


def as_csv(rows: list[Row]) -> str:
    text = io.StringIO()
    headings = _headings(rows)
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)  # the quotes tell a name like 007 from a number
    writer.writerow(map(_inert, headings))
    writer.writerows([_inert(row.get(key)) for key in headings] for row in rows)
    return text.getvalue()
