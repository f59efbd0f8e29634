"""How each trial ended, and the trials grouped over seeds. The tables and the plot are both made from these."""

import json
from dataclasses import dataclass, field, replace
from typing import Any

from pipelines.runtime.storage.records import run_status
from pipelines.runtime.storage.seeds import SeedResult, counted_seeds, mean_and_spread, mean_over_seeds
from pipelines.sweeping.definition import PublishedFigure, Sweep
from pipelines.sweeping.trials import Trial


@dataclass(frozen=True)
class Outcome:
    trial: Trial
    settings: dict[str, Any]  # the resolved recipe, flat
    result: dict[str, Any] | None
    error: str | None = None
    test: dict[str, float] | None = None  # the scores on test
    costs: dict[str, float | None] = field(default_factory=dict)
    evaluations: list[dict[str, float]] = field(default_factory=list)  # read only for `report.curves`

    def on_test(self) -> "Outcome":
        """Return the outcome with the scores on test in place of those that the trials are compared by."""
        if self.result is None:
            return self
        return replace(self, result=(self.test or {}) | {"stopped_early": self.result["stopped_early"]})

    @property
    def status(self) -> str:
        return "failed" if self.error and self.result is None else run_status(self.result)


@dataclass(frozen=True)
class Cell:
    """The trials that differ only in their seed and their fold."""

    axes: dict[str, Any]
    outcomes: list[Outcome]
    published: dict[str, float | str]

    def mean(self, metric: str) -> tuple[float | None, float | None]:
        """Return the mean and the spread over the seeds."""
        return mean_over_seeds(self._seeds, metric)

    def curve(self, metric: str) -> dict[float, tuple[float | None, float | None]]:
        """Return the mean and the spread at each epoch that all seeds were evaluated at, so that the means compare."""
        seeds = {result.seed for result in counted_seeds(self._seeds)}
        by_epoch: dict[float, list[float]] = {}
        for outcome in self.outcomes:
            for scores in outcome.evaluations:
                if outcome.trial.name in seeds and metric in scores:
                    by_epoch.setdefault(scores["epoch"], []).append(scores[metric])
        return {epoch: mean_and_spread(values) for epoch, values in by_epoch.items() if len(values) == len(seeds)}

    @property
    def _seeds(self) -> list[SeedResult]:
        return [SeedResult(one.trial.name, one.status, one.result or {}) for one in self.outcomes]

    @property
    def status(self) -> str:
        statuses = [outcome.status for outcome in self.outcomes]
        return ", ".join(f"{statuses.count(status)} {status}" for status in dict.fromkeys(statuses))


def cells_of(sweep: Sweep, outcomes: list[Outcome]) -> list[Cell]:
    groups: dict[str, list[Outcome]] = {}
    for outcome in outcomes:
        groups.setdefault(json.dumps(outcome.trial.axes), []).append(outcome)
    return [Cell(group[0].trial.axes, group, _published(sweep.report.published, group[0])) for group in groups.values()]


def _published(figures: list[PublishedFigure], outcome: Outcome) -> dict[str, float | str]:
    """Find the published value of each metric that has one for this trial's settings."""
    facts = outcome.settings | outcome.trial.axes

    def holds(key: str, value: Any) -> bool:
        return facts.get(key) in (value, [value])  # a resolved recipe has a list per stage

    found = {}
    for figure in figures:
        options = {None: figure.value} if figure.by is None else figure.values
        for option, value in options.items():
            where = figure.where | ({figure.by: option} if figure.by else {})
            if value is not None and all(holds(*pair) for pair in where.items()):
                found[figure.metric] = value
    return found
