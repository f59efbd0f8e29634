"""The end of a sweep: measure what its tables still lack, write them, and tell MLflow which trial is best."""

import functools
import logging
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from couplformer.hardware import choose_device
from data_prep.files import Location
from pipelines.runtime.cluster import connection
from pipelines.runtime.cluster.capacity import cluster_capacity
from pipelines.runtime.cluster.placement import place
from pipelines.runtime.cluster.ray_train import on_workers
from pipelines.runtime.config.recipe import is_operational
from pipelines.runtime.console.output import counted
from pipelines.runtime.errors import brief, describe
from pipelines.runtime.storage import journal
from pipelines.runtime.storage.run_folder import RunFolder
from pipelines.runtime.tracking.client import find_run
from pipelines.runtime.tracking.logged_model import INFERENCE_SPEED, log_model_metrics, on_split
from pipelines.runtime.tracking.model_registry import register_run
from pipelines.runtime.tracking.parent_run import ParentRun
from pipelines.runtime.training.plan import Plan
from pipelines.runtime.training.worker_setup import for_worker
from pipelines.sweeping import set_up
from pipelines.sweeping.choice import best_score
from pipelines.sweeping.costs import borrow_costs, measure_costs, stored_costs
from pipelines.sweeping.definition import Sweep
from pipelines.sweeping.final_scores import lacks_test_scores, score_on_test, stored_test_scores
from pipelines.sweeping.outcomes import Outcome
from pipelines.sweeping.report import unfinished_trials, write_report
from pipelines.sweeping.trials import Trial

log = logging.getLogger(__name__)


def publish(
    parent: ParentRun, sweep: Sweep, trials: list[Trial], plans: dict[str, Plan], failures: dict[str, str]
) -> dict[str, Any]:
    """Write the report into the sweep's folder and into its MLflow run, and return it."""
    folder = parent.file.parent
    shared = trials[0].recipe
    plans = {trial.name: plans[trial.name] for trial in trials}
    _fill_in(sweep, plans, folder)
    unmeasured: Any = {name: {"parameters": plan.parameters} for name, plan in plans.items()}
    costs, speed = stored_costs(plans, folder, sweep.report.speed_batch_size) or (unmeasured, "")
    outcomes = []
    for trial in trials:
        plan = plans[trial.name]
        run = RunFolder(plan.run)
        test = stored_test_scores(run) if sweep.report.test else None
        error = failures.get(trial.name)
        evaluations = _evaluations(plan.run, sweep.report.curves)
        outcomes.append(Outcome(trial, plan.recipe.flat(), run.result(), error, test, costs[trial.name], evaluations))

    described = set_up.of_sweep(folder, [{"trial": trial.name, **trial.axes} for trial in trials])
    with tempfile.TemporaryDirectory() as scratch:
        report = write_report(sweep, outcomes, Path(scratch), speed, described)
        folder.copy_from(Path(scratch))
        with parent.if_mlflow_answers():
            parent.client.log_artifacts(parent.run_id, scratch)
    _show_in_mlflow(parent, sweep, outcomes)

    if best := report["best"]:
        run = RunFolder(folder / best["trial"])
        best["run"] = run.location.uri
        parent.show_best(best["metric"], best["val"], f"{best_score(best)} ({best['trial']})")
        if shared.mlflow.register and not unfinished_trials(report):  # or a better one may follow
            best["registered"] = register_run(run, shared.mlflow.register, parent.client.tracking_uri)
            parent.update_record(registered=shared.mlflow.register)
    return report


def _show_in_mlflow(parent: ParentRun, sweep: Sweep, outcomes: list[Outcome]) -> None:
    """Give the sweep's run the keys that its trials share, and each trial's run what was measured after it ended."""
    first, *others = (outcome.settings for outcome in outcomes)
    axes = list(outcomes[0].trial.axes)
    shared = {
        key: value
        for key, value in first.items()
        if not is_operational(key) and key not in ("seed", "data.fold", "data.path", *axes)
        if all(other.get(key) == value for other in others)
    }
    values = {f"sweep.{key}": value for key, value in sweep.grid.items()}
    values |= {"sweep.seeds": sweep.seeds} | ({"sweep.conditions": list(sweep.conditions)} if sweep.conditions else {})
    parent.show_settings(shared | {"sweep.axes": ", ".join(axes) or "none"}, values)
    with parent.if_mlflow_answers():
        for outcome in outcomes:
            if outcome.result and (run := find_run(parent.client, outcome.result["mlflow_run_id"])):
                log_model_metrics(parent.client, run, _trial_metrics(outcome, outcome.result))


def _trial_metrics(outcome: Outcome, result: dict[str, Any]) -> dict[str, Any]:
    costs = outcome.costs
    macs = costs.get("macs")
    return (
        on_split(result["split"], result)
        | on_split("test", outcome.test)
        | {INFERENCE_SPEED: costs.get("images_per_second"), "gmac": macs and macs / 1e9}
        | {"parameters": costs["parameters"]}
    )


def _evaluations(run: Location, metrics: list[str]) -> list[dict[str, float]]:
    """Read the metrics of each evaluation, with its epoch, from a trial's journal."""
    if not metrics:
        return []
    logged = (entry["metrics"] for entry in journal.entries_after(run, 0))
    return [scores for scores in logged if any(metric in scores for metric in metrics)]


def _fill_in(sweep: Sweep, plans: dict[str, Plan], folder: Location) -> None:
    """Measure the costs and the scores on test that are not stored yet. The other scores are reported without them."""
    batch_size = sweep.report.speed_batch_size
    untimed = {} if stored_costs(plans, folder, batch_size) or borrow_costs(plans, folder, batch_size) else plans
    unscored = [
        plan for plan in plans.values() if sweep.report.test and lacks_test_scores(RunFolder(plan.run), plan.data)
    ]
    if not untimed and not unscored:
        return
    if unscored:
        log.info("Scoring %s on test", counted(len(unscored), "trial"))
    try:
        problems = _on_a_device(functools.partial(_measure, untimed, unscored, folder, batch_size), [*plans.values()])
    except Exception as error:
        problems = [f"The costs and the scores on test could not be measured: {brief(error)}"]
    for problem in problems:
        log.warning("%s", problem)


def _on_a_device(work: Callable[[torch.device], list[str]], plans: list[Plan]) -> list[str]:
    """Call `work` with a GPU if the recipe allows one. On a cluster it is reserved, since another job may have any."""
    settings = plans[0].recipe.ray
    if connection.is_private(settings.address):
        return work(choose_device("auto" if settings.gpu else "cpu"))
    if not (settings.gpu and connection.is_connected() and any(n.gpus and n.count for n in cluster_capacity().at_most)):
        return work(torch.device("cpu"))
    placement = place(settings.model_copy(update={"workers": 1}), 2, cluster_capacity())
    portable = for_worker(work, placement.cpus, *(plan.code for plan in plans))
    return on_workers(portable, placement, settings.wait_minutes)


def _measure(
    untimed: dict[str, Plan], unscored: list[Plan], folder: Location, batch_size: int, device: torch.device
) -> list[str]:
    """Store the measurements, and return what went wrong. This may run on another node, whose log nobody reads."""
    problems = []
    try:
        if untimed:
            measure_costs(untimed, folder, batch_size, device)
    except Exception as error:
        problems.append(f"The models' costs could not be measured: {describe(error)}")
    for plan in unscored:
        try:
            score_on_test(RunFolder(plan.run), plan.data, device)
        except Exception as error:
            problems.append(f"{plan.run.name} could not be scored on test: {describe(error)}")
    return problems
