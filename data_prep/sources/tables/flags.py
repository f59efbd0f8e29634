"""Columns that mark one label each, with 0 and 1 or in the other ways that people write no and yes."""

import re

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
_ZERO_DECIMALS = re.compile(r"(?<=\d)[.,]0+$")
STRAY_SHARE = 0.02


def is_yes(cell: str) -> bool:
    return _simplified(cell) in _YES


def is_no(cell: str) -> bool:
    return _simplified(cell) in _NO


def is_label_column(heading: str, cells: list[str]) -> bool:
    """Tell whether a column marks a label. One with a few stray values does, so that they are reported."""
    words = words_in(heading)
    if not heading or plain(heading) in _NOT_LABELS or words[:1] == ["unnamed"] or words[-1:] == ["id"]:
        return False
    marks, strays = _count_marks(cells)
    return marks > 3 * strays and strays <= max(1, STRAY_SHARE * len(cells))


def is_mostly_marks(cells: list[str]) -> bool:
    marks, strays = _count_marks(cells)
    return marks > strays


def first_problem(headings: list[str], rows: list[list[str]]) -> tuple[int, str] | None:
    """Find the first row with a cell that is neither yes nor no, and say what is wrong with it."""
    written = {_simplified(cell) for cell in set().union(*rows)}
    # Where no other way of saying no occurs, as in CelebA, -1 is no.
    allowed = _YES | ({_MINUS_ONE} if written.isdisjoint(_NO) else _NO)
    if written <= allowed:
        return None
    number, heading, cell = next(
        (number, heading, cell)
        for number, row in enumerate(rows)
        for heading, cell in zip(headings, row, strict=True)
        if _simplified(cell) not in allowed
    )
    if _simplified(cell) == _MINUS_ONE:
        problem = "which marks an uncertain label in sets such as CheXpert. Replace each -1 by 0 or by 1"
    else:
        problem = "which is neither 0 nor 1. Correct it"
    return number, f"{heading!r} is {cell!r}, {problem}, or name only the other columns with --label-column."


def _simplified(cell: str) -> str:
    return _ZERO_DECIMALS.sub("", cell.lower()) if len(cell) > 1 else cell.lower()


def _count_marks(cells: list[str]) -> tuple[int, int]:
    """Count the filled cells that are marks, and those that are not."""
    known = _YES | _NO | {_MINUS_ONE}
    strays = {cell for cell in set(cells) if _simplified(cell) not in known}
    count = sum(cell in strays for cell in cells)
    return sum(map(bool, cells)) - count, count
