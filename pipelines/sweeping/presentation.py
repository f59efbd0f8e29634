"""A sweep's report for readers, as Markdown and as LaTeX. Both are made from what `sweep --json` prints."""

import re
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

COSTS = {"parameters": ("M params", 1e6), "macs": ("GMAC", 1e9), "images_per_second": ("inference images/s", 1)}
FOLDS = "In brackets is the 95% interval over the folds."
CIRCUMSTANCES = ("seed", "back end", "device", "workers", "commit")  # of a run, as opposed to its method


def markdown(report: dict[str, Any], seeds: int) -> str:
    parts = []
    if set_up := report.get("set_up"):
        parts.append("\n".join(f"- {row['set-up']}: {tables.escaped(row['value'])}" for row in set_up))
    if conditions := report.get("conditions"):
        parts += [tables.markdown(conditions), differences_note(conditions)]
    parts += [
        f"Scores on {split_of(report)}:",
        tables.markdown(readable(report["results"])),
        *_caveat(report, "results"),
    ]
    if report["test"] and split_of(report) != "test":
        parts += ["Scores on test:", tables.markdown(readable(report["test"])), *_caveat(report, "test")]
    spread = (
        f"± is the standard deviation over {_repeats(report)}."
        if seeds > 1 or "folds" in report
        else "One seed per row."
    )
    if "folds" in report:
        spread += f" {FOLDS}"
    parts.append(tables.escaped(f"{spread} {report['speed']}".strip()))
    for name, caption in _paired_tables(report).items():
        parts += [tables.escaped(caption), tables.markdown(readable(report[name], sign="+"))]
    if report["published"]:
        parts.append(tables.escaped(report["published"]))
    for row in report["trials"]:
        if row["error"]:
            parts.append(tables.escaped(f"Failed: {row['trial']}: {row['error'][:300]}"))
    if verdict := best_sentence(report):
        parts.append(tables.escaped(verdict))
    return "\n\n".join(parts)


def differences_note(rows: list[Row]) -> str:
    """Say what a table of differences lets one conclude. Its first run is the one that the others are set against."""
    if not rows:
        return ""
    first, *others = [name for name in rows[0] if name != "differs in"]
    methods = [row for row in rows if row["differs in"] not in CIRCUMSTANCES]
    # The arguments and the files of a user's own piece belong to the key that names it.
    keys = [row["differs in"] for row in methods]
    methods = [row for row, key in zip(methods, keys, strict=True) if key.rpartition(".")[0] not in keys]
    methods = [row for row in methods if not row["differs in"].startswith("code: ")]
    note = "The recipes and the code differ in nothing else."
    if any(sum(row[name] != row[first] for row in methods) > 1 for name in others):
        note = "Several keys differ, so a difference in the scores cannot be put down to any one of them."
    if "back end" in (row["differs in"] for row in rows):
        note += " The back ends differ, so a difference in speed is not the methods' alone."
    return note


def _paired_tables(report: dict[str, Any]) -> dict[str, str]:
    """Caption the tables of paired differences that the report has."""
    unit = "fold" if "folds" in report else "seed"
    interval = f"In brackets is the 95% interval over {unit}s, which needs two."
    if unit == "seed":
        interval += " It covers the luck of training, and not that of the scored images."
    captions = {
        "differences": f"Each setting minus {report.get('baseline')}, paired by {unit}. {interval}",
        "effects": f"Each key's effect on {split_of(report)}, over the pairs that differ in nothing else. {interval}",
    }
    return {name: caption for name, caption in captions.items() if report.get(name)}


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
    for name, split in (("results", split_of(report)), ("test", "test")):
        if not (rows := report[name]):
            continue
        shown = readable(rows, heading=lambda metric: metric_named(metric).title)
        caption = f"Scores on {split}."
        if any(row[f"{metric}_std"] is not None for row in rows for metric in metrics_in(row)):
            caption += f" Mean ± standard deviation over {_repeats(report)}."
        if "folds" in report:
            caption += f" {FOLDS}"
        if len({row["trials"] for row in shown}) == 1:
            caption += f" Trials in each row: {shown[0]['trials']}."
            shown = [{key: text for key, text in row.items() if key != "trials"} for row in shown]
        caption = " ".join([caption, *_caveat(report, name)])
        best = None
        if report["best"] and len(rows) > 1:
            best = row_of(report["best"]["axes"], rows)
            caption += " The row in bold is the best on val."
        found[name] = Table(f"{caption} {report['speed']}".strip(), shown, best)
    for name, caption in _paired_tables(report).items():
        found[name] = Table(caption, readable(report[name], "+", lambda metric: metric_named(metric).title))
    return found


def row_of(axes: dict[str, Any], rows: list[Row]) -> int:
    """Return the number of the row that has these values on the axes."""
    return next(n for n, row in enumerate(rows) if all(as_text(row[key]) == as_text(axes[key]) for key in axes))


def metrics_in(row: Row) -> list[str]:
    return [key for key in row if f"{key}_std" in row and key not in COSTS]


def readable(rows: list[Row], sign: str = "", heading: Callable[[str], str] = str) -> list[dict[str, str]]:
    """Format the rows with short headings, and with each mean and its spread in one column."""
    short = short_keys({key for row in rows for key in row})
    lines = []
    for row in rows:
        line = {}
        metrics = metrics_in(row)
        for key, value in row.items():
            if key in metrics:
                line[heading(key)] = "" if value is None else _score(row, key, sign)
            elif key in COSTS:
                title, unit = COSTS[key]
                line[title] = "" if value is None else _rounded(value / unit)
                if spread := row.get(f"{key}_std"):
                    line[title] += f" ± {_rounded(spread / unit, 2)}"
            elif key == "backend":
                line["back end"] = value
            elif re.sub(r"_(std|low|high)$", "", key) not in (*metrics, *COSTS):
                line[short[key]] = "" if value is None else as_text(value)
        lines.append(line)
    return lines


def _score(row: Row, key: str, sign: str) -> str:
    """A difference with an interval needs no spread beside it."""
    metric = metric_named(key)
    interval = [row[f"{key}_low"], row[f"{key}_high"]] if row.get(f"{key}_low") is not None else None
    spread = None if sign and f"{key}_low" in row else row[f"{key}_std"]
    return metric.number(row[key], spread, sign) + metric.bounds(interval, sign)


def _rounded(value: float, digits: int = 3) -> str:
    return np.format_float_positional(value, precision=digits, fractional=False, trim="-")


def split_of(report: dict[str, Any]) -> str:
    """Name the split that the trials were scored on while they trained."""
    return " or ".join(sorted({row["split"] for row in report["trials"] if row["split"]})) or "val"
