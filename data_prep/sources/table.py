"""A CSV or TSV of paths and labels, as spreadsheets save it, with optional `split` and `group` columns."""

import codecs
import csv
import io
import itertools
import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from data_prep.errors import DataError
from data_prep.listing import Item, Listing, entries, file_item
from data_prep.names import SPLIT_NAMES, is_clutter, is_image_name

SUFFIXES = (".csv", ".tsv", ".txt", ".tab")
DELIMITERS = ",;\t|"
SPREADSHEET_ERROR = re.compile(r"#(N/A|DIV/0!|VALUE!|REF!|NAME\?|NUM!|NULL!)")
HEADER_WITHIN_ROWS = 30
# In order of preference; compared without case, spaces or punctuation.
COLUMNS = {
    "path": ("path", "imagepath", "filepath", "filename", "file", "image", "imagefile", "imagename", "img"),
    "label": ("label", "labels", "class", "classname", "category", "target"),
    "split": ("split", "subset", "set", "partition"),
    "group": ("group", "groupid"),
}

Row = dict[str, str]


def matches(path: Path) -> bool:
    return path.is_file() and path.suffix.lower() in SUFFIXES


def tables_in(folder: Path) -> list[Path]:
    """List the files in a folder that are tables with a path and a label column."""
    return [file for file in entries(folder) if matches(file) and _has_header(file)]


def _has_header(file: Path) -> bool:
    with open(file, "rb") as opened:
        start = opened.read(1 << 16)
    return _find_header(_decode(start, errors="ignore")) is not None


def read(file: Path, work: Path) -> Listing:
    if not file.is_file():
        raise DataError(f"{file} is a folder; give the CSV or TSV file itself")
    items: dict[str, tuple[int, str, Item]] = {}
    repeats = 0
    for line, row in _rows(file):
        where = f"{file}, line {line}"
        if empty := [column for column in ("path", "label", "split") if row.get(column) == ""]:
            raise DataError(f"{where}: the {empty[0]} is empty")
        if SPREADSHEET_ERROR.fullmatch(row["label"]) or re.search(r"[\x00-\x1f]", row["label"]):
            raise DataError(f"{where}: the label {row['label']!r} is a spreadsheet error or holds a control character")
        if "split" in row and row["split"].lower() not in SPLIT_NAMES:
            raise DataError(f"{where}: the split {row['split']!r} is none of train, val and test")
        split = SPLIT_NAMES.get(row.get("split", "").lower())
        name = row["path"].replace("\\", "/")
        label, group = (unicodedata.normalize("NFC", row.get(column, "")) for column in ("label", "group"))
        item = file_item(_locate(file.parent, name), name, 0, split, group or None)
        first_line, first_label, first = items.setdefault(item.path, (line, label, item))
        if (first_label, first.split) != (label, split):
            raise DataError(f"{where}: {name} is also on line {first_line}, with another label or split")
        if first_line != line:
            repeats += 1
    if not items:
        raise DataError(f"{file} lists no images")

    names = _class_names({label for _, label, _ in items.values()})
    classes = list(dict.fromkeys(names.values()))
    numbers = {name: number for number, name in enumerate(classes)}
    # Sorted, so that reordering the rows does not change the set.
    listed = sorted(
        (item._replace(label=numbers[names[label]]) for _, label, item in items.values()), key=lambda i: i.name
    )
    return Listing(classes, listed, warnings=list(_warnings(classes, listed, repeats)))


def listed_files(file: Path) -> Iterator[str]:
    return (_locate(file.parent, row["path"].replace("\\", "/")) for _, row in _rows(file) if row["path"])


def _rows(file: Path) -> Iterator[tuple[int, Row]]:
    """Yield each row that lists an image, with its line number."""
    text = _decode(file.read_bytes())
    found = _find_header(text) or _guess_headless(text)
    if found is None:
        first = text.strip().partition("\n")[0][:80]
        raise DataError(f"{file} needs a header row with `path` and `label` columns; it starts with {first!r}")
    delimiter, skip, header = found
    columns = _columns(header)
    if doubled := [name for name, at in columns.items() if list(map(_plain, header)).count(_plain(header[at])) > 1]:
        raise DataError(f"{file} has more than one {doubled[0]} column")
    reader = _reader(text, delimiter)
    try:
        for cells in itertools.islice(reader, skip, None):
            cells = [_clean(cell) for cell in cells]
            row = {name: cells[at] if at < len(cells) else "" for name, at in columns.items()}
            is_comment = len(cells) > 0 and cells[0].startswith("#") and not is_image_name(row["path"])
            if not any(row.values()) or is_comment or _columns(cells) == columns or _is_clutter_path(row["path"]):
                continue
            if any(cells[len(header) :]):
                problem = f"more cells than the header; put quotes round a value that holds {delimiter!r}"
                raise DataError(f"{file}, line {reader.line_num}: {problem}")
            if "\n" in row["label"] + row["path"]:
                raise DataError(f"{file}, line {reader.line_num}: a cell spans lines; is a quote left open above?")
            yield reader.line_num, row
    except csv.Error as error:
        raise DataError(f"{file}, line {reader.line_num}: {error}") from error


