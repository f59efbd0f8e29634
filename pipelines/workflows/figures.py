"""The figures that a workflow's report draws itself, so that a model has the same colour and name in all of them."""

import io

import pyarrow as pa
import pyarrow.parquet as pq
from matplotlib import rc_context
from matplotlib.figure import Figure

from couplformer.analysis.figures import WIDTH, depth_figure, plain
from couplformer.benchmark.report import resolution_figure
from data_prep.files import Location
from pipelines.runtime.config import metrics
from pipelines.runtime.inputs.models import short_names
from pipelines.runtime.storage import journal
from pipelines.workflows.work import DoneStage, Value


class ModelFigures:
    def __init__(self, trained: list[DoneStage]) -> None:
        self.trained = trained
        self.names = {stage.folder.name: stage.name for stage in trained}
        self.colours = {stage.name: f"C{number}" for number, stage in enumerate(trained)}

    def name_of(self, model: str) -> str:
        """Name a model after the stage that trained it, if one did, and give it a colour."""
        name = self.names.get(short_names([model])[0]) or model
        self.colours.setdefault(name, f"C{len(self.colours)}")
        return name

    def curves(self, folder: Location) -> bytes:
        """Draw the training curves, and also write them into `folder` for a paper."""
        histories = {s.name: [entry["metrics"] for entry in journal.entries_after(s.folder, 0)] for s in self.trained}
        logged = {name for history in histories.values() for row in history for name in row}
        curves = metrics.metrics_shown(metrics.Shown.CURVES)
        panels = [metric for metric in curves if metric.name in logged] or curves[:1]
        split = " or ".join(sorted({stage.value["split"] for stage in self.trained} - {None}))
        figure = Figure(figsize=(WIDTH, 3.2), layout="constrained")
        for axes, metric in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
            for name, history in histories.items():
                rows = [row for row in history if metric.name in row]
                points = [row["epoch"] for row in rows], [row[metric.name] for row in rows]
                axes.plot(*points, ".-" if len(rows) < 30 else "-", color=self.colours[name], label=plain(name))
            axes.set(xlabel="epoch", ylabel=metric.title_on(split))
            axes.grid(alpha=0.3)
        figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
        (folder / "curves.pdf").write(_as_file(figure, "pdf"))
        return _as_file(figure, "png")

    def depth(self, analysis: DoneStage) -> bytes:
        tables: dict[str, list[Value]] = {}
        for row in pq.read_table(pa.BufferReader((analysis.folder / "locality.parquet").read())).to_pylist():
            tables.setdefault(self.name_of(row["model"]), []).append(row)
        return _as_file(depth_figure(tables, analysis.value.get("split"), self.colours), "png")

    def resolution(self, benchmark: DoneStage) -> bytes | None:
        here = f"{benchmark.folder.parent}/"
        rows = [row | {"model": self.name_of(row["model"].removeprefix(here))} for row in benchmark.value["rows"]]
        figure = resolution_figure(rows, self.colours)
        return _as_file(figure, "png") if figure else None


def _as_file(figure: Figure, kind: str) -> bytes:
    """Return the figure as a `png` or a `pdf`."""
    file = io.BytesIO()
    with rc_context({"pdf.fonttype": 42}):  # publishers refuse the default, Type 3
        figure.savefig(file, format=kind, dpi=110)
    return file.getvalue()
