"""The score that a workflow's own MLflow run shows."""

from pipelines.runtime.config.metrics import metric_named
from pipelines.runtime.storage import inventory
from pipelines.runtime.storage.run_folder import RunFolder
from pipelines.runtime.tasks.registry import task_named
from pipelines.runtime.tracking.parent_run import ParentRun
from pipelines.sweeping.choice import best_score
from pipelines.workflows.ledger import Entry, Ledger


def show_best_score(ledger: Ledger, parent: ParentRun) -> None:
    """Show the best score of each sweep, the first one foremost. Without a sweep, show that of the `train` stages."""
    done = [ledger.done[name] for name in ledger.workflow.stages if name in ledger.done]
    sweeps = {entry.stage.name: entry.record["value"]["best"] for entry in done if entry.stage.kind == "sweep"}
    if bests := {name: best for name, best in sweeps.items() if best}:
        first = next(iter(bests.values()))
        text = "; ".join(f"{best_score(best)} ({name}: {best['trial']})" for name, best in bests.items())
        parent.show_best(first["metric"], first["val"], text)
    elif trained := [
        entry for entry in done if entry.stage.kind == "train" and entry.record["value"]["split"] == "val"
    ]:
        _show_best_run(trained, parent)


def _show_best_run(trained: list[Entry], parent: ParentRun) -> None:
    """Compare the runs that were scored on the same images as the first."""
    metric = metric_named(task_named(RunFolder(trained[0].folder).recipe().task).main_metric)
    runs = [inventory.read_run(entry.folder, entry.folder.parent) for entry in trained]
    images = [run and inventory.scored_images(run) for run in runs]
    scores = {
        entry.stage.name: entry.record["value"][metric.name]
        for entry, own in zip(trained, images, strict=True)
        if own == images[0] and metric.name in entry.record["value"]
    }
    if scores:
        name = (min if metric.lower_is_better else max)(scores, key=lambda name: scores[name])
        parent.show_best(metric.name, scores[name], f"{metric.phrase(scores[name])} on val ({name})")
