"""Files that name the classes of masks or of YOLO's boxes: plain lists, tables of values, and colour maps."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from data_prep.errors import DataError
from data_prep.names import stem_of, suffix_of
from data_prep.sources.survey import Folder
from data_prep.sources.tables import text
from data_prep.text import filled_lines, read_lines, read_text

# Names and headings are compared without case, spaces or punctuation.
_FILE_NAME = re.compile(
    r"(label|mask|seg)?(class(es)?|labels?|categories|colou?rs?|palette)(names?|list|dict|map|mapping|colou?rs|ids)?"
    r"(seg)?|objectinfo150|id2label|label2id|names"
)
_STRUCTURED = (".json", ".yaml", ".yml")
_NAME_HEADINGS = ("name", "classname", "classnames", "labelname", "class", "classes", "label", "category", "title")
_VALUE_HEADINGS = ("pixelvalue", "value", "id", "idx", "index", "classid", "labelid", "classindex", "label", "class")
_COLOUR_HEADINGS = (("r", "g", "b"), ("red", "green", "blue"), ("rgb",), ("color",), ("colour",), ("hex",))
_TITLES = ("classes", "classname", "classnames", "classlist", "labels", "labelnames", "categories")
_GAP = r"[\s,;|:=()\[\]\"]"
_HEX = r"#[0-9a-fA-F]{6}\b"
_NUMBER = rf"(?:{_HEX}|-?\d+)"
_LINE = re.compile(rf"{_GAP}*((?:{_NUMBER}{_GAP}+)*)(.*?)((?:{_GAP}+{_NUMBER})*){_GAP}*")
TITLE_LINES = 3
LONGEST_LINE = 500
LARGEST_YAML = 1 << 20  # a larger file describes the images


class Entry(NamedTuple):
    name: str
    value: int | None = None
    colour: int | None = None  # 0xRRGGBB


class ClassList(NamedTuple):
    file: str
    entries: list[Entry]

    def names_by_value(self) -> dict[int, str]:
        """Number the classes as the file does, or else by their places in it, from 0."""
        return {place if one.value is None else one.value: one.name for place, one in enumerate(self.entries)}


def is_class_list(file: str) -> bool:
    suffix = suffix_of(file)
    has_the_name = _FILE_NAME.fullmatch(text.plain(stem_of(file))) is not None
    return suffix in (".names", ".labels") or (has_the_name and suffix in (*text.SUFFIXES, *_STRUCTURED))


def find(root: Folder) -> ClassList | None:
    return chosen_from(all_in(root))


def all_in(root: Folder) -> list[ClassList]:
    return among(root.all_others)


def among(files: list[str]) -> list[ClassList]:
    """Read those of the files that are class lists."""
    files = [file for file in files if is_class_list(file) and os.path.isfile(file)]
    found = [ClassList(file, entries) for file in files if (entries := _entries_in(file))]
    # A `labels.csv` may also be about the images.
    return [one for one in found if not re.search(r"\.(jpe?g|png|tiff?|bmp|npy)\b", one.entries[-1].name.lower())]


def chosen_from(lists: list[ClassList]) -> ClassList | None:
    """Of lists that agree, take one with colours, or else the one nearest to the top, or its longest copy."""
    if not lists:
        return None
    if rivals := contradiction(lists):
        raise DataError(f"{rivals[0].file} and {rivals[1].file} list different classes; correct or remove one")
    return _preferred(lists)


def _preferred(lists: list[ClassList]) -> ClassList:
    first = min(lists, key=lambda one: (one.entries[0].colour is None, one.file.count("/")))
    copies = [one for one in lists if os.path.basename(one.file) == os.path.basename(first.file)]
    return max([first, *copies], key=lambda one: len(one.entries))


def contradiction(lists: list[ClassList]) -> tuple[ClassList, ClassList] | None:
    chosen = _preferred(lists)
    return next(((chosen, other) for other in lists if not _agree(chosen, other)), None)


def _agree(first: ClassList, second: ClassList) -> bool:
    """Tell whether no colour and no value has two names. A list may be the shorter, or leave out the background."""
    one, other = first.entries[0], second.entries[0]
    if one.colour is not None and other.colour is not None:
        names = {entry.colour: text.plain(entry.name) for entry in first.entries}
        colours = {text.plain(entry.name): entry.colour for entry in first.entries}
        for entry in second.entries:
            name = text.plain(entry.name)
            if names.get(entry.colour, name) != name or (entry.colour not in names and name in colours):
                return False
        return True
    ours, theirs = (
        {value: text.plain(name) for value, name in listed.names_by_value().items()} for listed in (first, second)
    )
    if all(theirs.get(value, name) == name for value, name in ours.items()):
        return True
    in_order = [[name for _, name in sorted(names.items()) if name != "background"] for names in (ours, theirs)]
    is_a_copy = os.path.basename(first.file) == os.path.basename(second.file)
    return in_order[0] == in_order[1] and None in (one.value, other.value) and not is_a_copy


def load_yaml(file: str) -> Any:
    """Parse a YAML or JSON file with every value as text, since YAML would take the class `no` for False."""
    if os.path.getsize(file) > LARGEST_YAML:
        return None
    try:
        return yaml.load(read_text(file).replace("\t", " "), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError):
        return None


def _entries_in(file: str) -> list[Entry]:
    if suffix_of(file) in _STRUCTURED:
        return entries_of(load_yaml(file))
    for delimiter in text.DELIMITERS:
        rows = text.read_rows(Path(file), read_lines(file), text.Shape(delimiter, 0, [""], has_header=False))
        if entries := _under_a_header([row.cells for row in rows]):
            return entries
    lines = [line.strip(',;|"') for line in filled_lines(file) if not re.match(rf"(?!{_HEX})#", line)]
    lines = [line for line in lines if line]
    if any(len(line) > LONGEST_LINE for line in lines[1:]):
        return []
    return _with_numbers(lines) or _plain(lines, is_table=suffix_of(file) in (".csv", ".tsv"))


def entries_of(content: Any) -> list[Entry]:
    """Read parsed YAML or JSON: a list of names or of records, or a mapping between names and values or colours."""
    if isinstance(content, dict):
        for key in ("names", "classes", "labels", "categories", "id2label"):
            if isinstance(content.get(key), list | dict):
                return entries_of(content[key])
        if all(key.isdecimal() and isinstance(name, str) for key, name in content.items()):
            return [Entry(name, int(key)) for key, name in content.items()]
        return _with_numbers([f"{key}|{_flat(value)}" for key, value in content.items()])
    if not isinstance(content, list) or not content:
        return []
    if all(isinstance(one, dict) for one in content):
        header = list(content[0])
        return _under_a_header([header, *([_flat(one.get(key)) for key in header] for one in content)])
    return [Entry(name) for name in content] if all(isinstance(name, str) for name in content) else []


def _flat(value: Any) -> str:
    parts = value if isinstance(value, list) else [value]
    return " ".join(part for part in parts if isinstance(part, str))


def _under_a_header(rows: list[list[str]]) -> list[Entry]:
    for number, header in enumerate(rows[: TITLE_LINES + 1]):
        headings = [text.plain(cell) for cell in header]
        below = [cells + [""] * len(header) for cells in rows[number + 1 :]]
        columns = {heading: [cells[place] for cells in below] for place, heading in enumerate(headings)}
        whole = [one for one in _VALUE_HEADINGS if one in columns and all(map(_is_whole, columns[one]))]
        named = [one for one in _NAME_HEADINGS if one in columns and one not in whole[:1]]
        bands = next((one for one in _COLOUR_HEADINGS if set(one) <= columns.keys()), ())
        if not below or not named or not (whole or bands):
            continue
        entries = []
        for row, name in enumerate(columns[named[0]]):
            colour = _colour(" ".join(columns[band][row] for band in bands))
            entries.append(Entry(name, int(columns[whole[0]][row]) if whole else None, colour))
        if all(one.name and (whole or one.colour is not None) for one in entries):
            return entries
    return []


def _with_numbers(lines: list[str]) -> list[Entry]:
    """Read lines such as `1 road`, `road,1`, `128 64 128 road` and CVAT's `road:128,64,128::`."""
    parsed = [_entry_in(line) for line in lines]
    titles = next((number for number, entry in enumerate(parsed) if entry), len(lines))
    entries = [entry for entry in parsed if entry]
    if not entries or titles + len(entries) < len(lines) or titles > min(TITLE_LINES, len(entries) - 1):
        return []
    if all(one.colour is not None for one in entries):
        return entries
    # The numbers in `speed 30` and `speed 50` are part of the names.
    values = {one.value for one in entries}
    are_distinct = len(values) == len({one.name for one in entries}) == len(entries) and None not in values
    return entries if are_distinct and (values & {0, 1, 255} or re.search(r"[,;|:=\t]", lines[-1])) else []


