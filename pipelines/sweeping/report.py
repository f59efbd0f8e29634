"""A sweep's results: mean and spread over seeds, the published figures beside them, and each switch's effect."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipelines.runtime.config.keys import as_text, is_operational
from pipelines.runtime.config.metrics import metric_named
from pipelines.runtime.console import tables
from pipelines.runtime.console.tables import mean_and_spread
from pipelines.sweeping.definition import PublishedFigure, Sweep
from pipelines.sweeping.trials import Trial, short_keys

Row = dict[str, Any]


@dataclass(frozen=True)
class Outcome:
    trial: Trial
    settings: dict[str, Any]  # the resolved recipe, flat
    result: dict[str, Any] | None
    error: str | None = None

    @property
    def status(self) -> str:
        if self.result is None:
            return "failed" if self.error else "unfinished"
        return "stopped early" if self.result["stopped_early"] else "finished"


@dataclass(frozen=True)
class Cell:
    """The trials that differ only in their seed."""

    axes: dict[str, Any]
    outcomes: list[Outcome]
    published: dict[str, float | str]

    def values(self, metric: str) -> list[float]:
        """A trial that was stopped early counts only if no seed finished: their scores are not comparable."""
        scored = [outcome for outcome in self.outcomes if outcome.status == "finished"] or self.outcomes
        return [outcome.result[metric] for outcome in scored if outcome.result and metric in outcome.result]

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
    facts, found = outcome.settings | outcome.trial.axes, {}

    def holds(key: str, value: Any) -> bool:
        return facts.get(key) in (value, [value])  # a resolved recipe has a list per stage

    for figure in figures:
        options = {None: figure.value} if figure.by is None else figure.values
        for option, value in options.items():
            where = figure.where | ({figure.by: option} if figure.by else {})
            if value is not None and all(holds(*pair) for pair in where.items()):
                found[figure.metric] = value
    return found


def effects(sweep: Sweep, outcomes: list[Outcome]) -> list[Row]:
    """On minus off, over the pairs of trials that differ in that key alone; separately for each point of the grid."""
    rows = []
    for key in sweep.report.effects:
        pairs: dict[str, dict[bool, Outcome]] = {}
        for outcome in (outcome for outcome in outcomes if outcome.status == "finished"):
            # As it was given: resolved, it follows from the kind of crop.
            settings = outcome.settings | {"data.crop_pct": outcome.trial.recipe.data.crop_pct}
            rest = {other: value for other, value in settings.items() if other != key and not is_operational(other)}
            pairs.setdefault(json.dumps(rest, sort_keys=True), {})[bool(settings.get(key))] = outcome
        points: dict[str, list[dict[bool, Outcome]]] = {}
        for pair in (pair for pair in pairs.values() if len(pair) == 2):
            point = {axis: value for axis, value in pair[True].trial.axes.items() if axis in sweep.grid and axis != key}
            points.setdefault(json.dumps(point), []).append(pair)
        for point_text, matched in points.items():
            row = {"effect of": key} | json.loads(point_text) | {"pairs": len(matched)}
            for metric in sweep.report.metrics:
                changes = [(pair[True].result or {})[metric] - (pair[False].result or {})[metric] for pair in matched]
                row[metric], row[f"{metric}_std"] = mean_and_spread(changes)
            rows.append(row)
    return rows


def write_report(sweep: Sweep, outcomes: list[Outcome], folder: Path) -> dict[str, Any]:
    from pipelines.sweeping import plots

    cells, rows, changes = cells_of(sweep, outcomes), [], effects(sweep, outcomes)
    for cell in cells:
        rows.append(row := dict(cell.axes))
        for metric in sweep.report.metrics:
            row[metric], row[f"{metric}_std"] = mean_and_spread(cell.values(metric))
            if any(metric in other.published for other in cells):
                row[f"{metric}_published"] = cell.published.get(metric)
        row["trials"] = cell.status
    trials = [
        {"trial": outcome.trial.name, **outcome.trial.axes, "seed": outcome.trial.recipe.seed, "status": outcome.status}
        | {key: (outcome.result or {}).get(key) for key in (*sweep.report.metrics, "split", "steps", "mlflow_run_id")}
        | {"error": outcome.error}
        for outcome in outcomes
    ]

    parts = [
        _table(rows, sweep, ""),
        "± is the standard deviation over seeds." if len(sweep.seeds) > 1 else "One seed per row.",
    ]
    if changes:
        parts += [
            "Each switch's effect: on minus off, ± over the pairs that differ in nothing else.",
            _table(changes, sweep, "+"),
        ]
    published = ""
    if any(cell.published for cell in cells):
        published = f"Published: {sweep.report.source} How ours differs: {sweep.report.differences}".strip()
        parts.append(tables.escaped(published))
    parts += [
        tables.escaped(f"Failed: {outcome.trial.name}: {outcome.error[:300]}") for outcome in outcomes if outcome.error
    ]
    text = "\n\n".join(parts)
    (folder / "results.md").write_text(text + "\n", "utf-8")
    for name, content in {"results": rows, "trials": trials, "effects": changes}.items():
        if content:
            (folder / f"{name}.csv").write_text(tables.as_csv(content), "utf-8", newline="")
    plots.results_figure(cells, sweep.report.metrics).savefig(folder / "results.png", dpi=110)
    return {"results": rows, "effects": changes, "trials": trials, "published": published, "text": text}


def _table(rows: list[Row], sweep: Sweep, sign: str) -> str:
    short, shown = short_keys({key: None for row in rows for key in row}), []
    for row in rows:
        line = {
            short[key]: None if value is None else as_text(value)
            for key, value in row.items()
            if not key.endswith("_std")
        }
        for metric in (metric for metric in sweep.report.metrics if row[metric] is not None):
            line[metric] = metric_named(metric).number(row[metric], row[f"{metric}_std"], sign)
        shown.append(line)
    return tables.markdown(shown)
