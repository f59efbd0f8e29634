"""How sure a score is: 95% intervals over groups of images, and over seeds or folds."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

RESAMPLES = 300  # only their spread is used, which needs far fewer than their percentiles would
# A few mistakes say little about how they cluster, so the spread allows for this much of a group that is all wrong.
UNSEEN_FAILURE = 0.25
PERCENTAGES = ("top1", "top5")  # every other score with an interval runs from 0 to 1


class Estimate(NamedTuple):
    """A value with its 95% interval. A single seed, fold or group gives no interval."""

    value: float
    low: float | None = None
    high: float | None = None


@dataclass(frozen=True)
class ByImage:
    """An evaluation in the form that resampling and comparing need."""

    weighted: Callable[[np.ndarray], dict[str, float]]  # the main scores, if each image counted so many times
    errors: np.ndarray  # how much is wrong in each image; 0 if nothing is
    class_counts: dict[str, int]  # the images that have each class
    # For a score that rests on only some of the images, such as a recall: which ones
    rests_on: Mapping[str, np.ndarray] = field(default_factory=dict)
    is_right_or_wrong: bool = False  # whether an image is one or the other, so that a whole group may be wrong


def mean_with_interval(values: Sequence[float]) -> Estimate:
    """Estimate the mean of scores over seeds or folds, by Student's t."""
    mean = float(np.mean(values))
    if len(values) < 2:
        return Estimate(mean)
    return _around(mean, float(np.std(values, ddof=1)) / math.sqrt(len(values)), len(values))


def paired_difference(new: Sequence[float], old: Sequence[float]) -> Estimate:
    """Estimate by how much `new` exceeds `old`, from scores that are paired by seed or by fold."""
    return mean_with_interval([one - other for one, other in zip(new, old, strict=True)])


def intervals(images: ByImage, groups: np.ndarray) -> dict[str, list[float]]:
    """Give each score its interval. `groups` has a number for each image, and equal numbers are resampled together.

    The resamples say how many independent images would give the same spread, and the interval is Wilson's for that
    many. Unlike their percentiles, it does not shrink to nothing where a few images are all answered rightly.
    """
    resampled = _resampled(images.weighted, groups)
    found = {}
    for name, value in images.weighted(np.ones(len(groups))).items():
        top = 100 if name in PERCENTAGES else 1
        _, sizes = np.unique(groups[images.rests_on.get(name, slice(None))], return_counts=True)
        low, high = 0.0, 1.0
        if len(sizes) > 1 and math.isfinite(value):
            spread = _spread(resampled[name], len(sizes)) / top
            low, high = _wilson(value / top, spread, sizes, UNSEEN_FAILURE * images.is_right_or_wrong)
        found[name] = [top * low, top * high]
    return found


def differences(new: ByImage, old: ByImage, groups: np.ndarray) -> dict[str, Estimate]:
    """Estimate by how much each score of `new` exceeds that of `old`. Both are of the same images."""

    def weighted(weights: np.ndarray) -> dict[str, float]:
        before = old.weighted(weights)
        return {name: value - before[name] for name, value in new.weighted(weights).items() if name in before}

    resampled = _resampled(weighted, groups)
    found = {}
    for name, value in weighted(np.ones(len(groups))).items():
        count = len(np.unique(groups[new.rests_on.get(name, slice(None))]))
        found[name] = _around(value, _spread(resampled[name], count), count) if count > 1 else Estimate(value)
    return found


def ranking_quality(truth: np.ndarray, scores: np.ndarray) -> Callable[[np.ndarray], float]:
    """Sort once, and return average precision as a function of the images' weights. Without positives it is NaN."""
    order = np.argsort(-scores, kind="stable")
    falling = -scores[order]
    places = np.flatnonzero(truth[order])
    last_tied = np.searchsorted(falling, falling[places], "right") - 1
    last_tied_positive = np.searchsorted(places, last_tied, "right") - 1

    def weighted(weights: np.ndarray) -> float:
        ranked = weights[order]
        positives = ranked[places]
        precision = positives.cumsum()[last_tied_positive] / ranked.cumsum()[last_tied].clip(min=1)
        return ratio(positives @ precision, positives.sum())

    return weighted


def average_precision(truth: np.ndarray, scores: np.ndarray) -> float:
    return ranking_quality(truth, np.nan_to_num(scores))(np.ones(len(truth)))


def ratio(part: float, whole: float) -> float:
    return float(part / whole) if whole else math.nan


def mean_of_known(values: Sequence[float] | np.ndarray) -> float:
    """Average over the classes that a resample has. Those that it lacks are NaN."""
    known = np.asarray(values)[np.isfinite(values)]
    return ratio(known.sum(), len(known))


def _resampled(weighted: Callable[[np.ndarray], dict[str, float]], groups: np.ndarray) -> dict[str, list[float]]:
    values = defaultdict(list)
    for weights in _weights(groups):
        for name, value in weighted(weights).items():
            if math.isfinite(value):
                values[name].append(value)
    return values


def _weights(groups: np.ndarray) -> Iterator[np.ndarray]:
    """Draw as many groups as there are, with replacement, and count how often each image is drawn."""
    distinct, place = np.unique(groups, return_inverse=True)
    count = len(distinct)
    random = np.random.default_rng(0)
    for _ in range(RESAMPLES):
        yield np.bincount(random.integers(count, size=count), minlength=count).astype(float)[place]


def _spread(resampled: Sequence[float] | np.ndarray, count: int) -> float:
    """Resampling `count` groups understates a variance by one part in `count`."""
    return float(np.std(resampled, ddof=1)) * math.sqrt(count / (count - 1))


def _wilson(share: float, spread: float, sizes: np.ndarray, unseen_failure: float) -> tuple[float, float]:
    images = equal_groups = float(sizes.sum() ** 2 / np.square(sizes).sum())  # if siblings always agreed
    if 0 < share < 1 and spread > 1e-9:
        allowance = unseen_failure / equal_groups
        images = (share * (1 - share) + allowance) / (spread**2 + allowance / equal_groups)
    weight = _quantile(len(sizes)) ** 2 / images
    centre = share + weight / 2
    half = math.sqrt(max(0.0, weight * share * (1 - share)) + weight**2 / 4)
    return max(0.0, min(share, (centre - half) / (1 + weight))), min(1.0, max(share, (centre + half) / (1 + weight)))


def _around(value: float, spread: float, count: int) -> Estimate:
    half = _quantile(count) * spread
    return Estimate(value, value - half, value + half)


def _quantile(count: int) -> float:
    from scipy.special import stdtrit  # here, since `python -m couplformer.check` trains without SciPy

    return float(stdtrit(count - 1, 0.975))