def _entry_in(line: str) -> Entry | None:
    line = re.sub(r"(:\d+,\d+,\d+):.*", r"\1", line)  # VOC's parts and actions follow the colour
    if len(line) > LONGEST_LINE or not (match := _LINE.fullmatch(line)) or not match[2]:
        return None
    name = match[2]
    before, after = (re.findall(_NUMBER, match[group]) for group in (1, 3))
    if len(before) == 1 and len(after) == 1 and _is_whole(after[0]):  # `1 zone 2`
        return Entry(line[match.start(2) : match.end(3)], int(before[0])) if _is_whole(before[0]) else None
    for value, rest in _readings(before, after):
        colour = _colour(" ".join(rest))
        if (colour is not None or (value and not rest)) and all(map(_is_whole, value)):
            return Entry(name, int(value[0]) if value else None, colour)
    return None


def _readings(before: list[str], after: list[str]) -> Iterator[tuple[list[str], list[str]]]:
    """Yield the ways to divide a line's numbers into a value, if there is one, and a colour."""
    numbers = before + after
    if len(before) == 3:
        yield after[:1], before
    yield [], numbers
    yield numbers[:1], numbers[1:]


def _plain(lines: list[str], is_table: bool) -> list[Entry]:
    if len(lines) == 1:
        lines = [name.strip() for name in re.split(r"[,;\t|]", lines[0])]
    titles = _TITLES + _NAME_HEADINGS if is_table else _TITLES
    last_titles = [n for n, line in enumerate(lines[:TITLE_LINES]) if text.plain(line) in titles or line.endswith(":")]
    start = last_titles[0] + 1 if last_titles else 0
    return [Entry(name) for name in lines[start:] if name != "__ignore__"]  # LabelMe's, which has no value


def _is_whole(cell: str) -> bool:
    return re.fullmatch(r"-?\d{1,9}", cell) is not None


def _colour(written: str) -> int | None:
    if re.fullmatch(r"#?[0-9a-fA-F]{6}", written):
        return int(written[-6:], 16)
    bands = [int(band) for band in re.findall(r"\d{1,9}", written)]
    return bands[0] << 16 | bands[1] << 8 | bands[2] if len(bands) == 3 and max(bands) < 256 else None
