"""A sweep's results: mean and spread over seeds on val and on test, the best trial, and paired differences."""

import statistics
from dataclasses import replace
from pathlib import Path
from typing import Any

from couplformer.tasks.uncertainty import mean_with_interval
from data_prep.files import Location
from pipelines.runtime.console import tables
from pipelines.runtime.console.tables import Row
from pipelines.runtime.inputs.seen_images import COUNTS, caveats
from pipelines.runtime.tasks.registry import task_named
from pipelines.sweeping import differences, latex, presentation, web_page
from pipelines.sweeping.choice import best_trial
from pipelines.sweeping.definition import Sweep
from pipelines.sweeping.outcomes import Cell, Outcome, cells_of

TABLES = ("results", "test", "differences", "effects", "trials")


def write_report(
    sweep: Sweep, outcomes: list[Outcome], folder: Path, speed: str = "", set_up: dict[str, list[Row]] | None = None
) -> dict[str, Any]:
    """Write the tables and the plots into `folder`, and return the tables. `speed` says how speeds were measured."""
    metrics = sweep.report.metrics
    cells = cells_of(sweep, outcomes)
    test_metrics = _scored_on_test(metrics, outcomes)
    test_cells = [replace(cell, outcomes=[outcome.on_test() for outcome in cell.outcomes]) for cell in cells]
    report: dict[str, Any] = {
        "results": _result_rows(cells, metrics),
        "test": _result_rows(test_cells, test_metrics) if test_metrics else [],
        "effects": differences.effects(sweep, outcomes),
        "trials": [_trial_row(outcome, metrics, test_metrics) for outcome in outcomes],
        "published": "",
        "speed": speed,
        "caveats": _caveats(outcomes),
        **(set_up or {}),
    }
    split = presentation.split_of(report)
    baseline = differences.baseline_of(sweep)
    report["baseline"] = differences.baseline_name(baseline)
    report["differences"] = differences.from_baseline(baseline, cells, metrics, split)
    if test_metrics and split != "test":
        report["differences"] += differences.from_baseline(baseline, test_cells, test_metrics, "test")
    if sweep.folds:
        report["folds"] = sweep.folds
    if any(cell.published for cell in cells):
        report["published"] = f"Published: {sweep.report.source} How ours differs: {sweep.report.differences}".strip()
    report["best"] = _best(report, outcomes, metrics[0])
    text = presentation.markdown(report, len(sweep.seeds))

    (folder / "results.md").write_text(text + "\n", "utf-8")
    for name in TABLES:
        if report[name]:
            (folder / f"{name}.csv").write_text(tables.as_csv(report[name]), "utf-8", newline="")
    for_paper = presentation.latex_tables(report)
    for name, table in for_paper.items():
        (folder / f"{name}.tex").write_text(latex.tabular(table), "utf-8")
    (folder / "tables.tex").write_text(latex.document(list(for_paper.values())), "utf-8")
    if curves := _curve_rows(cells, sweep.report.curves):
        (folder / "curves.csv").write_text(tables.as_csv(curves), "utf-8", newline="")

    from pipelines.sweeping import plots  # matplotlib is slow to import, and a dry run does not need it

    figures = {
        "results": plots.results_figure(cells, metrics, split),
        "test": plots.results_figure(test_cells, test_metrics, "test") if test_metrics else None,
        "cost": plots.cost_figure(cells, metrics[0], split),
        "curves": plots.curves_figure(cells, sweep.report.curves, split) if curves else None,
    }
    for name, figure in figures.items():
        if figure:
            plots.save(figure, folder / name)
    sections = web_page.sweep_sections(report, Location.of(folder), ("Set-up", "Results"))
    (folder / web_page.PAGE).write_text(web_page.render(sweep.name, "", sections), "utf-8", "replace")
    return report | {"text": text}


def _caveats(outcomes: list[Outcome]) -> dict[str, str]:
    """Say for each table what overlaps with training, in the trial where most does."""
    found = {}
    for table, scores in (("results", [one.result for one in outcomes]), ("test", [one.test for one in outcomes])):
        worst = max(filter(None, scores), key=lambda one: [one.get(name, 0) for name in COUNTS], default={})
        if sentences := caveats(worst):
            found[table] = ". ".join(sentences) + "."
    return found


def _scored_on_test(metrics: list[str], outcomes: list[Outcome]) -> list[str]:
    """Select the metrics for the table on test. Locality, for one, is measured only while a trial trains."""
    scored = {name for outcome in outcomes for name in outcome.test or ()}
    main = task_named(outcomes[0].trial.recipe.task).main_metric
    return [metric for metric in metrics if metric in scored] or [metric for metric in [main] if metric in scored]


def _best(report: dict[str, Any], outcomes: list[Outcome], metric: str) -> dict[str, Any] | None:
    """Describe the best trial. The scores are those of its setting, over the seeds."""
    if (trial := best_trial([outcome.trial for outcome in outcomes], report["trials"], metric)) is None:
        return None
    number = presentation.row_of(trial.axes, report["results"])
    best: dict[str, Any] = {"trial": trial.name, "axes": trial.axes, "metric": metric}
    for split, rows in (("val", report["results"]), ("test", report["test"])):
        row = rows[number] if rows else {}
        best |= {split: row.get(metric), f"{split}_std": row.get(f"{metric}_std")}
    return best


def unfinished_trials(report: dict[str, Any]) -> list[Row]:
    """Select the trials that have no result, from what `write_report` returned."""
    return [row for row in report["trials"] if row["status"] in ("failed", "unfinished")]


def _result_rows(cells: list[Cell], metrics: list[str]) -> list[Row]:
    rows = []
    for cell in cells:
        row = dict(cell.axes)
        for metric in metrics:
            row[metric], row[f"{metric}_std"] = cell.mean(metric)
            if cell.outcomes[0].trial.recipe.data.folds:
                row[f"{metric}_low"], row[f"{metric}_high"] = _interval_over_folds(cell, metric)
            if any(metric in other.published for other in cells):
                row[f"{metric}_published"] = cell.published.get(metric)
        row |= cell.outcomes[0].costs
        row["trials"] = cell.status
        rows.append(row)
    return rows


def _interval_over_folds(cell: Cell, metric: str) -> tuple[float | None, float | None]:
    """The seeds of one fold are scored on the same images, and so count as one."""
    folds: dict[int | None, list[float]] = {}
    for outcome in cell.outcomes:
        if outcome.status == "finished" and (score := (outcome.result or {}).get(metric)) is not None:
            folds.setdefault(outcome.trial.recipe.data.fold, []).append(score)
    return mean_with_interval(list(map(statistics.fmean, folds.values())))[1:] if folds else (None, None)


def _curve_rows(cells: list[Cell], metrics: list[str]) -> list[Row]:
    rows = []
    for cell in cells:
        for metric in metrics:
            for epoch, (mean, spread) in cell.curve(metric).items():
                rows.append(cell.axes | {"metric": metric, "epoch": epoch, "mean": mean, "std": spread})
    return rows


def _trial_row(outcome: Outcome, metrics: list[str], test_metrics: list[str]) -> Row:
    trial = outcome.trial
    result = outcome.result or {}
    row = {"trial": trial.name, **trial.axes, **trial.repeat, "status": outcome.status}
    row |= {key: result.get(key) for key in (*metrics, "split", "steps", "mlflow_run_id")}
    row["error"] = outcome.error
    row |= {f"test_{metric}": (outcome.test or {}).get(metric) for metric in test_metrics}
    return row
