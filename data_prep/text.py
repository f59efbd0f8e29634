"""The one place where the bytes of users' text files become text.

A file is UTF-8, unless it states another encoding. None is guessed: the same bytes are valid in many code pages.
"""

import codecs
import io
import re
from pathlib import Path
from typing import NamedTuple

UNREADABLE = "\ufffd"  # stands for bytes that are not UTF-8, which do no harm in a column that is not used
SAVE_AS_UTF_8 = (
    "is not UTF-8, and its bytes do not tell whether it is Windows-1252, Windows-1250, GBK or another encoding. "
    'Save it as UTF-8: in Excel as "CSV UTF-8", or with `iconv -f ITS_ENCODING -t UTF-8`'
)
_XML_DECLARATION = re.compile(rb"""\s*<\?xml[^>]*encoding=["']([\w-]+)""")


class Decoded(NamedTuple):
    text: str
    is_whole: bool

    def garbles(self, name: str) -> bool:
        """Tell whether a name from this text cannot be trusted. Bytes of another encoding can be UTF-8 by chance."""
        return not self.is_whole and not name.isascii() and (UNREADABLE in name or name in self.text)


def decode(content: bytes) -> Decoded:
    encoding = "utf-8-sig"
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif declared := _XML_DECLARATION.match(content):
        encoding = declared[1].decode()
    try:
        return Decoded(content.decode(encoding), True)
    except (UnicodeError, LookupError):
        text = content.decode("utf-8-sig", "replace")
        return Decoded(text, UNREADABLE not in text)


def read_text(file: str | Path) -> str:
    return decode(Path(file).read_bytes()).text


def read_lines(file: str | Path) -> list[str]:
    """Read a file's lines with their ends, without the invisible marks that joined and pasted files have."""
    text = read_text(file).replace("\ufeff", "").replace("\u200b", "").replace("\x1a", "")
    return io.StringIO(text, newline=None).readlines()


def filled_lines(file: str | Path) -> list[str]:
    """Read the lines that are not empty, without the spaces round them."""
    return [line for line in map(str.strip, read_lines(file)) if line]
