"""The one place where the bytes of users' text files become text."""

import io
import logging
from pathlib import Path
from typing import NamedTuple

from bs4.dammit import EncodingDetector, UnicodeDammit

ENCODINGS = ("utf-8", "windows-1252")  # tried in this order, unless the file names another
logging.getLogger("bs4.dammit").disabled = True  # it warns of an empty file, and names no file


class Decoded(NamedTuple):
    text: str
    encoding: str
    is_guessed: bool  # whether it is neither Unicode nor the encoding that the file names


def decode(content: bytes) -> Decoded:
    stated = EncodingDetector.find_declared_encoding(content)  # in an XML file's first line
    found = UnicodeDammit(content, known_definite_encodings=[stated] if stated else [], user_encodings=ENCODINGS)
    encoding = found.original_encoding or ""
    return Decoded(found.unicode_markup or "", encoding, encoding != stated and not encoding.startswith("utf"))


def read_text(file: str | Path) -> str:
    return decode(Path(file).read_bytes()).text


def read_lines(file: str | Path) -> list[str]:
    """Read a file's lines with their ends, without the invisible marks that joined and pasted files have."""
    text = read_text(file).replace("\ufeff", "").replace("\u200b", "").replace("\x1a", "")
    return io.StringIO(text, newline=None).readlines()


def filled_lines(file: str | Path) -> list[str]:
    """Read the lines that are not empty, without the spaces round them."""
    return [line for line in map(str.strip, read_lines(file)) if line]
