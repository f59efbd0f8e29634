"""Drawing users' names in any script. Each stretch of a text gets an installed font that has its letters."""

import contextlib
import functools
import logging
import os
import warnings
from collections.abc import Iterable, Iterator
from importlib.metadata import distribution
from typing import Any

from PIL import ImageDraw, ImageFont

from data_prep.files import cache_home

log = logging.getLogger(__name__)

USUAL_FONT = "matplotlib/mpl-data/fonts/ttf/DejaVuSans.ttf"  # it has Latin, Greek, Cyrillic, Arabic and Hebrew
UNUSUAL_STYLES = ("bold", "italic", "oblique", "serif", "mono", "light", "thin", "black", "condensed")


class Lettering:
    """Measures and draws one line of text on a Pillow image."""

    def __init__(self, size: int) -> None:
        self.size = size

    def length(self, text: str) -> float:
        return sum(_font(file, self.size).getlength(part) for file, part in stretches(text))

    def draw(self, pen: ImageDraw.ImageDraw, left: float, top: float, text: str, fill: str, **style: Any) -> None:
        for file, part in stretches(text):
            font = _font(file, self.size)
            pen.text((left, top + self.size), part, fill, font, anchor="ls", **style)
            left += font.getlength(part)


def stretches(text: str) -> list[tuple[str, str]]:
    """Cut a text into parts, each with its font's file. A font is kept as long as it can be, so that letters join."""
    if text.isascii():
        return [(_usual_file(), text)]
    found: list[tuple[str, str]] = []
    for letter in text:
        if found and ord(letter) in _letters_of(found[-1][0]):
            found[-1] = found[-1][0], found[-1][1] + letter
        else:
            found.append((_file_with(letter), letter))
    return found


@contextlib.contextmanager
def in_figures(names: Iterable[str]) -> Iterator[None]:
    """Let the matplotlib figures that are made and saved in this block show these names."""
    font_manager = _font_manager()
    from matplotlib import rc_context

    files = dict.fromkeys([_usual_file(), *(file for name in names for file, _ in stretches(name))])
    for file in list(files)[1:]:
        font_manager.fontManager.addfont(file)
    families = [font_manager.get_font(file).family_name for file in files]
    with rc_context({"font.family": families}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # `_file_with` has said so, once
        yield


@functools.cache
def _file_with(letter: str) -> str:
    if ord(letter) in _letters_of(_usual_file()):
        return _usual_file()
    for file in _installed_files():
        if ord(letter) in _letters_of(file):
            return file
    _warn_once(letter)
    return _usual_file()


_lacking: list[str] = []


def _warn_once(letter: str) -> None:
    if not _lacking:
        log.warning(
            "No installed font has %r (U+%04X), so pictures show boxes for such letters; the tables have the names. "
            "On Debian or Ubuntu, install fonts-noto-core and fonts-noto-cjk.",
            letter,
            ord(letter),
        )
    _lacking.append(letter)


@functools.cache
def _installed_files() -> list[str]:
    """List the machine's fonts, with the plain styles first."""
    files = _font_manager().findSystemFonts()
    return sorted(
        files, key=lambda file: (sum(word in os.path.basename(file).lower() for word in UNUSUAL_STYLES), file)
    )


@functools.cache
def _letters_of(file: str) -> frozenset[int]:
    try:
        _font(file, 12)  # this refuses fonts of one fixed size, such as coloured emoji
        return frozenset(_font_manager().get_font(file).get_charmap())
    except (OSError, RuntimeError):
        return frozenset()


@functools.cache
def _usual_file() -> str:
    return str(distribution("matplotlib").locate_file(USUAL_FONT))


@functools.lru_cache(maxsize=32)
def _font(file: str, size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(file, size)


def _font_manager() -> Any:
    # A run leaves nothing in the home folder, where matplotlib would make its own.
    os.environ.setdefault("MPLCONFIGDIR", str(cache_home() / "matplotlib"))
    from matplotlib import font_manager

    return font_manager
