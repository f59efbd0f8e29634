"""What a report says of its runs before any score: what they share, and how they differ."""

import re
from collections.abc import Iterable
from typing import Any

from data_prep.files import Location
from data_prep.manifest import Manifest, is_prepared
from pipelines.runtime.config.keys import as_text
from pipelines.runtime.config.recipe import DEFAULTS, is_operational
from pipelines.runtime.console.output import counted
from pipelines.runtime.console.tables import Row
from pipelines.runtime.storage.inventory import OF_THE_DATA, varying_keys
from pipelines.runtime.storage.run_folder import RunFolder

DATA = "data (fingerprint)"
# These are stated even where they have their default.
MAIN_KEYS = ("train.epochs", "train.batch_size", "train.optimizer", "train.lr", "train.weight_decay", "train.schedule")
STATED_APART = ("seed", "data.holdout", "data.draw", "data.fold", "data.folds", DATA, *OF_THE_DATA)


def of_sweep(folder: Location, trials: list[Row]) -> dict[str, list[Row]]:
    """Describe a sweep from its table of trials. The conditions' first trials share their seed and their grid point."""
    runs = [RunFolder(folder / row["trial"]) for row in trials]
    firsts: dict[str, RunFolder] = {}
    for row, run in zip(trials, runs, strict=True):
        if "condition" in row:
            firsts.setdefault(row["condition"], run)
    return {"set_up": shared(runs), "conditions": differing(firsts)}


def shared(runs: Iterable[RunFolder]) -> list[Row]:
    """Make a row for each part of the set-up. Recipe keys in which the runs differ are left out."""
    runs = [run for run in runs if run.exists()]
    if not runs:
        return []
    every = list(map(settings_of, runs))
    common = {key: value for key, value in every[0].items() if all(other.get(key) == value for other in every)}
    model = {key[6:]: value for key, value in common.items() if key.startswith("model.") and value is not None}
    model.pop("name", None)
    recipe = {
        key: value
        for key, value in common.items()
        if key in MAIN_KEYS or (value != DEFAULTS.get(key) and key not in STATED_APART and not key.startswith("model."))
    }
    facts = {
        "model": f"{_each(own['model.name'] for own in every)}. {_keys(model)}",
        "recipe": _keys(recipe),
        "data": _each(map(_data, runs)),
        "val": _each(_val(own, run.result() or {}) for own, run in zip(every, runs, strict=True)),
        "seeds": ", ".join(map(str, sorted({own["seed"] for own in every}))),
        "commit": _each(_commit(run) or "not recorded" for run in runs),
        "own code": _each(f"{path} ({digest})" for run in runs for path, digest in _code(run).items()),
        "trained on": _each(map(_machine, runs)),
    }
    return [{"set-up": name, "value": text} for name, text in facts.items() if text]


def differing(runs: dict[str, RunFolder]) -> list[Row]:
    """Make a row for each thing in which the runs differ, with a column for each run."""
    facts = {name: settings_of(run) | _circumstances(run) for name, run in runs.items() if run.exists()}
    keys = varying_keys([{"settings": own, "data_fingerprint": own[DATA]} for own in facts.values()])
    return [
        {"differs in": key} | {name: as_text(own[key]) if key in own else None for name, own in facts.items()}
        for key in keys
    ]


def settings_of(run: RunFolder) -> dict[str, Any]:
    recipe = run.recipe().flat()
    computed = {key: value for key, value in recipe.items() if not is_operational(key) and key != "data.path"}
    return computed | {DATA: run.record()["data_fingerprint"]}


def _circumstances(run: RunFolder) -> dict[str, Any]:
    """Select what can set runs apart besides their recipes."""
    hardware = _hardware(run)
    facts = {"back end": hardware.get("backend"), "device": hardware.get("device"), "workers": hardware.get("workers")}
    facts |= {"commit": _commit(run)} | {f"code: {path}": one for path, one in _code(run).items()}
    return {name: value for name, value in facts.items() if value is not None}


def _each(texts: Iterable[str]) -> str:
    return "; ".join(filter(None, dict.fromkeys(texts)))


def _keys(values: dict[str, Any]) -> str:
    return ", ".join(f"{key}={as_text(value)}" for key, value in values.items())


def _commit(run: RunFolder) -> str | None:
    return re.sub(r"^([0-9a-f]{12})[0-9a-f]+", r"\1", run.record().get("commit") or "") or None


def _code(run: RunFolder) -> dict[str, str]:
    return {path: digest[:8] for path, digest in run.record().get("code", {}).items()}


def _hardware(run: RunFolder) -> dict[str, Any]:
    file = run.location / "hardware.json"
    return file.read_json() if file.is_file() else {}


def _machine(run: RunFolder) -> str:
    if not (hardware := _hardware(run)):
        return ""
    device = hardware["cpu"] if hardware["device"] == "cpu" else hardware["device"]
    return f"{device}, {counted(hardware['workers'], 'worker')}, PyTorch {hardware['torch']}"


def _data(run: RunFolder) -> str:
    text = f"{Location.of(run.source()).name} (fingerprint {run.record()['data_fingerprint']})"
    if is_prepared(prepared := Location.of(run.recipe().data.path)):
        text += ": " + ", ".join(f"{count:,} in {split}" for split, count in Manifest.read(prepared).splits.items())
    return text


def _val(settings: dict[str, Any], result: dict[str, Any]) -> str:
    if not result.get("split"):
        return ""
    if result["split"] != "val":
        return f"none. The scores are on the {result['count']:,} images of test, and nothing was chosen by them"
    if "folds" in result:
        return f"{result['count']:,} images of train, by {result['folds']}-fold cross-validation of the head"
    draw = settings["data.draw"] or "stratified"
    if folds := settings["data.folds"]:
        return f"each of {folds} folds of train in turn (the {draw} draw)"
    if share := settings["data.holdout"]:
        return f"{result['count']:,} images, held out of train (data.holdout={share}, the {draw} draw)"
    return f"{result['count']:,} images, the data's own"
