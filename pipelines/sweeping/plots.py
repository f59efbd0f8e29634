"""A sweep's results as figures, with a panel for each metric."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

from couplformer.analysis.figures import WIDTH, plain
from pipelines.runtime.config.keys import as_text
from pipelines.runtime.config.metrics import metric_named
from pipelines.sweeping.outcomes import Cell
from pipelines.sweeping.trials import short_keys

MOST_LINES = 10
MOST_COLUMNS = 3

Point = tuple[float, float, float]  # position, mean, spread


def results_figure(cells: list[Cell], metrics: list[str]) -> Figure:
    """Draw lines along the numeric axis with the most values, if there is one, and otherwise rows of dots."""
    counts = _varying(cells)
    varying = list(counts)
    numeric = [key for key in varying if all(type(cell.axes[key]) in (int, float) for cell in cells)]
    along = next((key for key in numeric if counts[key] > 2), None)
    if along and len(lines := _groups(cells, set(varying) - {along})) <= MOST_LINES:
        figure = _as_lines(lines, metrics, along)
    else:
        figure = _as_dots(cells, metrics, varying)
    return _with_legend(figure)


def curves_figure(cells: list[Cell], metrics: list[str]) -> Figure:
    """Draw each setting's mean and spread against the epoch. Of several axes, the one with the fewest values makes
    the columns.
    """
    counts = _varying(cells)
    column_keys = {key for key in list(counts)[1:][-1:] if counts[key] <= MOST_COLUMNS}
    columns = _groups(cells, column_keys)
    line_keys = set(counts) - column_keys
    lines = list(_groups(cells, line_keys))
    named = len(lines) if len(lines) <= MOST_LINES else 0  # more would share their colours
    figure = Figure(figsize=(WIDTH, 0.5 + 2.7 * len(metrics) + 0.125 * named), layout="constrained")
    panels = figure.subplots(len(metrics), len(columns), squeeze=False, sharex=True, sharey="row")
    for row, metric in zip(panels, metrics, strict=True):
        row[0].set_ylabel(plain(metric_named(metric).title))
        for axes, (title, members) in zip(row, columns.items(), strict=True):
            axes.set_title(title.replace("=", "=\n", 1) if len(title) > 24 else title, fontsize="medium")
            axes.set_xlabel("epoch")
            for cell in members:
                label = _label(cell, line_keys)
                _draw_curve(axes, cell.curve(metric), f"C{lines.index(label) % 10}", label if named else "")
    return _with_legend(figure)


def _varying(cells: list[Cell]) -> dict[str, int]:
    """Count the values of each axis that has several. The axis with the most comes first."""
    counts = {key: len({as_text(cell.axes[key]) for cell in cells}) for key in cells[0].axes}
    return {key: counts[key] for key in sorted(counts, key=lambda key: -counts[key]) if counts[key] > 1}


def _with_legend(figure: Figure) -> Figure:
    legend: dict[str, Any] = {}
    for axes in figure.axes:
        axes.grid(alpha=0.3)
        handles, labels = axes.get_legend_handles_labels()
        legend |= dict(zip(labels, handles, strict=True))
    if legend:
        figure.legend(legend.values(), list(legend), loc="outside lower center", ncols=2, frameon=False)
    return figure


def save(figure: Figure, stem: Path) -> None:
    """Write the figure as a PNG for the screen, and as PDF and SVG for a paper."""
    figure.savefig(stem.with_suffix(".png"), dpi=110)
    figure.set_layout_engine("none")  # it has been laid out, which takes most of the time
    with rc_context({"pdf.fonttype": 42}):  # publishers refuse the default, Type 3
        figure.savefig(stem.with_suffix(".pdf"))
    figure.savefig(stem.with_suffix(".svg"))


def _as_lines(lines: dict[str, list[Cell]], metrics: list[str], along: str) -> Figure:
    ticks = sorted({cell.axes[along] for members in lines.values() for cell in members})
    scale = "log" if 0 < 16 * ticks[0] <= ticks[-1] else "linear"
    figure = Figure(figsize=(WIDTH, 3.2 + 0.25 * len(lines)), layout="constrained")
    for axes, metric in zip(figure.subplots(1, len(metrics), squeeze=False)[0], metrics, strict=True):
        for number, (label, members) in enumerate(lines.items()):
            _draw(axes, [(cell.axes[along], cell) for cell in members], metric, number, label, as_line=True)
        axes.set(xlabel=plain(along), ylabel=metric_named(metric).title, xscale=scale)
        if len(ticks) <= 9 and all(type(tick) is int for tick in ticks):
            axes.set_xticks(ticks, map(str, ticks))
            axes.minorticks_off()
    return figure


def _as_dots(cells: list[Cell], metrics: list[str], varying: list[str]) -> Figure:
    """Of several `varying` axes, colour by the last, which has the fewest values. The others make the rows."""
    colour_keys = {varying[-1]} if len(varying) > 1 else set()
    row_keys = set(varying) - colour_keys
    colours = _groups(cells, colour_keys)
    rows = list(_groups(cells, row_keys))
    figure = Figure(figsize=(WIDTH, 1.2 + 0.35 * len(rows) + 0.25 * len(colours)), layout="constrained")
    for axes, metric in zip(figure.subplots(1, len(metrics), squeeze=False, sharey=True)[0], metrics, strict=True):
        for number, (label, members) in enumerate(colours.items()):
            shift = 0.5 * ((number + 0.5) / len(colours) - 0.5)  # so that one row's dots do not cover each other
            positioned = [(rows.index(_label(cell, row_keys)) + shift, cell) for cell in members]
            _draw(axes, positioned, metric, number, label, as_line=False)
        title = metric_named(metric).title
        axes.set(xlabel=title, yticks=range(len(rows)), yticklabels=rows, ylim=(len(rows) - 0.5, -0.5))
        axes.locator_params("x", nbins=4)
    return figure


def _draw_curve(axes: Any, curve: dict[float, Any], colour: str, label: str) -> None:
    if not curve:
        return
    means, spreads = np.array(list(curve.values()), dtype=float).T
    axes.plot(list(curve), means, color=colour, marker=".", label=label)
    axes.fill_between(list(curve), means - spreads, means + spreads, color=colour, alpha=0.15, linewidth=0)


def _label(cell: Cell, keys: set[str]) -> str:
    short = short_keys(cell.axes)
    parts = []
    for key, value in cell.axes.items():
        if key in keys:
            parts.append(as_text(value) if key == "condition" else f"{short[key]}={as_text(value)}")
    text = plain(", ".join(parts))
    return f" {text}" if text.startswith("_") else text  # matplotlib would leave it out of the legend


def _groups(cells: list[Cell], keys: set[str]) -> dict[str, list[Cell]]:
    groups: dict[str, list[Cell]] = {}
    for cell in cells:
        groups.setdefault(_label(cell, keys), []).append(cell)
    return groups


def _draw(axes: Any, cells: list[tuple[float, Cell]], metric: str, number: int, label: str, as_line: bool) -> None:
    """Draw cells at their positions, in one colour: our means with their spreads, and the published values."""
    colour = f"C{number % 10}"
    ours: list[Point] = []
    published: list[Point] = []
    for position, cell in sorted(cells, key=lambda pair: pair[0]):
        mean, spread = cell.mean(metric)
        if mean is not None:
            ours.append((position, mean, spread or 0))
        if isinstance(value := cell.published.get(metric), float):
            published.append((position, value, 0))

    def draw_points(points: list[Point], dashes: str, **style: str) -> None:
        if not points:
            return
        positions, means, spreads = zip(*points, strict=True)
        if as_line:
            axes.errorbar(positions, means, yerr=spreads, linestyle=dashes, color=colour, **style)
        else:
            axes.errorbar(means, positions, xerr=spreads, linestyle="none", color=colour, **style)

    draw_points(ours, "-", marker="o", markerfacecolor=colour, label=label or "ours")
    draw_points(published, ":", marker="D", markerfacecolor="none", label=f"{label} (published)".strip())
