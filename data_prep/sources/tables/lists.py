"""Cells that list several labels: telling them from long class names, and taking them apart."""

import ast
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

from data_prep.names import some_of

PUNCTUATION = r"\s*[,;|]\s*"
# Class names have these too (`T-shirt/top`, `hot dog`), so they take more evidence.
JOINERS = r"\s*[+/&]\s*"
SPACES = r"\s+"
NUMBERS = " +"  # between numbers, a space needs no further evidence
_QUOTED = re.compile(r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'""")
_STRINGS = re.compile(r"""\[\s*['"].*\]""")
_BRACKETED = re.compile(r"""\[.*\]|\{.*\}|\(\s*(['"].*|[\d\s,]*)\)""")


def evident_list(labels: set[str]) -> tuple[str, str] | None:
    """Find a label that is a list of other labels, as `red,blue` is and `tench, Tinca` is not, after its separator."""
    ordered = sorted(labels)
    if all(re.fullmatch(r"\d+( +\d+)*", label) for label in ordered):
        numbers = [label.split() for label in ordered]
        if have_label_numbers([["", *found] for found in numbers]):
            return NUMBERS, max(ordered, key=lambda label: label.count(" "))
    for separator in (PUNCTUATION, JOINERS, SPACES):
        if label := punctuated_list(ordered) if separator == PUNCTUATION else _list_of_words(ordered, separator):
            return separator, label
    return None


def words_combine_freely(labels: set[str], separator: str) -> bool:
    """Tell whether words are combined in too many ways to be names. `hot`, `dog` and `hot dog` are not."""
    if separator == NUMBERS:
        return True
    parts = [_parts(label, separator) for label in labels]
    lists = [found for found in parts if len(found) > 1]
    made_of_labels = sum(found <= labels for found in lists)
    return (made_of_labels > 2 and 2 * made_of_labels > len(lists)) or len(labels) >= 2 * len(set().union(*parts))


def looks_like_a_list(label: str) -> bool:
    """Tell whether a label has punctuation that few class names have."""
    return bool(re.search("[;|]", label) or _BRACKETED.fullmatch(label))


def split_cells(cells: set[str], separator: str) -> dict[str, list[str]]:
    """Map each cell of a column to its labels."""
    if separator == PUNCTUATION and any(re.search("[;|]", cell) for cell in cells):
        # Beside these, a comma may belong to a name, as in `tench, Tinca tinca; carp`.
        names = {name for cell in cells for name in _split(cell, "[;|]")}
        if not punctuated_list(sorted(names)):
            separator = "[;|]"
    lists = {cell: _split(cell, separator) for cell in cells}
    if are_vectors(list(lists.values())):
        return {cell: list(map(str, ones_in(vector))) for cell, vector in lists.items()}
    return lists


def have_label_numbers(rows: list[list[str]]) -> bool:
    """Tell whether rows are such as `a.jpg 3` and `b.jpg 0 7`. Rows of boxes have at least four numbers."""
    lists = [list(filter(None, row[1:])) for row in rows]
    lengths = set(map(len, lists)) - {0}
    are_labels = all(len(set(found)) == len(found) and all(map(str.isdecimal, found)) for found in lists)
    have_no_gaps = all(row[1 : 1 + len(found)] == found for row, found in zip(rows, lists, strict=True))
    return are_labels and have_no_gaps and len(lengths) > 1 and min(lengths) < 4


def choices_in(cell: str) -> list[str] | None:
    """Read a cell such as Label Studio's `{"choices": ["a", "b"]}`. Return None if the cell holds no JSON object.

    Raise a ValueError that names the keys of any other object.
    """
    if not re.match(r"""\[?\s*\{\s*["']\w*["']\s*:""", cell):
        return None
    try:
        content = ast.literal_eval(cell) if re.match(r"[\[{\s]*'", cell) else json.loads(cell)  # pandas writes Python
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise ValueError("JSON that is not valid") from None
    labels = []
    for record in content if isinstance(content, list) else [content]:
        keys = list(record) if isinstance(record, dict) else []
        found = record[keys[0]] if keys in (["choices"], ["labels"], ["taxonomy"]) else None
        if not isinstance(found, list):
            raise ValueError(f"JSON with the keys {some_of(keys, most=12)}")
        labels += ["/".join(map(str, one)) if isinstance(one, list) else str(one) for one in found]
    return [unicodedata.normalize("NFC", label.strip()) for label in labels]


def are_vectors(lists: Sequence[Sequence[object]]) -> bool:
    """Tell whether lists such as `[0, 1, 1]` have a place for each class, and do not name the classes 0 and 1."""
    values = {str(value) for found in lists for value in found}
    repeat = any(len(set(found)) < len(found) for found in lists)
    return repeat and len(set(map(len, lists))) == 1 and values <= {"0", "1", "0.0", "1.0", "False", "True"}


def ones_in(vector: Sequence[object]) -> list[int]:
    return [place for place, value in enumerate(vector) if str(value) in ("1", "1.0", "True")]


def _split(cell: str, separator: str) -> list[str]:
    if not _BRACKETED.fullmatch(cell):
        names = [_unquoted(name.strip()) for name in re.split(separator, cell)]
    elif (inside := cell[1:-1].strip()).startswith(("'", '"')):
        # NumPy prints no commas between the strings, and Python would join them into one.
        names = [_unquoted(name) for name in _QUOTED.findall(inside)]
    else:
        names = re.split(r"[\s,]" if re.fullmatch(r"[\d\s.,]*", inside) else PUNCTUATION, inside)
    return [name.strip() for name in names if name.strip()]


def _unquoted(name: str) -> str:
    """Read a JSON or Python string. Anything else is a name already."""
    if not _QUOTED.fullmatch(name):
        return name
    try:
        return json.loads(name) if name.startswith('"') else ast.literal_eval(name)
    except (ValueError, SyntaxError):
        return name[1:-1]


def punctuated_list(labels: list[str]) -> str | None:
    """Find a list whose parts all occur in other labels too."""
    parts = {label: _parts(label, PUNCTUATION) for label in labels}
    if _are_compound_names(labels):
        return None
    uses = Counter(part for found in parts.values() for part in found)
    lists = [label for label in labels if len(parts[label]) > 1 or _STRINGS.fullmatch(label)]
    evident = [label for label in lists if _STRINGS.fullmatch(label) or all(uses[part] > 1 for part in parts[label])]
    return evident[0] if evident and 10 * len(evident) >= len(lists) else None


def _are_compound_names(labels: list[str]) -> bool:
    """Tell whether every label is a pair such as `apple, ripe`, whose halves never change places."""
    pairs = [re.split(r"\s*,\s*", label) for label in labels]
    if any(len(pair) != 2 for pair in pairs) or any(re.search(r"[\[{;|]", label) for label in labels):
        return False
    return {first for first, _ in pairs}.isdisjoint(second for _, second in pairs)


def _list_of_words(labels: list[str], separator: str) -> str | None:
    """Find a list with a separator that names have too (`orange juice`), which takes more evidence."""
    parts = {label: _parts(label, separator) for label in labels}
    lists = [label for label in labels if len(parts[label]) > 1]
    alone = {label for label in labels if not re.search(separator, label)}  # the grade `3+3` is not the label `3`
    made_of_labels = [label for label in lists if parts[label] <= alone]
    if 2 * len(made_of_labels) > len(lists):
        return made_of_labels[0]
    # Tags combine freely: into more labels than there are tags, and of many lengths.
    outnumber_words = len(labels) > len(set().union(*parts.values()))
    return lists[0] if lists and outnumber_words and len(set(map(len, parts.values()))) > 2 else None


def _parts(label: str, separator: str) -> set[str]:
    return {part.strip("'\" ") for part in re.split(separator, label.strip("[]{}"))} - {""}
