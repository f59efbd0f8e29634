"""The one rule by which a sweep, and a workflow's `.best`, choose a trial."""

import json
import math
from typing import Any

from pipelines.runtime.config.metrics import metric_named
from pipelines.runtime.console.tables import Row
from pipelines.runtime.storage.seeds import SeedResult, mean_over_seeds
from pipelines.sweeping.trials import Trial

NOT_ON_TEST = "`best` chooses between trials, which must not be done on test; set data.holdout"


def best_trial(trials: list[Trial], rows: list[Row], metric: str) -> Trial | None:
    """Find the first seed of the setting whose mean on `val` is best. `rows` are the report's table of trials.

    Trials that were stopped early count only if none finished. There is no best if any was scored on `test`.
    """
    scored = [row for row in rows if row[metric] is not None and not math.isnan(row[metric])]
    if not scored or any(row["split"] != "val" for row in scored):
        return None
    by_name = {trial.name: trial for trial in trials}
    settings: dict[str, list[Row]] = {}
    for row in [row for row in scored if row["status"] == "finished"] or scored:
        settings.setdefault(json.dumps(by_name[row["trial"]].axes), []).append(row)

    def mean(seeds: list[Row]) -> float:
        return mean_over_seeds((SeedResult(row["trial"], row["status"], row) for row in seeds), metric)[0] or 0

    best = (min if metric_named(metric).lower_is_better else max)(settings.values(), key=mean)
    return by_name[best[0]["trial"]]


def best_score(best: dict[str, Any]) -> str:
    """Word the report's `best`, such as "top-1 97.25 ± 0.10% on val, 96.80 ± 0.31% on test"."""
    metric = metric_named(best["metric"])
    scores = [
        f"{metric.number(best[split], best[f'{split}_std'])}{metric.unit} on {split}"
        for split in ("val", "test")
        if best[split] is not None
    ]
    return f"{metric.label} {', '.join(scores)}"
