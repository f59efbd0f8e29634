"""The runs in a storage, read from their folders alone, and grouped over seeds."""

import logging
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import yaml

from data_prep.errors import DataError
from data_prep.files import Location
from pipelines.runtime.config.keys import as_text, flatten
from pipelines.runtime.config.loading import stored_recipe
from pipelines.runtime.config.recipe import DEFAULTS, is_operational
from pipelines.runtime.errors import UsageError, brief
from pipelines.runtime.storage import lease
from pipelines.runtime.storage.records import LEASE, RECIPE, RESULT, read_record, run_status, runs_under
from pipelines.runtime.storage.seeds import SeedResult, counted_seeds, mean_over_seeds

log = logging.getLogger(__name__)

Row = dict[str, Any]
NOT_SCORES = ("count", "steps", "best_step", "groups", "left_out")
# The fingerprint stands for these; on the same data they follow from it, unless they were set.
OF_THE_DATA = ("data.mean", "data.std")
REMOTE_READERS = 16


def read_runs(storage: Location) -> list[Row]:
    with ThreadPoolExecutor(1 if storage.is_local else REMOTE_READERS) as pool:
        return list(filter(None, pool.map(lambda folder: read_run(folder, storage), runs_under(storage))))


def read_run(folder: Location, storage: Location) -> Row | None:
    try:
        record = read_record(folder, "run") or {}
        sizes = folder.file_sizes()
        stored = yaml.load((folder / RECIPE).read(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        recipe = DEFAULTS | flatten(stored_recipe(stored)) | _code(record)
        result = (folder / RESULT).read_json() if RESULT in sizes else {}
        status = "running" if LEASE in sizes and lease.holder(folder) else run_status(result)
        return {
            "name": folder.uri.removeprefix(f"{storage}/"),
            "status": status,
            "seed": recipe["seed"],
            "data_fingerprint": record["data_fingerprint"],
            "split": result.get("split"),
            "scores": _numbers(result),
            "test_scores": _numbers(result.get("test", {})),
            "count": result.get("count"),
            "intervals": result.get("intervals", {}),
            "bytes": sum(sizes.values()),
            "settings": {k: v for k, v in recipe.items() if not is_operational(k) and k not in ("seed", "data.path")},
        }
    except (UsageError, DataError, OSError, yaml.YAMLError, KeyError, AttributeError, TypeError) as error:
        log.warning("%s is left out: %s", folder, brief(error))
        return None


def _numbers(scores: Row) -> Row:
    return {name: value for name, value in scores.items() if type(value) in (int, float) and name not in NOT_SCORES}


def _code(record: Row) -> Row:
    """Make the user's code one of the settings, so that runs from before and after an edit are not averaged."""
    return {f"code.{path}": digest[:8] for path, digest in record.get("code", {}).items()}


def scored_images(run: Row) -> tuple[str, bool, str, str, str, int]:
    """Name the images that a run, or a group of runs, was scored on. Only scores on the same images compare."""
    holdout = [run["settings"].get(key) or 0 for key in ("data.holdout", "data.folds", "data.fold")]
    draw = run["settings"].get("data.draw") or "stratified" if any(holdout) else ""
    return run["data_fingerprint"], run["split"] is None, str(run["split"]), str(holdout), draw, run["count"] or 0


def varying_keys(runs: list[Row]) -> list[str]:
    """List the recipe keys in which the runs differ."""
    keys = []
    for key in sorted({key for run in runs for key in run["settings"]}):
        values: dict[str, set[str]] = {}
        for run in runs:
            values.setdefault(_compared_within(key, run), set()).add(as_text(run["settings"].get(key)))
        if any(len(found) > 1 for found in values.values()):
            keys.append(key)
    return keys


def _compared_within(key: str, run: Row) -> str:
    """Name the group of runs within which `key` is compared.

    Other data has other statistics, and another model other arguments; neither is worth listing.
    """
    if key.startswith("model.") and key not in ("model.name", "model.init"):
        return run["settings"].get("model.name", "")
    return run["data_fingerprint"] if key in OF_THE_DATA else ""


def over_seeds(runs: list[Row], keys: list[str]) -> Iterator[Row]:
    """Average the runs that differ only in their seed."""
    groups: dict[str, list[Row]] = {}
    for run in runs:
        groups.setdefault(as_text([run["data_fingerprint"], *map(run["settings"].get, keys)]), []).append(run)
    for group in groups.values():
        seeds = counted_seeds(SeedResult(run["seed"], run["status"], run["scores"]) for run in group)
        metrics = dict.fromkeys(metric for seed in seeds for metric in seed.scores)
        scores = {metric: dict(zip(("mean", "std"), mean_over_seeds(seeds, metric), strict=True)) for metric in metrics}
        on_test = counted_seeds(SeedResult(run["seed"], run["status"], run["test_scores"]) for run in group)
        test_scores = {
            metric: dict(zip(("mean", "std"), mean_over_seeds(on_test, metric), strict=True))
            for metric in dict.fromkeys(metric for seed in on_test for metric in seed.scores)
        }
        if len(seeds) == 1:  # of several, the spread over them is shown
            intervals = next(run["intervals"] for run in group if run["scores"] is seeds[0].scores)
            for metric in scores.keys() & intervals.keys():
                scores[metric]["interval"] = intervals[metric]
        yield {
            "runs": [run["name"] for run in group],
            "seeds": sorted(result.seed for result in seeds),
            "status": dict(Counter(run["status"] for run in group)),
            "data_fingerprint": group[0]["data_fingerprint"],
            "split": next((run["split"] for run in group if run["scores"]), None),
            "count": next((run["count"] for run in group if run["scores"]), None),
            "scores": scores,
            "test_scores": test_scores,
            "bytes": sum(run["bytes"] for run in group),
            "settings": {key: group[0]["settings"][key] for key in keys if key in group[0]["settings"]},
        }
