"""Columns that mark one label each, with 0 and 1 or in the other ways that people write no and yes."""

import re
from collections.abc import Callable, Collection, Sequence

from data_prep.errors import DataError
from data_prep.names import words_in
from data_prep.sources.tables.text import plain

SPLIT_FLAGS = {"isvalid", "isval", "istest", "istrain", "istraining", "istrainingimg"}
# These may hold only 0 and 1 too, but describe the record and not the picture.
_NOT_LABELS = SPLIT_FLAGS | set(
    """train val valid validation test fold kfold index sex gender age patient subject channels reviewed verified
    checked reviewer annotator confidence""".split()  # noqa: SIM905
)
_YES = {"1", "true", "yes", "y", "x", "✓", "✔"}
_NO = {"0", "false", "no", "n", "-", ""}
_MINUS_ONE = "-1"
_MARKS = {*_YES, *_NO, _MINUS_ONE}
STRAY_SHARE = 0.02


def is_yes(cell: str) -> bool:
    return _simplified(cell) in _YES


def is_no(cell: str) -> bool:
    return _simplified(cell) in _NO


def are_marks(cells: Collection[str]) -> bool:
    """Tell whether cells say yes or no. A few stray values are allowed, so that they are reported."""
    strays = {cell for cell in set(cells) if _simplified(cell) not in _MARKS}
    count = sum(cell in strays for cell in cells) if strays else 0
    return sum(map(bool, cells)) > 4 * count and count <= max(1, STRAY_SHARE * len(cells))


def may_be_a_label(heading: str) -> bool:
    words = words_in(heading)
    return bool(heading) and plain(heading) not in _NOT_LABELS and words[:1] != ["unnamed"] and words[-1:] != ["id"]


def marked(rows: Sequence[Sequence[str]], headings: dict[int, str], place: Callable[[int], str]) -> list[list[str]]:
    """List the headings that each row marks. `place` names a row by its number, for a cell that is refused."""
    written = set[str]().union(*(map(row.__getitem__, headings) for row in rows))
    # Where no other way of saying no occurs, as in CelebA, -1 is no.
    allowed = _YES | (_NO if any(map(is_no, written)) else {_MINUS_ONE})
    wrong = {cell for cell in written if _simplified(cell) not in allowed}
    for number, row in enumerate(rows if wrong else []):
        for column in (column for column in headings if row[column] in wrong):
            problem = "is neither 0 nor 1. Correct it"
            if _simplified(row[column]) == _MINUS_ONE:
                problem = "marks an uncertain label in sets such as CheXpert. Replace each -1 by 0 or by 1"
            raise DataError(
                f"{place(number)}: {headings[column]!r} is {row[column]!r}, which {problem}, "
                "or name only the other columns with --label-column."
            )
    yes = set(filter(is_yes, written))
    return [[heading for column, heading in headings.items() if row[column] in yes] for row in rows]


def _simplified(cell: str) -> str:
    return re.sub(r"(?<=\d)[.,]0+$", "", cell.lower())
