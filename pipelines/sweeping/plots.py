"""A sweep's results as a figure, with a panel for each metric."""

from typing import Any

from matplotlib.figure import Figure

from couplformer.analysis.figures import WIDTH, plain
from pipelines.runtime.config.keys import as_text
from pipelines.runtime.config.metrics import metric_named
from pipelines.runtime.console.tables import mean_and_spread
from pipelines.sweeping.report import Cell
from pipelines.sweeping.trials import short_keys

MOST_LINES = 10


def results_figure(cells: list[Cell], metrics: list[str]) -> Figure:
    """Along the numeric axis with the most values, if there is one; otherwise a row of dots per setting."""
    choices = {key: list(dict.fromkeys(as_text(cell.axes[key]) for cell in cells)) for key in cells[0].axes}
    varying = sorted((key for key in choices if len(choices[key]) > 1), key=lambda key: -len(choices[key]))
    numeric = [
        key for key in varying if len(choices[key]) > 2 and all(type(cell.axes[key]) in (int, float) for cell in cells)
    ]
    along = numeric[0] if numeric and len(_groups(cells, set(varying) - {numeric[0]})) <= MOST_LINES else None
    # As dots, the axis with the fewest values gives the colours.
    coloured = set(varying) - {along} if along else set(varying[1:][-1:])
    places = list(_groups(cells, set(varying) - coloured))

    lines = _groups(cells, coloured)
    height = (3.2 if along else 1.2 + 0.35 * len(places)) + 0.25 * len(lines)
    figure = Figure(figsize=(WIDTH, height), layout="constrained")
    for axes, metric in zip(figure.subplots(1, len(metrics), squeeze=False, sharey=not along)[0], metrics, strict=True):
        for number, (label, members) in enumerate(lines.items()):
            shift = 0.5 * ((number + 0.5) / len(lines) - 0.5)
            at = [
                cell.axes[along] if along else places.index(_label(cell, set(varying) - coloured)) + shift
                for cell in members
            ]
            _draw(
                axes,
                sorted(zip(at, members, strict=True), key=lambda pair: pair[0]),
                metric,
                f"C{number % 10}",
                label,
                bool(along),
            )
        title = metric_named(metric).title
        if along:
            ticks = sorted({cell.axes[along] for cell in cells})
            axes.set(xlabel=plain(along), ylabel=title, xscale="log" if 0 < 16 * ticks[0] <= ticks[-1] else "linear")
            if len(ticks) <= 9 and all(type(tick) is int for tick in ticks):
                axes.set_xticks(ticks, map(str, ticks))
                axes.minorticks_off()
        else:
            axes.set(xlabel=title, yticks=range(len(places)), yticklabels=places, ylim=(len(places) - 0.5, -0.5))
            axes.locator_params("x", nbins=4)
        axes.grid(alpha=0.3)
    legend = {
        label: handle for axes in figure.axes for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    if legend:
        figure.legend(legend.values(), list(legend), loc="outside lower center", ncols=2, frameon=False)
    return figure


def _label(cell: Cell, keys: set[str]) -> str:
    short = short_keys(cell.axes)
    parts = (
        as_text(v) if key == "condition" else f"{short[key]}={as_text(v)}"
        for key, v in cell.axes.items()
        if key in keys
    )
    return plain(", ".join(parts))


def _groups(cells: list[Cell], keys: set[str]) -> dict[str, list[Cell]]:
    groups: dict[str, list[Cell]] = {}
    for cell in cells:
        groups.setdefault(_label(cell, keys), []).append(cell)
    return groups


def _draw(axes: Any, placed: list[tuple[float, Cell]], metric: str, colour: str, label: str, as_line: bool) -> None:
    ours = [(at, *mean_and_spread(cell.values(metric))) for at, cell in placed if cell.values(metric)]
    theirs = [(at, value, 0) for at, cell in placed if isinstance(value := cell.published.get(metric), float)]
    styles = [("o", "-", colour, label or "ours"), ("D", ":", "none", f"{label} (published)".strip())]
    series: list[list[Any]] = [ours, theirs]
    for points, (marker, dashes, face, name) in zip(series, styles, strict=True):
        if points:
            places, means, spreads = zip(*((at, mean, spread or 0) for at, mean, spread in points), strict=True)
            style = {"color": colour, "marker": marker, "markerfacecolor": face, "label": name}
            if as_line:
                axes.errorbar(places, means, yerr=spreads, linestyle=dashes, **style)
            else:
                axes.errorbar(means, places, xerr=spreads, linestyle="none", **style)
