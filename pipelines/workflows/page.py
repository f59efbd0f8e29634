"""The `report` stage: one HTML page that needs no other file, of what the stages before it found."""

import base64
import io
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from couplformer.benchmark.report import COLUMNS
from data_prep.files import Location
from pipelines.runtime.config import metrics
from pipelines.runtime.console.output import first_names
from pipelines.runtime.errors import UsageError
from pipelines.runtime.storage import journal
from pipelines.runtime.storage.run_folder import RunFolder
from pipelines.workflows.definition import Workflow
from pipelines.workflows.work import StageContext, Value, Work

TEMPLATE = Path(__file__).with_name("page.html")
HIDDEN = ("mlflow_run_id", "out", "checked_shapes", "stopped_early")
FIGURES = {
    "results.png": "Each setting's results",
    "confusion.png": "True and predicted classes",
    "mistakes.png": "The worst mistakes",
    "depth.png": "Locality by depth",
    "maps.png": "The attention maps of one image",
    "factors.png": "The row and column maps",
    "query.png": "One query's attention",
    "resolution.png": "Time and memory against resolution",
}


@dataclass(frozen=True)
class DoneStage:
    name: str
    kind: str
    folder: Location
    value: Value


@dataclass
class Section:
    title: str
    tables: list[list[Value]]
    figures: dict[str, bytes] = field(default_factory=dict)  # PNG files by caption
    note: str = ""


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
        file = context.folder / self.marker
        file.write(render(self.title, self.about, self.shown).encode(errors="replace"))
        return {"out": file.uri}


def render(title: str, about: str, shown: list[DoneStage]) -> str:
    import jinja2

    sections = [_training([stage for stage in shown if stage.kind == "train"])]
    for kind, heading in (("evaluate", "Scores"), ("export", "Exported files")):
        stages = [stage for stage in shown if stage.kind == kind]
        figures = {f"{s.name}: {caption}": png for s in stages for caption, png in _figures(s).items()}
        sections.append(Section(heading, [[{"stage": s.name} | s.value for s in stages]], figures))
    builders = {"sweep": _sweep, "analyze": _attention, "benchmark": _speed}
    sections += [builders[stage.kind](stage) for stage in shown if stage.kind in builders]
    sections.append(Section("Data", [[_data(stage) for stage in shown if stage.kind == "prepare"]]))
    sections.append(Section("Stages", [[{"stage": s.name, "run": s.kind, "folder": s.folder.uri} for s in shown]]))

    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"cell": _cell, "headings": _headings, "base64": lambda png: base64.b64encode(png).decode()}
    sections = [section for section in sections if any(section.tables)]
    return environment.from_string(TEMPLATE.read_text("utf-8")).render(title=title, about=about, sections=sections)


def _headings(rows: list[Value]) -> list[str]:
    filled = (key for row in rows for key, value in row.items() if value is not None)
    return [key for key in dict.fromkeys(filled) if key not in HIDDEN and not metrics.is_by_class(key)]


def _cell(value: Any) -> str:
    if value is None:
        return ""
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def _training(stages: list[DoneStage]) -> Section:
    rows = [{"stage": s.name, "model": RunFolder(s.folder).recipe().model.name} | s.value for s in stages]
    return Section("Training", [rows], {"Training curves": _curves(stages)} if stages else {})


def _curves(stages: list[DoneStage]) -> bytes:
    from matplotlib.figure import Figure

    from couplformer.analysis.figures import WIDTH, plain

    histories = {stage.name: [entry["metrics"] for entry in journal.entries_after(stage.folder, 0)] for stage in stages}
    logged = {name for history in histories.values() for row in history for name in row}
    curves = metrics.metrics_shown(metrics.Shown.CURVES)
    panels = [metric for metric in curves if metric.name in logged] or curves[:1]
    figure = Figure(figsize=(WIDTH, 3.2), layout="constrained")
    for axes, metric in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        for name, history in histories.items():
            rows = [row for row in history if metric.name in row]
            style = ".-" if len(rows) < 30 else "-"
            axes.plot([row["epoch"] for row in rows], [row[metric.name] for row in rows], style, label=plain(name))
        axes.set(xlabel="epoch", ylabel=metric.title)
        axes.grid(alpha=0.3)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=110)
    return png.getvalue()


def _figures(stage: DoneStage) -> dict[str, bytes]:
    return {caption: file.read() for name, caption in FIGURES.items() if (file := stage.folder / name).is_file()}


def _sweep(stage: DoneStage) -> Section:
    value = stage.value
    return Section(f"Sweep: {stage.name}", [value["results"], value["effects"]], _figures(stage), value["published"])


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
    return Section(f"Speed: {stage.name}", [rows], _figures(stage), note)


def _data(stage: DoneStage) -> Value:
    value = stage.value
    names = first_names(value["classes"])
    counts = {"classes": len(value["classes"]), **value["splits"], "skipped": value["skipped"]}
    return {"stage": stage.name, **counts, "fingerprint": value["fingerprint"], "class names": names}
