"""What a user can say about a table, where it is not clear from the table."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TableOptions:
    """A column is given by its heading, or by its number from 1."""

    image_column: str | None = None
    label_column: str | None = None
    split_column: str | None = None
    group_column: str | None = None
    image_folder: str | None = None  # absolute, or relative to the table
    single_label: bool = False  # a label such as `red,blue` is one class
