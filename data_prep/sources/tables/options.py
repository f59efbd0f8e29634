"""What a user can say about a table, where it is not clear from the table."""

from dataclasses import dataclass
from pathlib import Path

from data_prep.errors import DataError
from data_prep.names import some_of
from data_prep.sources.tables import text


@dataclass(frozen=True)
class TableOptions:
    """A column is given by its heading, or by its number from 1."""

    image_column: str | None = None
    label_column: str | None = None  # or several 0/1 columns: `cat,dog`, or `first..last`
    split_column: str | None = None
    group_column: str | None = None
    image_folder: str | None = None  # absolute, or relative to the table
    single_label: bool = False  # a label such as `red,blue` is one class
    multi_label: bool = False  # an image may have any number of labels, even if few or none have several

    def __post_init__(self) -> None:
        if self.single_label and self.multi_label:
            raise DataError("--single-label and --multi-label contradict each other; pass one of them")


def column_named(file: Path, header: list[str], name: str) -> int:
    if name in header:
        return header.index(name)
    headings = [text.plain(heading) for heading in header]
    if text.plain(name) and text.plain(name) in headings:
        return headings.index(text.plain(name))
    if name.isdecimal() and 1 <= int(name) <= len(header):
        return int(name) - 1
    raise DataError(f"{file} has no column {name!r}; its columns are {some_of(header, most=20)}")


def columns_named(file: Path, header: list[str], names: str) -> list[int]:
    """Find the columns in a list such as `cat,dog` or `3..7,9`."""
    if names.casefold() in map(str.casefold, header):  # a heading may have a comma of its own
        return [column_named(file, header, names)]
    columns: set[int] = set()
    for part in names.strip(", ").split(","):
        ends = [column_named(file, header, name.strip()) for name in part.split("..")]
        columns.update(range(min(ends), max(ends) + 1))
    return sorted(columns)
