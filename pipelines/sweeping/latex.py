"""Tables as LaTeX that needs no package. Users' text stays text."""

import re
import unicodedata
from dataclasses import dataclass

from pipelines.runtime.console.output import printable

SYMBOLS = {letter: "\\" + letter for letter in "#%&_{}"} | {
    "$": r"{\char36}",  # \$ needs a font that a small installation lacks
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": "{}`",  # after ! or ? it would turn them upside down
    "[": "{[}",  # at the start of a row, these two would belong to the \\ before them
    "*": "{*}",
    "±": r"$\pm$",
    "ß": r"\ss{}",
}
ACCENTS = dict(zip("\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030c\u0327", "`'^~=u.\"rvc", strict=True))
NUMBER = re.compile(r"[-+]?[\d.]+(e[-+]?\d+)?( ± [\d.]+)?( \[.*\])?")


@dataclass(frozen=True)
class Table:
    caption: str
    rows: list[dict[str, str]]  # by heading
    best: int | None = None  # the number of the row to set in bold


def escaped(text: str) -> str:
    spelt = "".join(map(_letter, unicodedata.normalize("NFC", printable(text))))
    return re.sub(r"-(?=-)", "-{}", spelt)  # two hyphens would become a dash


def _letter(letter: str) -> str:
    if letter in SYMBOLS or letter.isascii():
        return SYMBOLS.get(letter, letter)
    base, *marks = list(unicodedata.normalize("NFD", letter))
    if base.isascii() and base.isalpha() and len(marks) == 1 and marks[0] in ACCENTS:
        return f"\\{ACCENTS[marks[0]]}{{{base}}}"
    # XeLaTeX and LuaLaTeX take any letter. pdfLaTeX would stop at it, so there its number is shown.
    return rf"\ifdefined\Umathcode{{{letter}}}\else{{[U+{ord(letter):04X}]}}\fi{{}}"


def tabular(table: Table) -> str:
    """Write the table for a paper to `\\input`. Its caption is a comment."""
    headings = list(dict.fromkeys(heading for row in table.rows for heading in row))
    sides = ""
    for heading in headings:
        is_numeric = all(NUMBER.fullmatch(row[heading]) for row in table.rows if row.get(heading))
        sides += "r" if is_numeric else "l"
    lines = [f"% {escaped(table.caption)}", rf"\begin{{tabular}}{{{sides}}}", r"\hline"]
    lines += [" & ".join(map(escaped, headings)) + r" \\", r"\hline"]
    for number, row in enumerate(table.rows):
        cells = [escaped(row.get(heading, "")) for heading in headings]
        if number == table.best:
            cells = [rf"\textbf{{{cell}}}" for cell in cells]
        lines.append(" & ".join(cells) + r" \\")
    return "\n".join([*lines, r"\hline", r"\end{tabular}", ""])


def document(tables: list[Table]) -> str:
    """Write a document that shows the tables, and compiles as it is."""
    lines = [r"\documentclass{article}", r"\setlength{\oddsidemargin}{-1cm}", r"\setlength{\textwidth}{18cm}"]
    lines.append(r"\begin{document}")
    for table in tables:
        lines += [r"\begin{table}[ht!]", r"\centering\small", rf"\caption{{{escaped(table.caption)}}}", r"\medskip"]
        lines += [tabular(table) + r"\end{table}", ""]
    return "\n".join([*lines, r"\end{document}", ""])
