"""Paired differences with their intervals: of each setting from the baseline, and of each key in `report.effects`."""

import json
import statistics
from typing import Any

from couplformer.tasks.uncertainty import paired_difference
from pipelines.runtime.config.keys import as_text
from pipelines.runtime.console.tables import Row
from pipelines.runtime.storage.seeds import mean_and_spread
from pipelines.sweeping.definition import Sweep
from pipelines.sweeping.outcomes import Cell, Outcome
from pipelines.sweeping.trials import effect_pairs, short_keys

BASELINE = "baseline"

Pair = tuple[Outcome, Outcome]  # the old and the new


def baseline_of(sweep: Sweep) -> dict[str, Any]:
    """Return the baseline's values on the axes that set it apart. A search without conditions has no baseline."""
    if len(sweep.conditions) > 1:
        return {"condition": BASELINE if BASELINE in sweep.conditions else next(iter(sweep.conditions))}
    return {} if sweep.sample else {key: values[0] for key, values in sweep.grid.items() if len(values) > 1}


def baseline_name(baseline: dict[str, Any]) -> str:
    short = short_keys(baseline)
    return baseline.get("condition") or ", ".join(f"{short[key]}={as_text(value)}" for key, value in baseline.items())


def from_baseline(baseline: dict[str, Any], cells: list[Cell], metrics: list[str], split: str) -> list[Row]:
    """Compare each setting with the baseline at the same values on the other axes."""
    by_axes = {json.dumps(cell.axes): cell for cell in cells}
    rows = []
    for cell in cells:
        base = by_axes.get(json.dumps(cell.axes | baseline))
        if base is None or base is cell:
            continue
        old = {json.dumps(outcome.trial.repeat): outcome for outcome in base.outcomes}
        pairs = [(old[key], new) for new in cell.outcomes if (key := json.dumps(new.trial.repeat)) in old]
        rows.append(cell.axes | {"split": split} | _difference(pairs, metrics))
    return rows


def effects(sweep: Sweep, outcomes: list[Outcome]) -> list[Row]:
    """Average the effect of each of a key's values, separately for each point of the grid."""
    by_name = {outcome.trial.name: outcome for outcome in outcomes}
    rows = []
    for key in sweep.report.effects:
        groups: dict[str, list[Pair]] = {}
        for pair in effect_pairs([outcome.trial for outcome in outcomes], key):
            old, new = (by_name[trial.name] for trial in pair)
            row = {"effect of": key, "from": _value(old, key), "to": _value(new, key)}
            row |= {axis: value for axis, value in new.trial.axes.items() if axis in sweep.grid and axis != key}
            groups.setdefault(json.dumps(row), []).append((old, new))
        rows += [json.loads(row) | _difference(pairs, sweep.report.metrics) for row, pairs in groups.items()]
    return rows


def _value(outcome: Outcome, key: str) -> str:
    """Word a key's value, with the arguments that the user's own code is given."""
    own = {name: value for name, value in outcome.settings.items() if name.startswith(f"{key}.")}
    arguments = (f"{name.removeprefix(f'{key}.')}={as_text(value)}" for name, value in own.items())
    return ", ".join([as_text(outcome.settings.get(key)), *arguments])


def _difference(pairs: list[Pair], metrics: list[str]) -> Row:
    """Pairs with the same fold, or without folds the same seed, share their luck, and so count as one."""
    pairs = [pair for pair in pairs if all(outcome.status == "finished" for outcome in pair)]
    row: Row = {"pairs": len(pairs)}
    for metric in metrics:
        repeats: dict[int, list[tuple[Any, Any]]] = {}
        for pair in pairs:
            old, new = ((outcome.result or {}).get(metric) for outcome in pair)
            if old is not None and new is not None:
                recipe = pair[0].trial.recipe
                repeats.setdefault(recipe.data.fold or recipe.seed, []).append((old, new))
        row |= dict.fromkeys([metric, f"{metric}_std", f"{metric}_low", f"{metric}_high"])
        if repeats:
            olds, news = ([statistics.fmean(one[side] for one in own) for own in repeats.values()] for side in (0, 1))
            row[metric], row[f"{metric}_low"], row[f"{metric}_high"] = paired_difference(news, olds)
            row[f"{metric}_std"] = mean_and_spread([new - old for own in repeats.values() for old, new in own])[1]
    return row
