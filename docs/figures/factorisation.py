"""Draw factorisation.png: a row map, a column map, and the full attention map that is their Kronecker product.

python docs/figures/factorisation.py
"""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

# Made-up weights for a grid of 3 rows and 4 columns. Each row of a map sums to 1, as after a softmax.
ROW_MAP = np.array([[0.7, 0.2, 0.1], [0.1, 0.5, 0.4], [0.1, 0.1, 0.8]])
COLUMN_MAP = np.array([[0.6, 0.2, 0.1, 0.1], [0.3, 0.4, 0.2, 0.1], [0.1, 0.1, 0.5, 0.3], [0.1, 0.1, 0.1, 0.7]])
MARKED_QUERY_ROW = 1
MARKED_KEY_ROW = 2
MARK_COLOUR = "tab:orange"


def draw_map(axes: Axes, weights: np.ndarray, title: str, unit: str) -> None:
    axes.imshow(weights, cmap="Blues", vmin=0)
    axes.set(title=title, xlabel=f"key {unit}", ylabel=f"query {unit}", xticks=[], yticks=[])


def write_weights(axes: Axes, weights: np.ndarray) -> None:
    for (row, column), weight in np.ndenumerate(weights):
        colour = "white" if weight > 0.6 * weights.max() else "black"
        axes.text(column, row, f"{weight:.1f}", ha="center", va="center", color=colour)


def mark_block(axes: Axes, row: int, column: int, side: int) -> None:
    """Outline one block of `side` x `side` entries. `row` and `column` count blocks."""
    corner = (column * side - 0.5, row * side - 0.5)
    axes.add_patch(Rectangle(corner, side, side, fill=False, color=MARK_COLOUR, linewidth=3, clip_on=False, zorder=3))


def main() -> None:
    height = len(ROW_MAP)
    width = len(COLUMN_MAP)
    figure = Figure(figsize=(9, 4), layout="constrained")
    rows, times, columns, equals, full = figure.subplots(1, 5, width_ratios=[height, 0.7, width, 0.7, 7])

    draw_map(rows, ROW_MAP, "row map A\nH x H", "row")
    write_weights(rows, ROW_MAP)
    mark_block(rows, MARKED_QUERY_ROW, MARKED_KEY_ROW, 1)

    draw_map(columns, COLUMN_MAP, "column map B\nW x W", "column")
    write_weights(columns, COLUMN_MAP)
    mark_block(columns, 0, 0, width)

    draw_map(full, np.kron(ROW_MAP, COLUMN_MAP), "full map, never built\nHW x HW", "cell")
    for block in range(1, height):
        full.axhline(block * width - 0.5, color="grey", linewidth=1)
        full.axvline(block * width - 0.5, color="grey", linewidth=1)
    mark_block(full, MARKED_QUERY_ROW, MARKED_KEY_ROW, width)

    for axes, sign in ((times, r"$\otimes$"), (equals, "=")):
        axes.text(0.5, 0.5, sign, fontsize=24, ha="center", va="center")
        axes.set_axis_off()
    factor = ROW_MAP[MARKED_QUERY_ROW, MARKED_KEY_ROW]
    figure.supxlabel(f"A grid of H = {height} rows and W = {width} columns. The marked block is {factor} times B.")
    figure.savefig(Path(__file__).with_suffix(".png"), dpi=100)


if __name__ == "__main__":
    main()
