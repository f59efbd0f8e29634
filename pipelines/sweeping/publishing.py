"""The end of a sweep: measure what its tables still lack, write them, and tell MLflow which trial is best."""

import tempfile
from pathlib import Path
from typing import Any

from couplformer.hardware import choose_device
from pipelines.runtime.storage.run_folder import RunFolder
from pipelines.runtime.tracking.model_registry import register_run
from pipelines.runtime.tracking.parent_run import ParentRun
from pipelines.runtime.training.plan import Plan
from pipelines.sweeping.choice import best_score
from pipelines.sweeping.costs import trial_costs
from pipelines.sweeping.definition import Sweep
from pipelines.sweeping.final_scores import scores_on_test
from pipelines.sweeping.outcomes import Outcome
from pipelines.sweeping.report import unfinished_trials, write_report
from pipelines.sweeping.trials import Trial


def publish(
    parent: ParentRun, sweep: Sweep, trials: list[Trial], plans: dict[str, Plan], failures: dict[str, str]
) -> dict[str, Any]:
    """Write the report into the sweep's folder and into its MLflow run, and return it."""
    folder = parent.file.parent
    shared = trials[0].recipe
    device = choose_device("auto" if shared.ray.gpu else "cpu")
    costs, speed = trial_costs(plans, folder, sweep.report.speed_batch_size, device)
    outcomes = []
    for trial in trials:
        plan = plans[trial.name]
        run = RunFolder(plan.run)
        test = scores_on_test(run, plan.data, device) if sweep.report.test else None
        error = failures.get(trial.name)
        outcomes.append(Outcome(trial, plan.recipe.flat(), run.result(), error, test, costs[trial.name]))

    with tempfile.TemporaryDirectory() as scratch:
        report = write_report(sweep, outcomes, Path(scratch), speed)
        folder.copy_from(Path(scratch))
        with parent.if_mlflow_answers():
            parent.client.log_artifacts(parent.run_id, scratch)

    if best := report["best"]:
        run = RunFolder(folder / best["trial"])
        best["run"] = run.location.uri
        parent.show_best(best["metric"], best["val"], f"{best_score(best)} ({best['trial']})")
        if shared.mlflow.register and run.is_done() and not unfinished_trials(report):  # or a better one may follow
            best["registered"] = register_run(run, shared.mlflow.register, parent.client.tracking_uri)
            parent.update_record(registered=best["registered"] and shared.mlflow.register)
    return report
