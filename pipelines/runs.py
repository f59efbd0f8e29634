"""List a storage's runs: the settings that differ, the scores over seeds, the data and the size on disk.

examples:
  couplformer runs
  couplformer runs 'finetune*' --sort recall/bad
  couplformer runs --storage /data/runs --out runs.csv
"""

import fnmatch
import itertools
import math
from collections import Counter
from typing import Any

from pipelines.runtime.config.keys import as_text
from pipelines.runtime.config.metrics import Shown, metric_named, metrics_shown
from pipelines.runtime.console import tables
from pipelines.runtime.console.options import OVERWRITE, StorageOptions, flag, positional
from pipelines.runtime.console.output import Output, counted, printable, size_text
from pipelines.runtime.errors import UsageError

Row = dict[str, Any]
MOST_COLUMNS = 5  # of settings; beyond that, a row names only those in which it is unusual
OVERLAPS = {"seen_in_training": "it trained on scored images", "siblings_in_training": "it trained on their siblings"}
OTHER_IMAGES = (
    "Each table was scored on other images, so compare only within one. "
    "To score two models on the same images: couplformer evaluate OLD NEW --data DIR"
)


class Options(StorageOptions):
    names: list[str] = positional([], "only these runs, sweeps or workflows; * and ? match", "PATTERN")
    sort: str | None = flag(None, "best first, within each data set (default: the main score)", "METRIC")
    out: str | None = flag(None, "also write every score and differing setting to this .csv file", "FILE")
    overwrite: bool = OVERWRITE


def run(options: Options) -> Output:
    from pipelines.runtime.locations import storage_location
    from pipelines.runtime.storage import inventory
    from pipelines.runtime.storage.outputs import output_file

    out = options.out and output_file(options.out, options.overwrite, ".csv")
    storage = storage_location(options.storage)
    runs = [run for run in inventory.read_runs(storage) if _is_wanted(run["name"], options.names)]
    if not runs:
        return Output([], f"There are no {'such runs' if options.names else 'runs'} in {storage}.")
    keys = inventory.varying_keys(runs)
    groups = list(inventory.over_seeds(runs, keys))
    known = list(dict.fromkeys(metric for group in groups for metric in group["scores"]))
    if options.sort and options.sort not in known:
        raise UsageError(f"no run has the metric {options.sort!r}; there are {', '.join(known) or 'none yet'}")
    usual = [metric.name for metric in metrics_shown(Shown.RUNS)]
    metrics = [metric for metric in dict.fromkeys([options.sort, *usual]) if metric and metric in known]
    # Scores on other images do not compare, so each data set, hold-out and split is ranked by itself.
    ranked_by = metrics[:1] if options.sort else metrics
    groups.sort(key=lambda group: (inventory.scored_images(group), _rank(group, ranked_by)))

    apart = [list(same) for _, same in itertools.groupby(groups, inventory.scored_images)]
    text = "\n\n".join(_table(same, keys, metrics) for same in apart)
    if sum(any(group["scores"] for group in same) for same in apart) > 1:
        text += f"\n\n{OTHER_IMAGES}"
    text += f"\n\n{counted(len(runs), 'run')}, "
    text += size_text(sum(run["bytes"] for run in runs))
    if out:
        out.write(tables.as_csv(list(map(_flat, groups))).encode())
        text += f"; written to {out}"
    return Output(groups, text)


def _is_wanted(name: str, patterns: list[str]) -> bool:
    forms = [form for pattern in patterns for form in (pattern, f"{pattern.rstrip('/')}/*")]
    return not patterns or name in patterns or any(fnmatch.fnmatchcase(name, form) for form in forms)


def _rank(group: Row, metrics: list[str]) -> float:
    metric = next((metric for metric in metrics if metric in group["scores"]), None)
    if metric is None:
        return math.inf
    mean = group["scores"][metric]["mean"]
    return mean if metric_named(metric).lower_is_better else -mean


def _table(groups: list[Row], keys: list[str], metrics: list[str]) -> str:
    texts = [{key: as_text(value) for key, value in group["settings"].items()} for group in groups]
    present = [key for key in keys if any(key in own for own in texts)]
    usual = {key: Counter(own[key] for own in texts if key in own).most_common(1)[0][0] for key in present}
    rows = []
    for group, own in zip(groups, texts, strict=True):
        first, *others = group["runs"]
        row = {"run": f"{first} (+{len(others)})" if others else first}
        row |= {metric: _score(group["scores"].get(metric), metric) for metric in metrics}
        main = next((metric for metric in metrics if metric in group["test_scores"]), None)
        row |= {f"{main} on test": _score(group["test_scores"][main], main)} if main else {}
        if overlaps := [note for name, note in OVERLAPS.items() if name in group["scores"] | group["test_scores"]]:
            row["too high, since"] = overlaps[0]
        row |= {"seeds": len(group["seeds"]) or None, "split": group["split"], "data": group["data_fingerprint"][:8]}
        states = [state if not others else f"{count} {state}" for state, count in group["status"].items()]
        row |= {"size": size_text(group["bytes"]), "status": ", ".join(states)}
        if len(keys) > MOST_COLUMNS:
            own = {"differs in": " ".join(f"{key}={text}" for key, text in own.items() if text != usual[key])}
        rows.append(row | own)
    table = tables.markdown(rows)
    if len(keys) <= MOST_COLUMNS:
        return table
    settings = " ".join(f"{key}={text}" for key, text in usual.items())
    return f"{table}\n\nWhere a row does not say otherwise: {printable(settings)}"


def _score(score: Row | None, metric: str) -> str | None:
    if score is None:
        return None
    return metric_named(metric).number(score["mean"], score["std"]) + metric_named(metric).bounds(score.get("interval"))


def _flat(group: Row) -> Row:
    row = {"run": group["runs"][0], "runs": len(group["runs"]), "seeds": len(group["seeds"])}
    row |= {key: group[key] for key in ("data_fingerprint", "split", "bytes")} | {"status": ", ".join(group["status"])}
    for metric, score in group["scores"].items():
        row |= {metric: score["mean"], f"{metric}_std": score["std"]}
    return row | {key: as_text(value) if isinstance(value, list) else value for key, value in group["settings"].items()}


if __name__ == "__main__":
    from pipelines.cli import run_as_script

    run_as_script(__file__)
