"""Setting runs side by side in a report: which they are, and their scores over seeds."""

from data_prep.files import Location
from pipelines.runtime.config.keys import as_text
from pipelines.runtime.config.metrics import METRICS
from pipelines.runtime.console.tables import Row
from pipelines.runtime.storage.model_folders import names_folder
from pipelines.runtime.storage.run_folder import RunFolder
from pipelines.runtime.storage.seeds import SeedResult, counted_seeds, mean_over_seeds
from pipelines.sweeping.set_up import settings_of
from pipelines.workflows.work import DoneStage


def run_of(model: str) -> RunFolder | None:
    """Find the run folder of a stage's model. A pretrained or a converted model has none."""
    if not names_folder(model):
        return None
    location = Location(model)
    run = RunFolder(location.parent if location.name in ("model", "last") else location)
    return run if run.exists() else None


def compared_runs(shown: list[DoneStage]) -> dict[str, RunFolder]:
    """Name the runs that a report's stages trained or used."""
    runs = {stage.name: RunFolder(stage.folder) for stage in shown if stage.kind == "train"}
    for stage in shown:
        for run in filter(None, map(run_of, stage.models)):
            if all(run.location != known.location for known in runs.values()):
                runs[run.location.uri.removeprefix(f"{stage.folder.parent}/")] = run
    return runs


def scores_over_seeds(stages: list[DoneStage]) -> list[Row]:
    """Average the `evaluate` stages that differ only in the seed of their model."""
    groups: dict[str, list[SeedResult]] = {}
    for stage in stages:
        run = run_of(stage.models[0])
        settings = settings_of(run) if run else {"model": stage.models[0]}
        seed = settings.pop("seed", None)
        is_last = Location(stage.models[0]).name == "last"
        key = as_text([settings, is_last, stage.conditions, stage.value["split"]])
        groups.setdefault(key, []).append(SeedResult(seed, "finished", stage.value | {"stage": stage.name}))
    rows = []
    for seeds in map(counted_seeds, groups.values()):
        names = ", ".join(result.scores["stage"] for result in seeds)
        row = {"stages": names, "split": seeds[0].scores["split"], "seeds": len(seeds)}
        for metric in METRICS:
            if all(isinstance(result.scores.get(metric), int | float) for result in seeds):
                row[metric], row[f"{metric}_std"] = mean_over_seeds(seeds, metric)
        rows.append(row)
    return rows
