"""The `report` stage: one HTML page that needs no other file, of what the stages before it found.

Its tables of scores are also written as LaTeX.
"""

import base64
import html
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from couplformer.benchmark.report import COLUMNS, noise_warnings
from pipelines.runtime.config import metrics
from pipelines.runtime.console.output import first_names
from pipelines.runtime.errors import UsageError
from pipelines.runtime.inputs.seen_images import caveats
from pipelines.runtime.storage.run_folder import RunFolder
from pipelines.runtime.tracking.client import shows_images
from pipelines.sweeping import latex, presentation
from pipelines.workflows import comparison
from pipelines.workflows.definition import Workflow
from pipelines.workflows.work import DoneStage, StageContext, Value, Work

TEMPLATE = Path(__file__).with_name("page.html")
LATEX = "tables.tex"
HIDDEN = ("mlflow_run_id", "out", "checked_shapes", "stopped_early")
FIGURES = {
    "results.png": "Each setting's results",
    "test.png": "Each setting's results on test",
    "curves.png": "Each setting over training",
    "confusion.png": "True and predicted classes",
    "mistakes.png": "The worst mistakes",
    "depth.png": "Locality by depth",
    "maps.png": "The attention maps of one image",
    "factors.png": "The row and column maps",
    "query.png": "One query's attention",
    "resolution.png": "Time and memory against resolution",
}


@dataclass
class Section:
    title: str
    tables: list[list[Value]]
    figures: dict[str, bytes] = field(default_factory=dict)  # PNG files by caption
    note: str = ""
    captioned: list[latex.Table] = field(default_factory=list)


class Report(Work):
    marker = "report.html"

    def __init__(self, settings: dict[str, Any], workflow: Workflow, shown: list[DoneStage]) -> None:
        self.title = str(settings.pop("title", workflow.common.name))
        self.about = workflow.about
        self.shown = shown
        if settings:
            raise UsageError(f"{min(settings)} is not one of its keys. They are title and after.")

    def identity(self) -> Any:
        return [self.title, self.about, [(stage.folder.name, stage.value) for stage in self.shown]]

    def run(self, context: StageContext) -> Value:
        from pipelines.workflows.curves import as_file, curves_figure  # matplotlib is slow to import

        file = context.folder / self.marker
        value = {"out": file.uri}
        if tables := latex_tables(self.shown):
            (context.folder / LATEX).write(latex.document(tables).encode())
            value["latex"] = (context.folder / LATEX).uri
        curves = None
        if trained := [stage for stage in self.shown if stage.kind == "train"]:
            figure = curves_figure(trained)
            curves = as_file(figure, "png")
            (context.folder / "curves.pdf").write(as_file(figure, "pdf"))
        file.write(render(self.title, self.about, self.shown, curves).encode(errors="replace"))
        return value


def render(title: str, about: str, shown: list[DoneStage], curves: bytes | None) -> str:
    import jinja2

    sections = [_training([stage for stage in shown if stage.kind == "train"], curves)]
    sections.append(_differences("How the recipes differ", comparison.compared_runs(shown)))
    for kind, heading in (("evaluate", "Scores"), ("export", "Exported files")):
        stages = [stage for stage in shown if stage.kind == kind]
        figures = {f"{s.name}: {caption}": png for s in stages for caption, png in _figures(s).items()}
        sections.append(Section(heading, [[{"stage": s.name} | s.value for s in stages]], figures, _caveats(stages)))
    builders = {"sweep": _sweep, "analyze": _attention, "benchmark": _speed}
    for stage in shown:
        if stage.kind in builders:
            sections.append(builders[stage.kind](stage))
        if stage.kind == "sweep":
            sections.append(
                _differences(f"How the conditions of {stage.name} differ", comparison.condition_runs(stage))
            )
    sections.append(Section("Data", [[_data(stage) for stage in shown if stage.kind == "prepare"]]))
    sections.append(Section("Stages", [[{"stage": s.name, "run": s.kind, "folder": s.folder.uri} for s in shown]]))

    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"cell": _cell, "headings": _headings, "base64": lambda png: base64.b64encode(png).decode()}
    sections = [section for section in sections if any(section.tables) or section.captioned]
    return environment.from_string(TEMPLATE.read_text("utf-8")).render(title=title, about=about, sections=sections)


