"""A report as one HTML page that needs no other file, and a sweep's sections of it. A workflow adds its own."""

import base64
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from data_prep.files import Location
from pipelines.runtime.console.tables import Row
from pipelines.sweeping import latex, presentation

TEMPLATE = Path(__file__).with_name("page.html")
PAGE = "report.html"
FIGURES = {
    "results.png": "Each setting's results. The bars are standard deviations",
    "test.png": "Each setting's results on test. The bars are standard deviations",
    "cost.png": "Each setting's score against its cost. The bars are standard deviations",
    "curves.png": "Each setting over training. The bands are standard deviations",
}


@dataclass
class Section:
    title: str
    tables: list[list[Row]]
    figures: dict[str, bytes] = field(default_factory=dict)  # PNG files by caption
    note: str = ""
    captioned: list[latex.Table] = field(default_factory=list)


def render(title: str, about: str, sections: list[Section]) -> str:
    import jinja2

    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"cell": _cell, "headings": _headings, "base64": lambda png: base64.b64encode(png).decode()}
    sections = [section for section in sections if any(section.tables) or section.captioned]
    return environment.from_string(TEMPLATE.read_text("utf-8")).render(title=title, about=about, sections=sections)


def set_up_section(title: str, shared: list[Row], differing: list[Row]) -> Section:
    return Section(title, [shared, differing], note=presentation.differences_note(differing))


def sweep_sections(report: dict[str, Any], folder: Location, titles: tuple[str, str]) -> list[Section]:
    """Make the sections on a sweep's set-up and on its results. `folder` has its figures."""
    figures = {caption: file.read() for name, caption in FIGURES.items() if (file := folder / name).is_file()}
    if presentation.split_of(report) == "test":  # then the two figures of results are the same
        figures.pop(FIGURES["test.png"], None)
    note = f"{presentation.best_sentence(report)} {report['published']}".strip()
    return [
        set_up_section(titles[0], report.get("set_up", []), report.get("conditions", [])),
        Section(titles[1], [], figures, note, list(presentation.latex_tables(report).values())),
    ]


def _headings(rows: list[Row]) -> list[str]:
    return list(dict.fromkeys(key for row in rows for key, value in row.items() if value is not None))


def _cell(value: Any) -> str:
    if value is None:
        return ""
    return f"{value:.4g}" if isinstance(value, float) else str(value)
