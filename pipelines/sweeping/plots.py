"""A sweep's results as figures, with a panel for each metric. A colour stands for the same settings in all of them."""

import math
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

MOST_COLOURS = 10
MOST_COLUMNS = 3
MOST_PANELS = 9  # for one metric's curves
COSTS = {"images_per_second": ("inference (images/s)", 1), "macs": ("multiply-adds an image (millions)", 1e6)}

Point = tuple[float, float, float]  # position, mean, spread


class Colours:
    """Chooses the axes that the colours stand for, and the numeric one that lines are drawn along, if any."""

    def __init__(self, cells: list[Cell]) -> None:
        counts = _varying(cells)
        self.varying = list(counts)
        numeric = [key for key in counts if all(type(cell.axes[key]) in (int, float) for cell in cells)]
        self.along = next((key for key in numeric if counts[key] > 2), None)
        if self.along and len(_groups(cells, set(counts) - {self.along})) > MOST_COLOURS:
            self.along = None
        if self.along and len(counts) > 1:
            self.keys = set(counts) - {self.along}
        else:
            self.keys = {"condition"} if "condition" in counts else set(self.varying[-1:])
        self.labels = list(_groups(cells, self.keys))
        if len(self.labels) > MOST_COLOURS:  # some would look alike
            self.keys = set()
            self.labels = [""]

    def label(self, cell: Cell) -> str:
        return _label(cell, self.keys)

    def of(self, cell: Cell) -> str:
        return f"C{self.labels.index(self.label(cell))}"


def results_figure(cells: list[Cell], metrics: list[str], split: str) -> Figure:
    """Draw lines along the numeric axis with the most values, if there is one, and otherwise rows of dots."""
    colours = Colours(cells)
    titles = {metric: _title(metric, split) for metric in metrics}
    if colours.along:
        return _with_legend(_as_lines(cells, titles, colours, colours.along))
    return _with_legend(_as_dots(cells, titles, colours))


def cost_figure(cells: list[Cell], metric: str, split: str) -> Figure | None:
    """Draw a score against each cost that was measured. The bars are standard deviations."""
    colours = Colours(cells)
    scored = [cell for cell in cells if cell.mean(metric)[0] is not None]
    costs = [key for key in COSTS if any(cell.outcomes[0].costs.get(key) for cell in scored)]
    if not costs:
        return None
    others = set(colours.varying) - colours.keys
    figure = Figure(figsize=(WIDTH, 3.4 + 0.125 * len(colours.labels)), layout="constrained")
    for axes, key in zip(figure.subplots(1, len(costs), squeeze=False, sharey=True)[0], costs, strict=True):
        title, unit = COSTS[key]
        for cell in scored:
            own = cell.outcomes[0].costs
            if not (cost := own.get(key)):
                continue
            mean, spread = cell.mean(metric)
            place = cost / unit, mean
            bars = {"xerr": (own.get(f"{key}_std") or 0) / unit, "yerr": spread or 0}
            axes.errorbar(*place, **bars, marker="o", color=colours.of(cell), label=colours.label(cell))
            if others and len(scored) <= 2 * MOST_COLOURS:
                axes.annotate(_label(cell, others), place, (4, 4), textcoords="offset points", fontsize="small")
        axes.set(xlabel=title, xlim=(0, 1.1 * axes.get_xlim()[1]))
    figure.axes[0].set_ylabel(_title(metric, split))
    return _with_legend(figure)


def curves_figure(cells: list[Cell], metrics: list[str], split: str) -> Figure:
    """Draw each setting's mean and spread against the epoch. Settings of one colour get a panel each."""
    colours = Colours(cells)
    groups = _groups(cells, set(colours.varying) - colours.keys)
    if len(groups) > MOST_PANELS:
        groups = {"": cells}
    columns = min(len(groups), MOST_COLUMNS)
    rows = math.ceil(len(groups) / columns)
    height = 0.5 + 2.7 * rows * len(metrics) + 0.125 * len(colours.labels)
    figure = Figure(figsize=(WIDTH, height), layout="constrained")
    panels = figure.subplots(rows * len(metrics), columns, squeeze=False).reshape(len(metrics), -1)
    for own, metric in zip(panels, metrics, strict=True):
        for number, (axes, (title, members)) in enumerate(zip(own, groups.items(), strict=False)):
            axes.set_title(title.replace("=", "=\n", 1) if len(title) > 24 else title, fontsize="medium")
            axes.set(xlabel="epoch", ylabel="" if number % columns else _title(metric, split))
            if number:
                axes.sharey(own[0])
            for cell in members:
                _draw_curve(axes, cell.curve(metric), colours.of(cell), colours.label(cell))
        for unused in own[len(groups) :]:
            unused.remove()
    return _with_legend(figure)