def _is_clutter_path(path: str) -> bool:
    return is_clutter(path.replace("\\", "/").rsplit("/", 1)[-1])


def _decode(content: bytes, errors: str = "strict") -> str:
    """Decode UTF-8 or UTF-16, or else the Windows code page that Excel's plain "CSV" uses."""
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode("utf-16", "replace")
    if b"\0" in content[:2]:
        return content.decode("utf-16-be" if content[0] == 0 else "utf-16-le", "replace")
    try:
        return content.decode("utf-8-sig", errors)
    except UnicodeDecodeError:
        return content.decode("cp1252", "replace")


def _reader(text: str, delimiter: str) -> "csv._reader":  # type: ignore[name-defined]
    return csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)


def _first_rows(text: str) -> Iterator[tuple[str, int, list[str]]]:
    for delimiter in DELIMITERS:
        try:
            for number, cells in enumerate(itertools.islice(_reader(text[: 1 << 16], delimiter), HEADER_WITHIN_ROWS)):
                yield delimiter, number, cells
        except csv.Error:
            continue


def _find_header(text: str) -> tuple[str, int, list[str]] | None:
    """Return the delimiter, the number of rows up to and including the header, and the header."""
    for delimiter, number, cells in _first_rows(text):
        if {"path", "label"} <= _columns(cells).keys():
            return delimiter, number + 1, cells
    return None


def _guess_headless(text: str) -> tuple[str, int, list[str]] | None:
    """Make up a header for a table of two columns, of which one holds image names."""
    for delimiter, number, cells in _first_rows(text):
        kinds = ["path" if is_image_name(_clean(cell)) else "label" for cell in cells]
        if number == 0 and sorted(kinds) == ["label", "path"]:
            return delimiter, 0, kinds
    return None


def _columns(header: list[str]) -> dict[str, int]:
    plain = [_plain(cell) for cell in header]
    found = {name: [plain.index(word) for word in words if word in plain] for name, words in COLUMNS.items()}
    return {name: places[0] for name, places in found.items() if places}


def _plain(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell.lower())


def _clean(cell: str) -> str:
    return cell.strip().strip("\ufeff\u200b\x1a").strip()


def _locate(folder: Path, name: str) -> str:
    """Find a listed file. macOS spells accents in file names differently from a spreadsheet."""
    if name.isascii():
        return os.path.normpath(os.path.join(folder, name))
    spellings = (name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name))
    paths = [os.path.normpath(os.path.join(folder, spelling)) for spelling in spellings]
    return next(filter(os.path.exists, paths), paths[0])


def _class_names(labels: set[str]) -> dict[str, str]:
    """Map each label as written to its class, in class order. Numbers sort as numbers, and `1.0` is `1`."""
    numbers = {label: _whole_number(label) for label in labels}
    if None in numbers.values():
        return {label: label for label in sorted(labels)}
    return dict(sorted(((label, str(number)) for label, number in numbers.items()), key=lambda p: (int(p[1]), p[1])))


def _whole_number(label: str) -> str | None:
    """Write a label in plain digits, or return None if it is not a whole number.

    Leading zeros stay, since `007` may be a code. `1,000` is ambiguous, and so stays text.
    """
    label = unicodedata.normalize("NFKC", label)
    if found := re.fullmatch(r"(-?[0-9]{1,18})([.,]0{1,2})?", label):
        return found[1]
    is_scientific = re.fullmatch(r"[0-9](\.[0-9]+)?[eE]\+0?[0-9]", label)
    return str(int(float(label))) if is_scientific and float(label).is_integer() else None


def _warnings(classes: list[str], items: list[Item], repeats: int) -> Iterator[str]:
    if repeats:
        yield f"{repeats} row(s) repeat an earlier one and were counted once"
    spellings: dict[str, list[str]] = {}
    for name in classes:
        simplified = " ".join(unicodedata.normalize("NFKC", name).casefold().split()).lstrip("0").rstrip(".,;")
        spellings.setdefault(simplified, []).append(name)
    for alike in spellings.values():
        if len(alike) > 1:
            yield f"The labels {' and '.join(map(repr, alike))} look alike but are separate classes"
    words = [name for name in classes if not _whole_number(name)]
    if 0 < len(words) < len(classes) / 2:
        yield f"Most labels are numbers, but {words[0]!r} is not; it is a class of its own"
    splits_of: dict[str, set[str | None]] = {}
    for item in items:
        if item.group:
            splits_of.setdefault(item.group, set()).add(item.split)
    if straddling := [group for group, splits in splits_of.items() if len(splits) > 1]:
        yield f"The split column puts {len(straddling)} group(s) in more than one split, such as {straddling[0]!r}"
