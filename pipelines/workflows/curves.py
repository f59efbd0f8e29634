"""The training curves of a workflow's report."""

import io

from matplotlib import rc_context
from matplotlib.figure import Figure

from couplformer.analysis.figures import WIDTH, plain
from pipelines.runtime.config import metrics
from pipelines.runtime.storage import journal
from pipelines.workflows.work import DoneStage


def curves_figure(stages: list[DoneStage]) -> Figure:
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
    return figure


def as_file(figure: Figure, kind: str) -> bytes:
    """Return the figure as a `png` or a `pdf`."""
    file = io.BytesIO()
    with rc_context({"pdf.fonttype": 42}):  # publishers refuse the default, Type 3
        figure.savefig(file, format=kind, dpi=110)
    return file.getvalue()
