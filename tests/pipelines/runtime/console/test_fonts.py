"""Class names in other scripts are drawn with a font that has them."""

import numpy as np
import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from PIL import Image

from couplformer.tasks.confusion import matrix_figure
from data_prep.files import Location
from pipelines.runtime.console import fonts
from pipelines.runtime.console.sheets import sheet
from pipelines.runtime.tasks.mistakes import write_figure


@pytest.fixture
def installed(monkeypatch):
    """The list of the machine's fonts, which starts empty."""
    files = []
    monkeypatch.setattr(fonts, "_installed_files", lambda: files)
    monkeypatch.setattr(fonts, "_lacking", [])
    fonts._file_with.cache_clear()
    yield files
    fonts._file_with.cache_clear()


def font_of_squares(file, letters):
    """Write a font in which each of these letters is a filled square."""
    pen = TTGlyphPen(None)
    pen.moveTo((0, 0))
    for corner in [(0, 900), (900, 900), (900, 0)]:
        pen.lineTo(corner)
    pen.closePath()
    builder = FontBuilder(1000)
    builder.setupGlyphOrder([".notdef", "square"])
    builder.setupCharacterMap(dict.fromkeys(map(ord, letters), "square"))
    builder.setupGlyf({".notdef": TTGlyphPen(None).glyph(), "square": pen.glyph()})
    builder.setupHorizontalMetrics(dict.fromkeys([".notdef", "square"], (1000, 0)))
    builder.setupHorizontalHeader(ascent=900, descent=-100)
    builder.setupNameTable({"familyName": file.stem, "styleName": "Regular"})
    builder.setupOS2()
    builder.setupPost()
    builder.save(file)
    return str(file)


def caption(text):
    return np.asarray(sheet([Image.new("RGB", (8, 8), "white")], [text]).convert("L"))


def test_cyrillic_and_arabic_need_no_installed_font(installed, caplog):
    assert not np.array_equal(caption("кот"), caption("пёс")) and not np.array_equal(caption("قطة"), caption("كلب"))
    assert not caplog.text


def test_each_script_gets_the_font_that_has_it(installed, tmp_path, caplog):
    def confusion():
        write_figure(Location.of(tmp_path) / "confusion.png", names, lambda: matrix_figure(np.eye(2), names))
        return np.asarray(Image.open(tmp_path / "confusion.png").convert("L"))

    names = ["猫猫猫", "गाय"]
    without = [caption("is 猫 or गाय"), confusion()]
    assert caplog.text.count("No installed font has") == 1
    caplog.clear()
    fonts._file_with.cache_clear()
    installed += [font_of_squares(tmp_path / "Chinese.ttf", "猫"), font_of_squares(tmp_path / "Hindi.ttf", "गाय")]
    assert [part for _, part in fonts.stretches("is 猫 or गाय")] == ["is ", "猫", " or ", "गाय"]
    for boxes, squares in zip(without, [caption("is 猫 or गाय"), confusion()], strict=True):
        assert (squares == 0).sum() > (boxes == 0).sum() + 150
    assert not caplog.text
