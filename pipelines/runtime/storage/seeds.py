"""The mean over seeds, for `runs`, sweeps and workflows alike."""

import math
import statistics
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple


class SeedResult(NamedTuple):
    seed: Any
    status: str
    scores: Mapping[str, Any]


def counted_seeds(results: Iterable[SeedResult]) -> list[SeedResult]:
    """Select the results that are averaged, from runs that differ only in their seed.

    A run that stopped early had fewer steps, so it counts only if none finished. A repeat of a seed counts once.
    """
    scored = [result for result in results if result.scores]
    finished = [result for result in scored if result.status == "finished"]
    by_seed: dict[Any, SeedResult] = {}
    for result in finished or scored:
        by_seed.setdefault(result.seed, result)
    return list(by_seed.values())


def mean_over_seeds(results: Iterable[SeedResult], metric: str) -> tuple[float | None, float | None]:
    scores = [result.scores.get(metric) for result in counted_seeds(results)]
    return mean_and_spread([score for score in scores if isinstance(score, int | float)])


def mean_and_spread(values: list[float]) -> tuple[float | None, float | None]:
    has_spread = len(values) > 1 and all(map(math.isfinite, values))
    return statistics.mean(values) if values else None, statistics.stdev(values) if has_spread else None
