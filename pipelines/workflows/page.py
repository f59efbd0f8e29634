"""The `report` stage: one HTML page that needs no other file, of what the stages before it found.

Its tables of scores are also written as LaTeX.
"""

import html
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from couplformer.benchmark.report import COLUMNS, noise_warnings
from data_prep.files import Location
from pipelines.runtime.config import metrics
from pipelines.runtime.console.output import first_names
from pipelines.runtime.errors import UsageError
from pipelines.runtime.inputs.seen_images import caveats
from pipelines.runtime.tracking.client import shows_images
from pipelines.sweeping import latex, presentation, set_up, web_page
from pipelines.sweeping.web_page import Section
from pipelines.workflows import comparison
from pipelines.workflows.definition import Workflow
from pipelines.workflows.work import DoneStage, StageContext, Value, Work

if TYPE_CHECKING:
    from pipelines.workflows.figures import ModelFigures

LATEX = "tables.tex"
HIDDEN = ("mlflow_run_id", "out", "checked_shapes", "stopped_early")
FIGURES = {
    "confusion.png": "True and predicted classes",
    "precision-recall.png": "Precision against recall",
    "mistakes.png": "The worst mistakes",
    "depth.png": "Locality by depth",
    "maps.png": "The attention maps of one image",
    "factors.png": "The row and column maps",
    "query.png": "One query's attention",
    "resolution.png": "Time and memory against resolution",
}


class Report(Work):
    marker = web_page.PAGE

    def __init__(self, settings: dict[str, Any], workflow: Workflow, shown: list[DoneStage]) -> None:
        self.title = str(settings.pop("title", workflow.common.name))
        self.about = workflow.about
        self.shown = shown
        if settings:
            raise UsageError(f"{min(settings)} is not one of its keys. They are title and after.")

    def identity(self) -> Any:
        return [self.title, self.about, [(stage.folder.name, stage.value) for stage in self.shown]]

    def run(self, context: StageContext) -> Value:
        from pipelines.workflows.figures import ModelFigures  # matplotlib is slow to import

        file = context.folder / self.marker
        value = {"out": file.uri}
        if tables := latex_tables(self.shown):
            (context.folder / LATEX).write(latex.document(tables).encode())
            value["latex"] = (context.folder / LATEX).uri
        drawn = ModelFigures([stage for stage in self.shown if stage.kind == "train"])
        page = web_page.render(self.title, self.about, _sections(self.shown, drawn, context.folder))
        file.write(page.encode(errors="replace"))
        return value


def _sections(shown: list[DoneStage], drawn: "ModelFigures", folder: Location) -> list[Section]:
    runs = comparison.compared_runs(shown)
    sections = [web_page.set_up_section("Set-up", set_up.shared(runs.values()), set_up.differing(runs))]
    if trained := drawn.trained:
        rows = [{"stage": stage.name} | row for stage in trained for row in _score_rows(stage.value)]
        sections.append(Section("Training", [rows], {"Training curves": drawn.curves(folder)}, _notes(trained)))
    for kind, heading in (("evaluate", "Scores"), ("export", "Exported files")):
        stages = [stage for stage in shown if stage.kind == kind]
        rows = [{"stage": stage.name} | row for stage in stages for row in _score_rows(stage.value)]
        figures = {f"{_with_split(s)}: {caption}": png for s in stages for caption, png in _figures(s).items()}
        sections.append(Section(heading, [rows], figures, _notes(stages)))
    for stage in shown:
        if stage.kind == "sweep":  # the value of an earlier release's stage has no set-up
            report = set_up.of_sweep(stage.folder, stage.value["trials"]) | stage.value
            sections += web_page.sweep_sections(report, stage.folder, (f"Set-up: {stage.name}", f"Sweep: {stage.name}"))
        elif stage.kind == "analyze":
            sections.append(_attention(stage, drawn))
        elif stage.kind == "benchmark":
            sections.append(_speed(stage, drawn))
    sections.append(Section("Data", [[_data(stage) for stage in shown if stage.kind == "prepare"]]))
    sections.append(Section("Stages", [[{"stage": s.name, "run": s.kind, "folder": s.folder.uri} for s in shown]]))
    return sections


def without_images(page: str) -> str:
    """Leave out the figures that show the user's images. The template gives each figure a line."""
    ends = tuple(f"{caption}</figcaption></figure>" for name, caption in FIGURES.items() if shows_images(name))
    return "\n".join(line for line in page.split("\n") if not html.unescape(line).endswith(ends))


def _score_rows(value: Value) -> list[Value]:
    """Make a row of a stage's values, with their intervals, and another if it was also scored on test."""
    row = {"split": value.get("split")}
    for key, one in value.items():
        if interval := value.get("intervals", {}).get(key):
            metric = metrics.metric_named(key)
            row[key] = metric.number(one) + metric.bounds(interval)
        elif key not in HIDDEN and not isinstance(one, dict):
            row[key] = one
    row = {key: one for key, one in row.items() if not metrics.is_by_class(key)}
    return [row, *_score_rows(value["test"] | {"split": "test"})] if "test" in value else [row]


def _notes(stages: list[DoneStage]) -> str:
    has_intervals = any(stage.value.get("intervals") for stage in stages)
    return ("In brackets is the 95% interval over the scored images. " * has_intervals + _caveats(stages)).strip()


def _with_split(stage: DoneStage) -> str:
    return f"{stage.name}, on {stage.value['split']}" if stage.value.get("split") else stage.name


def _caveats(stages: list[DoneStage]) -> str:
    """Say of each stage's score what overlaps with training."""
    scores = [(stage.name, stage.value) for stage in stages]
    scores += [(f"{stage.name}, on test", stage.value["test"]) for stage in stages if "test" in stage.value]
    return " ".join(f"{name}: {caveat}." for name, value in scores for caveat in caveats(value))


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


def _attention(stage: DoneStage, drawn: "ModelFigures") -> Section:
    rows = [row | {"model": drawn.name_of(row["model"])} for row in stage.value["models"]]
    figures = _figures(stage) | {FIGURES["depth.png"]: drawn.depth(stage)}
    return Section(f"Attention: {_with_split(stage)}", [rows], figures)


def _speed(stage: DoneStage, drawn: "ModelFigures") -> Section:
    result = stage.value
    here = f"{stage.folder.parent}/"
    rows = [
        {heading: None if row.get(key) is None else show(row) for heading, (key, show) in COLUMNS.items()}
        | {"model": drawn.name_of(row["model"].removeprefix(here))}
        for row in result["rows"]
    ]
    figure = drawn.resolution(stage)
    hardware = ", ".join(f"{key} {value}" for key, value in result["hardware"].items())
    note = f"Speed-ups are over {result['baseline'].removeprefix(here)}. Measured on: {hardware}."
    note += "".join(f" Warning: {warning.replace(here, '')}" for warning in noise_warnings(result))
    return Section(f"Speed: {stage.name}", [rows], {FIGURES["resolution.png"]: figure} if figure else {}, note)


def _data(stage: DoneStage) -> Value:
    value = stage.value
    names = first_names(value["classes"])
    counts = {"classes": len(value["classes"]), **value["splits"], "skipped": value["skipped"]}
    return {"stage": stage.name, **counts, "fingerprint": value["fingerprint"], "class names": names}
