"""A sweep's report for readers, as Markdown and as LaTeX. Both are made from what `sweep --json` prints."""

from collections.abc import Callable
from typing import Any

import numpy as np

from pipelines.runtime.config.keys import as_text
from pipelines.runtime.config.metrics import metric_named
from pipelines.runtime.console import tables
from pipelines.runtime.console.tables import Row
from pipelines.sweeping.choice import best_score
from pipelines.sweeping.latex import Table
from pipelines.sweeping.trials import short_keys

COSTS = {"parameters": ("M params", 1e6), "macs": ("GMAC", 1e9), "images_per_second": ("images/s", 1)}
EFFECTS = "Each switch's effect: on minus off, ± over the pairs that differ in nothing else."


def markdown(report: dict[str, Any], seeds: int) -> str:
    parts = [f"Scores on {_split(report)}:", tables.markdown(readable(report["results"])), *_caveat(report, "results")]
    if report["test"] and _split(report) != "test":
        parts += ["Scores on test:", tables.markdown(readable(report["test"])), *_caveat(report, "test")]
    spread = (
        f"± is the standard deviation over {_repeats(report)}."
        if seeds > 1 or "folds" in report
        else "One seed per row."
    )
    parts.append(tables.escaped(f"{spread} {report['speed']}".strip()))
    if report["effects"]:
        parts += [EFFECTS, tables.markdown(readable(report["effects"], sign="+"))]
    if report["published"]:
        parts.append(tables.escaped(report["published"]))
    for row in report["trials"]:
        if row["error"]:
            parts.append(tables.escaped(f"Failed: {row['trial']}: {row['error'][:300]}"))
    if verdict := best_sentence(report):
        parts.append(tables.escaped(verdict))
    return "\n\n".join(parts)


def _caveat(report: dict[str, Any], table: str) -> list[str]:
    caveats = report.get("caveats", {})  # a workflow may hold the report of an earlier version
    return [caveats[table]] if table in caveats else []


def _repeats(report: dict[str, Any]) -> str:
    if "folds" not in report:
        return "seeds"
    return f"{report['folds']} folds" + (" and seeds" if len({row["seed"] for row in report["trials"]}) > 1 else "")


def best_sentence(report: dict[str, Any]) -> str:
    if best := report["best"]:
        return f"Best on val: {best['trial']}. Its setting has {best_score(best)}."
    if len(report["results"]) > 1 and any(row["split"] == "test" for row in report["trials"]):
        return "No trial is named the best, since that must not be chosen on test; set data.holdout."
    return ""


def latex_tables(report: dict[str, Any]) -> dict[str, Table]:
    """Make the tables, by the stem of their file."""
    found = {}
    for name, split in (("results", _split(report)), ("test", "test")):
        if not (rows := report[name]):
            continue
        shown = readable(rows, heading=lambda metric: metric_named(metric).title)
        caption = f"Scores on {split}."
        if any(row[f"{metric}_std"] is not None for row in rows for metric in metrics_in(row)):
            caption += f" Mean ± standard deviation over {_repeats(report)}."
        if len({row["trials"] for row in shown}) == 1:
            caption += f" Trials in each row: {shown[0]['trials']}."
            shown = [{key: text for key, text in row.items() if key != "trials"} for row in shown]
        caption = " ".join([caption, *_caveat(report, name)])
        best = None
        if report["best"] and len(rows) > 1:
            best = row_of(report["best"]["axes"], rows)
            caption += " The row in bold is the best on val."
        found[name] = Table(f"{caption} {report['speed']}".strip(), shown, best)
    if report["effects"]:
        found["effects"] = Table(EFFECTS, readable(report["effects"], "+", lambda metric: metric_named(metric).title))
    return found


def row_of(axes: dict[str, Any], rows: list[Row]) -> int:
    """Return the number of the row that has these values on the axes."""
    return next(n for n, row in enumerate(rows) if all(as_text(row[key]) == as_text(axes[key]) for key in axes))


def metrics_in(row: Row) -> list[str]:
    return [key for key in row if f"{key}_std" in row]


def readable(rows: list[Row], sign: str = "", heading: Callable[[str], str] = str) -> list[dict[str, str]]:
    """Format the rows with short headings, and with each mean and its spread in one column."""
    short = short_keys({key for row in rows for key in row})
    lines = []
    for row in rows:
        line = {}
        metrics = metrics_in(row)
        for key, value in row.items():
            if key in metrics:
                line[heading(key)] = "" if value is None else metric_named(key).number(value, row[f"{key}_std"], sign)
            elif key in COSTS:
                title, unit = COSTS[key]
                line[title] = "" if value is None else _three_digits(value / unit)
            elif key.removesuffix("_std") not in metrics:
                line[short[key]] = "" if value is None else as_text(value)
        lines.append(line)
    return lines


def _three_digits(value: float) -> str:
    return np.format_float_positional(value, precision=3, fractional=False, trim="-")


def _split(report: dict[str, Any]) -> str:
    """Name the split that the trials were scored on while they trained."""
    return " or ".join(sorted({row["split"] for row in report["trials"] if row["split"]})) or "val"
