"""A confusion matrix as a figure."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MATRIX_CLASSES = 30


def confusion_figure(labels: np.ndarray, predicted: np.ndarray, classes: Sequence[str]) -> "Figure":
    """Draw the confusion matrix. Of many classes, it shows those that take part in the most mistakes."""
    wrong = predicted != labels
    totals = np.bincount(labels, minlength=len(classes))
    mistakes = np.bincount(np.concatenate([labels[wrong], predicted[wrong]]), minlength=len(classes))
    shown = np.sort(np.argsort(-mistakes, kind="stable")[:MATRIX_CLASSES])
    counts = (labels == shown[:, None]).astype(float) @ (predicted[:, None] == shown)
    return _matrix(counts, totals, shown, classes, writes_counts=True)


def matrix_figure(confusion: np.ndarray, classes: Sequence[str]) -> "Figure":
    """The same from a whole matrix of counts. They may be too long for their cells, which give percentages."""
    mistakes = confusion.sum(0) + confusion.sum(1) - 2 * confusion.diagonal()
    shown = np.sort(np.argsort(-mistakes, kind="stable")[:MATRIX_CLASSES])
    return _matrix(confusion[np.ix_(shown, shown)], confusion.sum(1), shown, classes, writes_counts=False)


def _matrix(
    counts: np.ndarray, totals: np.ndarray, shown: np.ndarray, classes: Sequence[str], writes_counts: bool
) -> "Figure":
    from matplotlib.figure import Figure

    from couplformer.analysis.figures import plain

    shares = counts / totals[shown, None].clip(min=1)
    written = counts if writes_counts else np.rint(100 * shares)
    names = [plain(classes[label][:24]) for label in shown]

    side = 3.6 + 0.28 * len(shown)
    figure = Figure(figsize=(side + 1, side), layout="constrained")
    axes = figure.subplots()
    figure.colorbar(axes.imshow(shares, cmap="Blues", vmin=0, vmax=1), label="share of the true class", shrink=0.7)
    for row, column in zip(*written.nonzero(), strict=True):
        colour = "white" if shares[row, column] > 0.5 else "black"
        axes.text(column, row, f"{written[row, column]:.0f}", ha="center", va="center", color=colour, fontsize=8)
    axes.set_xticks(range(len(shown)), names, rotation=45, ha="right")
    axes.set_yticks(range(len(shown)), names)
    title = f"the {len(shown)} most confused of {len(classes)} classes" if len(shown) < len(classes) else ""
    axes.set(xlabel="predicted", ylabel="true", title=title)
    return figure