def save(figure: Figure, stem: Path) -> None:
    """Write the figure as a PNG for the screen, and as PDF and SVG for a paper."""
    figure.savefig(stem.with_suffix(".png"), dpi=110)
    figure.set_layout_engine("none")  # it has been laid out, which takes most of the time
    with rc_context({"pdf.fonttype": 42}):  # publishers refuse the default, Type 3
        figure.savefig(stem.with_suffix(".pdf"))
    figure.savefig(stem.with_suffix(".svg"))


def _title(metric: str, split: str) -> str:
    return plain(metric_named(metric).title_on(split))


def _varying(cells: list[Cell]) -> dict[str, int]:
    """Count the values of each axis that has several. The axis with the most comes first."""
    counts = {key: len({as_text(cell.axes[key]) for cell in cells}) for key in cells[0].axes}
    return {key: counts[key] for key in sorted(counts, key=lambda key: -counts[key]) if counts[key] > 1}


def _with_legend(figure: Figure) -> Figure:
    legend: dict[str, Any] = {}
    for axes in figure.axes:
        axes.grid(alpha=0.3)
        handles, labels = axes.get_legend_handles_labels()
        legend |= {label: handle for label, handle in zip(labels, handles, strict=True) if label}
    if legend:
        columns = 2 if max(map(len, legend)) > 20 else 4
        figure.legend(legend.values(), list(legend), loc="outside lower center", ncols=columns, frameon=False)
    return figure


def _as_lines(cells: list[Cell], titles: dict[str, str], colours: Colours, along: str) -> Figure:
    ticks = sorted({cell.axes[along] for cell in cells})
    scale = "log" if 0 < 16 * ticks[0] <= ticks[-1] else "linear"
    figure = Figure(figsize=(WIDTH, 3.2 + 0.25 * len(colours.labels)), layout="constrained")
    for axes, (metric, title) in zip(figure.subplots(1, len(titles), squeeze=False)[0], titles.items(), strict=True):
        if along in colours.keys:  # each point has a colour of its own, so a grey line joins them
            _draw(axes, [(cell.axes[along], cell) for cell in cells], metric, "lightgrey", "", as_line=True)
        for label, members in _groups(cells, colours.keys).items():
            positioned = [(cell.axes[along], cell) for cell in members]
            _draw(axes, positioned, metric, colours.of(members[0]), label, as_line=True)
        axes.set(xlabel=plain(along), ylabel=title, xscale=scale)
        if len(ticks) <= 9 and all(type(tick) is int for tick in ticks):
            axes.set_xticks(ticks, map(str, ticks))
            axes.minorticks_off()
    return figure


def _as_dots(cells: list[Cell], titles: dict[str, str], colours: Colours) -> Figure:
    """The axes that the colours do not stand for make the rows. Without any, each colour has its row."""
    row_keys = set(colours.varying) - colours.keys
    shared_rows = len(colours.labels) if row_keys else 1
    row_keys = row_keys or colours.keys
    rows = list(_groups(cells, row_keys))
    height = 1.2 + max(0.35, 0.15 * shared_rows) * len(rows) + 0.125 * len(colours.labels)
    figure = Figure(figsize=(WIDTH, height), layout="constrained")
    panels = figure.subplots(1, len(titles), squeeze=False, sharey=True)[0]
    for axes, (metric, title) in zip(panels, titles.items(), strict=True):
        for number, (label, members) in enumerate(_groups(cells, colours.keys).items()):
            shift = 0.6 * ((number % shared_rows + 0.5) / shared_rows - 0.5)  # or a row's dots would cover each other
            positioned = [(rows.index(_label(cell, row_keys)) + shift, cell) for cell in members]
            _draw(axes, positioned, metric, colours.of(members[0]), label, as_line=False)
        axes.set(xlabel=title, yticks=range(len(rows)), yticklabels=rows, ylim=(len(rows) - 0.5, -0.5))
        axes.locator_params("x", nbins=4)
    return figure


def _draw_curve(axes: Any, curve: dict[float, Any], colour: str, label: str) -> None:
    if not curve:
        return
    means, spreads = np.array(list(curve.values()), dtype=float).T
    axes.plot(list(curve), means, color=colour, marker="." if len(curve) < 30 else "", label=label)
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


def _draw(axes: Any, cells: list[tuple[float, Cell]], metric: str, colour: str, label: str, as_line: bool) -> None:
    """Draw cells at their positions, in one colour: the measured means with their spreads, and the published values."""
    measured: list[Point] = []
    published: list[Point] = []
    for position, cell in sorted(cells, key=lambda pair: pair[0]):
        mean, spread = cell.mean(metric)
        if mean is not None:
            measured.append((position, mean, spread or 0))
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

    draw_points(measured, "-", marker="o", markerfacecolor=colour, label=label)
    draw_points(published, ":", marker="D", markerfacecolor="none", label=f"{label} (published)".strip())
