"""The one place where the bytes of users' text files become text."""

import io
import logging
import re
from pathlib import Path
from typing import NamedTuple

from bs4.dammit import EncodingDetector, UnicodeDammit

ENCODINGS = ("utf-8", "windows-1252")  # tried in this order, unless the file names another
logging.getLogger("bs4.dammit").disabled = True  # it warns of an empty file, and names no file

# Any bytes are valid Windows-1252. Those of another script give these, which Western names do not have.
_GARBLED = re.compile(
    r"[^\0-\x7f]{3}"  # a run of special characters
    r"|^[^A-Za-z0-9]+$"  # nothing else
    r"|^[^\0-\x7fÀ-ÿŒœŠšŽžµ€£]"  # a sign as the first character
    r"|[^\0-ÿŒœŠšŽžŸ€–—‘’“”„…™]"  # what only another encoding has, or what is rare in this one
)
SAVE_AS_UTF_8 = "is neither UTF-8 nor Western European text; it may be Shift-JIS, GBK or Windows-1251. Save it as UTF-8"


class Decoded(NamedTuple):
    text: str
    encoding: str
    is_guessed: bool  # whether it is neither UTF-8 nor the encoding that the file names

    def garbles(self, name: str) -> bool:
        """Tell whether a name in this text shows that the guess cannot be trusted."""
        return self.is_guessed and not name.isascii() and bool(_GARBLED.search(name)) and name in self.text


def decode(content: bytes) -> Decoded:
    stated = EncodingDetector.find_declared_encoding(content)  # in an XML file's first line
    found = UnicodeDammit(content, known_definite_encodings=[stated] if stated else [], user_encodings=ENCODINGS)
    encoding = found.original_encoding or ""
    is_guessed = encoding not in ("utf-8", stated, found.detector.sniffed_encoding)
    return Decoded(found.unicode_markup or "", encoding, is_guessed)


def read_text(file: str | Path) -> str:
    return decode(Path(file).read_bytes()).text


def read_lines(file: str | Path) -> list[str]:
    """Read a file's lines with their ends, without the invisible marks that joined and pasted files have."""
    text = read_text(file).replace("\ufeff", "").replace("\u200b", "").replace("\x1a", "")
    return io.StringIO(text, newline=None).readlines()


def filled_lines(file: str | Path) -> list[str]:
    """Read the lines that are not empty, without the spaces round them."""
    return [line for line in map(str.strip, read_lines(file)) if line]