def without_images(page: str) -> str:
    """Leave out the figures that show the user's images. The template gives each figure a line."""
    ends = tuple(f"{caption}</figcaption></figure>" for name, caption in FIGURES.items() if shows_images(name))
    return "\n".join(line for line in page.split("\n") if not html.unescape(line).endswith(ends))


def _headings(rows: list[Value]) -> list[str]:
    filled = (key for row in rows for key, value in row.items() if value is not None)
    return [key for key in dict.fromkeys(filled) if key not in HIDDEN and not metrics.is_by_class(key)]


def _cell(value: Any) -> str:
    if value is None:
        return ""
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def _training(stages: list[DoneStage], curves: bytes | None) -> Section:
    rows = [{"stage": s.name, "model": RunFolder(s.folder).recipe().model.name} | s.value for s in stages]
    return Section("Training", [rows], {"Training curves": curves} if curves else {}, _caveats(stages))


def _caveats(stages: list[DoneStage]) -> str:
    """Say of each stage's score what overlaps with training."""
    scores = [(stage.name, stage.value) for stage in stages]
    scores += [(f"{stage.name}, on test", stage.value["test"]) for stage in stages if "test" in stage.value]
    return " ".join(f"{name}: {caveat}." for name, value in scores for caveat in caveats(value))


def _differences(title: str, runs: dict[str, RunFolder]) -> Section:
    rows = comparison.recipe_differences(runs)
    note = "These are the only differences."
    if len([row for row in rows if row["recipe key"] != "seed"]) > 1:
        note = "Several keys differ, so a difference in the scores cannot be put down to any one of them."
    return Section(title, [rows], note=note)


def latex_tables(shown: list[DoneStage]) -> list[latex.Table]:
    """Make the tables of the sweeps, and one of the `evaluate` stages."""
    tables = [
        replace(table, caption=f"{stage.name}: {table.caption}")
        for stage in shown
        if stage.kind == "sweep"
        for table in presentation.latex_tables(stage.value).values()
    ]
    scored = [stage for stage in shown if stage.kind == "evaluate"]
    if rows := comparison.scores_over_seeds(scored):
        lines = presentation.readable(rows, heading=lambda metric: metrics.metric_named(metric).title)
        caption = f"Scores. With several seeds, mean ± standard deviation. {_caveats(scored)}"
        tables.append(latex.Table(caption.strip(), lines))
    return tables


def _figures(stage: DoneStage) -> dict[str, bytes]:
    return {caption: file.read() for name, caption in FIGURES.items() if (file := stage.folder / name).is_file()}


def _sweep(stage: DoneStage) -> Section:
    value = stage.value
    tables = list(presentation.latex_tables(value).values())
    note = f"{presentation.best_sentence(value)} {value['published']}".strip()
    return Section(f"Sweep: {stage.name}", [], _figures(stage), note, tables)


def _attention(stage: DoneStage) -> Section:
    return Section(f"Attention: {stage.name}", [stage.value["models"]], _figures(stage))


def _speed(stage: DoneStage) -> Section:
    result = stage.value
    here = f"{stage.folder.parent}/"
    rows = [
        {heading: None if row.get(key) is None else show(row) for heading, (key, show) in COLUMNS.items()}
        | {"model": row["model"].removeprefix(here)}
        for row in result["rows"]
    ]
    hardware = ", ".join(f"{key} {value}" for key, value in result["hardware"].items())
    note = f"Speed-ups are over {result['baseline'].removeprefix(here)}. Measured on: {hardware}."
    note += "".join(f" Warning: {warning.replace(here, '')}" for warning in noise_warnings(result))
    return Section(f"Speed: {stage.name}", [rows], _figures(stage), note)


def _data(stage: DoneStage) -> Value:
    value = stage.value
    names = first_names(value["classes"])
    counts = {"classes": len(value["classes"]), **value["splits"], "skipped": value["skipped"]}
    return {"stage": stage.name, **counts, "fingerprint": value["fingerprint"], "class names": names}
