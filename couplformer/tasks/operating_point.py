"""What each threshold would give, and the one that reaches a target recall or precision."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from matplotlib.figure import Figure

LARGEST_MARGIN = 30  # beyond it, a probability in float64 no longer gives the margin back


@dataclass(frozen=True)
class Target:
    """One of the two is set."""

    recall: float | None = None
    precision: float | None = None


@dataclass(frozen=True)
class Curve:
    """One entry per threshold, from the one that flags every image upwards."""

    thresholds: np.ndarray
    recall: np.ndarray
    precision: np.ndarray
    false_positive_rate: np.ndarray

    @classmethod
    def of(cls, truth: np.ndarray, margins: np.ndarray) -> "Curve":
        """A threshold lies midway between two images, so that rounding tips neither."""
        margins = np.nan_to_num(margins.astype(np.float64)).clip(-LARGEST_MARGIN, LARGEST_MARGIN)
        distinct, place = np.unique(margins, return_inverse=True)
        cuts = np.append(distinct[0] - 1, (distinct[:-1] + distinct[1:]) / 2)
        flagged = np.bincount(place)[::-1].cumsum()[::-1]
        right = np.bincount(place, truth)[::-1].cumsum()[::-1]
        wrong = flagged - right
        return cls(_probability(cuts), right / max(1, right[0]), right / flagged, wrong / max(1, wrong[0]))

    def place_of(self, target: Target) -> int:
        """Meet the target at the least cost, and take whatever more that cost buys.

        Of a precision that is out of reach, come nearest.
        """
        if target.recall:
            highest = np.flatnonzero(self.recall >= target.recall)[-1]
            return int(np.argmax(self.false_positive_rate == self.false_positive_rate[highest]))
        lowest = np.argmax(self.precision >= min(target.precision or 0, self.precision.max()))
        return int(np.flatnonzero(self.recall == self.recall[lowest])[-1])


def threshold_for(target: Target, truth: np.ndarray, margins: np.ndarray) -> float:
    if not truth.any():
        return 0.5
    curve = Curve.of(truth, margins)
    return float(curve.thresholds[curve.place_of(target)])


def curve_figure(curve: Curve, in_use: dict[str, float], title: str) -> "Figure":
    """Draw what each recall costs. `in_use` has the three measures at the model's own threshold."""
    from matplotlib.figure import Figure

    from couplformer.analysis.figures import plain

    figure = Figure(figsize=(9, 4), layout="constrained")
    figure.suptitle(plain(title))
    for axes, name in zip(figure.subplots(1, 2), ("false_positive_rate", "precision"), strict=True):
        axes.plot(curve.recall, getattr(curve, name))
        axes.plot(in_use["recall"], in_use[name], "o", label="the model's threshold")
        axes.set(xlabel="recall", ylabel=name.replace("_", " "), xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
        axes.grid(alpha=0.3)
    axes.legend(loc="lower left")
    return figure


def _probability(log_odds: Any) -> Any:
    """The logistic function. `python -m couplformer.check` imports this module without SciPy."""
    return np.exp(-np.logaddexp(0, -log_odds))
