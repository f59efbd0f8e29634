"""Figures of attention. Each takes one model or several, by name, and sets them side by side."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from couplformer.analysis.capture import Row
from couplformer.analysis.maps import FactoredMaps, Maps

HEADS_SHOWN = 3
OVERVIEW_SIDE = 16
LAYERS_PER_BAND = 8
WIDTH = 9  # inches; at 110 dpi that is about a README's width

Example = tuple[np.ndarray, list[Maps]]  # the picture that a model saw, and its maps for it
Painter = Callable[[Any, np.ndarray, Any, int], Any]  # (axes, picture, a layer's maps, row) -> the drawn image


def plain(text: str) -> str:
    """Escape a name, so that matplotlib shows it unchanged."""
    return text.replace("$", r"\$")


def depth_figure(
    tables: dict[str, list[Row]], split: str | None = None, colours: dict[str, str] | None = None
) -> Figure:
    """Plot the three measures against the layer. `split` names the images that they were measured on."""
    colours = colours or {name: f"C{number}" for number, name in enumerate(tables)}
    figure = Figure(figsize=(WIDTH, 3.6), layout="constrained")
    if split:
        figure.suptitle(f"On {split}", fontsize="medium")
    titles = {
        "mad": "MAD (share of the diagonal)",
        "entropy": "entropy (share of uniform)",
        "self_weight": "self weight",
    }
    for axes, (key, title) in zip(figure.subplots(1, 3), titles.items(), strict=True):
        for number, (name, rows) in enumerate(tables.items()):
            layers, values = (np.array([row[column] for row in rows]) for column in ("layer", key))
            shift = 0.16 * (number - (len(tables) - 1) / 2)
            axes.plot(layers + shift, values, ".", color=colours[name], alpha=0.5)
            depths = np.unique(layers)
            means = [values[layers == depth].mean() for depth in depths]
            axes.plot(depths + shift, means, color=colours[name], label=plain(name))
        axes.set(xlabel="layer", ylabel=title, ylim=(0, None))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid(alpha=0.3)
    handles = figure.axes[0].get_legend_handles_labels()
    figure.legend(*handles, loc="outside lower center", ncols=2, frameon=False, title="dots are heads; lines are means")
    return figure


def maps_figure(examples: dict[str, Example]) -> Figure:
    """Draw each layer's whole map, on a coarser grid."""

    def paint(axes: Any, picture: np.ndarray, maps: Maps, head: int) -> Any:
        return _weights(axes, maps.overview(OVERVIEW_SIDE)[0, head])

    return _panels(examples, paint, "key cell (row-major)", "query cell (row-major)")


def factors_figure(examples: dict[str, Example]) -> Figure | None:
    """Draw the row and column maps. Returns None if no model has any."""

    def paint(axes: Any, picture: np.ndarray, maps: Maps, row: int) -> Any:
        if not isinstance(maps, FactoredMaps):  # a stage with full attention has no factors, so its panel stays empty
            return None
        head, side = divmod(row, 2)
        return _weights(axes, (maps.columns if side else maps.rows)[0, head])

    factored = {
        name: example
        for name, example in examples.items()
        if any(isinstance(maps, FactoredMaps) for maps in example[1])
    }
    if not factored:
        return None
    return _panels(factored, paint, "key row or column", "query row or column", ("rows", "columns"))


def query_figure(examples: dict[str, Example], query: tuple[float, float]) -> Figure:
    """Draw where one cell looks. `query` is a point of the image, as shares of its height and width."""

    def paint(axes: Any, picture: np.ndarray, maps: Maps, head: int) -> Any:
        row, column = (min(side - 1, int(share * side)) for share, side in zip(query, maps.grid, strict=True))
        height, width = (side * maps.stride for side in maps.grid)
        axes.imshow(picture.mean(-1), cmap="gray", extent=(0, picture.shape[1], picture.shape[0], 0))
        drawn = _weights(axes, maps.of_query(row, column)[0, head], alpha=0.65, extent=(0, width, height, 0))
        axes.plot((column + 0.5) * maps.stride, (row + 0.5) * maps.stride, "r+")
        return drawn

    return _panels(examples, paint, "image x (the cross marks the query)", "image y")


def _weights(axes: Any, weights: Any, **options: Any) -> Any:
    # The square root keeps faint structure visible beside a sharp peak.
    return axes.imshow((weights / weights.max()).cpu().numpy(), norm=PowerNorm(0.5, 0, 1), **options)


def _panels(
    examples: dict[str, Example], paint: Painter, across: str, down: str, parts: tuple[str, ...] = ("",)
) -> Figure:
    """Per model: its picture, then a column for each layer and a row for each of the first heads."""
    shapes = []
    for _, layers in examples.values():
        bands = math.ceil(len(layers) / LAYERS_PER_BAND)
        heads = min(HEADS_SHOWN, *(maps.of_query(0, 0).shape[1] for maps in layers))
        shapes.append((bands, heads * len(parts), math.ceil(len(layers) / bands)))
    heights = [bands * (rows * min(1.2, 6.4 / columns) + 0.3) + 0.4 for bands, rows, columns in shapes]
    figure = Figure(figsize=(WIDTH, sum(heights) + 0.4), layout="constrained")
    sections = figure.subfigures(len(examples), squeeze=False, height_ratios=heights)[:, 0]
    for section, (name, (picture, layers)), (bands, rows, columns) in zip(
        sections, examples.items(), shapes, strict=True
    ):
        cells = section.add_gridspec(bands * rows, columns + 1, width_ratios=[max(1, columns / 5)] + [1] * columns)
        section.add_subplot(cells[:, 0], title="image", xticks=[], yticks=[]).imshow(picture, interpolation="nearest")
        drawn: Any = None
        for layer, maps in enumerate(layers):
            band, column = divmod(layer, columns)
            for row in range(rows):
                axes = section.add_subplot(cells[band * rows + row, column + 1])
                drawn = paint(axes, picture, maps, row) or drawn
                axes.set(xticks=[], yticks=[])
                if row == 0:
                    axes.set_title(f"layer {layer + 1}", fontsize=10)
                if column == 0:
                    head, part = divmod(row, len(parts))
                    axes.set_ylabel(f"head {head + 1}\n{parts[part]}".strip())
        section.colorbar(drawn, ax=section.axes, label="weight / the panel's largest", shrink=0.8, aspect=30, pad=0.02)
        section.suptitle(plain(name))
    figure.supxlabel(f"In each panel, across: {across}; down: {down}", fontsize=10)
    return figure
