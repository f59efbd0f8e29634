"""A sweep's results: mean and spread over seeds, the published figures beside them, and each switch's effect."""

import json
from pathlib import Path
from typing import Any

from pipelines.runtime.config.keys import as_text, is_operational
from pipelines.runtime.config.metrics import metric_named
from pipelines.runtime.console import tables
from pipelines.runtime.console.tables import Row, mean_and_spread
from pipelines.sweeping.definition import Sweep
from pipelines.sweeping.outcomes import Cell, Outcome, cells_of
from pipelines.sweeping.trials import short_keys


def write_report(sweep: Sweep, outcomes: list[Outcome], folder: Path) -> dict[str, Any]:
    """Write the tables and the plot into `folder`, and return the tables."""
    from pipelines.sweeping import plots  # matplotlib is slow to import, and a dry run does not need it

    cells = cells_of(sweep, outcomes)
    rows = {
        "results": _result_rows(cells, sweep.report.metrics),
        "effects": effects(sweep, outcomes),
        "trials": [_trial_row(outcome, sweep.report.metrics) for outcome in outcomes],
    }
    published = ""
    if any(cell.published for cell in cells):
        published = f"Published: {sweep.report.source} How ours differs: {sweep.report.differences}".strip()
    text = _markdown(sweep, rows, published)

    (folder / "results.md").write_text(text + "\n", "utf-8")
    for name, table in rows.items():
        if table:
            (folder / f"{name}.csv").write_text(tables.as_csv(table), "utf-8", newline="")
    plots.results_figure(cells, sweep.report.metrics).savefig(folder / "results.png", dpi=110)
    return {**rows, "published": published, "text": text}


def unfinished_trials(report: dict[str, Any]) -> list[Row]:
    """Select the trials that have no result, from what `write_report` returned."""
    return [row for row in report["trials"] if row["status"] in ("failed", "unfinished")]


def effects(sweep: Sweep, outcomes: list[Outcome]) -> list[Row]:
    """Average each switch's effect, on minus off, separately for each point of the grid."""
    rows = []
    for key in sweep.report.effects:
        points: dict[str, list[tuple[Outcome, Outcome]]] = {}
        for off, on in _pairs(outcomes, key):
            point = {axis: value for axis, value in on.trial.axes.items() if axis in sweep.grid and axis != key}
            points.setdefault(json.dumps(point), []).append((off, on))
        for point_text, pairs in points.items():
            row = {"effect of": key} | json.loads(point_text) | {"pairs": len(pairs)}
            for metric in sweep.report.metrics:
                changes = [(on.result or {})[metric] - (off.result or {})[metric] for off, on in pairs]
                row[metric], row[f"{metric}_std"] = mean_and_spread(changes)
            rows.append(row)
    return rows


def _pairs(outcomes: list[Outcome], key: str) -> list[tuple[Outcome, Outcome]]:
    """Pair the finished trials that differ in `key` alone, as (off, on)."""
    alike: dict[str, dict[bool, Outcome]] = {}
    for outcome in outcomes:
        if outcome.status != "finished":
            continue
        # As it was given: resolved, it follows from the kind of crop.
        settings = outcome.settings | {"data.crop_pct": outcome.trial.recipe.data.crop_pct}
        rest = {other: value for other, value in settings.items() if other != key and not is_operational(other)}
        alike.setdefault(json.dumps(rest, sort_keys=True), {})[bool(settings.get(key))] = outcome
    return [(pair[False], pair[True]) for pair in alike.values() if len(pair) == 2]


def _result_rows(cells: list[Cell], metrics: list[str]) -> list[Row]:
    rows = []
    for cell in cells:
        row = dict(cell.axes)
        for metric in metrics:
            row[metric], row[f"{metric}_std"] = mean_and_spread(cell.values(metric))
            if any(metric in other.published for other in cells):
                row[f"{metric}_published"] = cell.published.get(metric)
        row["trials"] = cell.status
        rows.append(row)
    return rows


def _trial_row(outcome: Outcome, metrics: list[str]) -> Row:
    trial = outcome.trial
    result = outcome.result or {}
    row = {"trial": trial.name, **trial.axes, "seed": trial.recipe.seed, "status": outcome.status}
    row |= {key: result.get(key) for key in (*metrics, "split", "steps", "mlflow_run_id")}
    row["error"] = outcome.error
    return row


def _markdown(sweep: Sweep, rows: dict[str, list[Row]], published: str) -> str:
    parts = [_table(rows["results"], sweep.report.metrics)]
    parts.append("± is the standard deviation over seeds." if len(sweep.seeds) > 1 else "One seed per row.")
    if rows["effects"]:
        parts.append("Each switch's effect: on minus off, ± over the pairs that differ in nothing else.")
        parts.append(_table(rows["effects"], sweep.report.metrics, sign="+"))
    if published:
        parts.append(tables.escaped(published))
    for row in rows["trials"]:
        if row["error"]:
            parts.append(tables.escaped(f"Failed: {row['trial']}: {row['error'][:300]}"))
    return "\n\n".join(parts)


def _table(rows: list[Row], metrics: list[str], sign: str = "") -> str:
    """Format the rows with short headings, and with each mean and its spread in one column."""
    short = short_keys({key for row in rows for key in row})
    lines = []
    for row in rows:
        line = {
            short[key]: None if value is None else as_text(value)
            for key, value in row.items()
            if not key.endswith("_std")
        }
        for metric in metrics:
            if row[metric] is not None:
                line[metric] = metric_named(metric).number(row[metric], row[f"{metric}_std"], sign)
        lines.append(line)
    return tables.markdown(lines)
