"""Where a user finds things in MLflow's UI."""

import json
import os
import shlex
import shutil
import sys
from typing import TYPE_CHECKING, Any

from pipelines.runtime.config.metrics import Shown, metrics_shown
from pipelines.runtime.errors import without_password
from pipelines.runtime.tracking.client import DATABASE, database_file, is_server
from pipelines.runtime.tracking.logged_model import COSTS, INFERENCE_SPEED, SPLITS

if TYPE_CHECKING:
    from mlflow import MlflowClient

HOST = "127.0.0.1"
PORT = 5000
FOR_TRAINING = "workflowType=machine_learning"  # without it, the UI shows its pages for language models
VIEW = "couplformer"
BEST = "best"  # a parent run's tag, and the prefix of the metrics that were chosen on val
CONDITION = "condition"  # a trial's tag


def how_to_open(uri: str) -> str:
    """Return a tracking server's address, or else the command that serves this store."""
    if is_server(uri):
        return without_password(uri)
    beside_python = os.path.join(os.path.dirname(sys.executable), "couplformer")
    program = beside_python if not shutil.which("couplformer") and os.path.exists(beside_python) else "couplformer"
    if (database := database_file(uri)) and database.name == DATABASE:
        return shlex.join([program, "ui", "--storage", database.parent.uri])
    return shlex.join([program, "ui", "--mlflow-uri", without_password(uri)])


def run_link(uri: str, experiment: str, run_id: str) -> str:
    """Word the way to a run's page, for a log."""
    page = f"#/experiments/{experiment}/runs/{run_id}?{FOR_TRAINING}"
    if uri.startswith(("http://", "https://")):
        return f"{without_password(uri).rstrip('/')}/{page}"
    if is_server(uri):
        return f"{run_id} in {without_password(uri)}"
    return f"http://{HOST}:{PORT}/{page} (served by: {how_to_open(uri)})"


def runs_page(client: "MlflowClient") -> str:
    """Return the `#...` address of the newest experiment's runs, with their scores as columns.

    MLflow shows no metric until a user picks one. So the columns are stored in the experiment, as a shared view.
    """
    newest = max((experiment.experiment_id for experiment in client.search_experiments()), key=int, default="0")
    runs = [run.data for run in client.search_runs([newest])]
    # A sweep may choose by any metric.
    chosen = [name for run in runs if BEST in run.tags for name in run.metrics]
    names = [*(name.removeprefix(f"{BEST}/") for name in chosen), *(one.name for one in metrics_shown(Shown.RUNS))]
    scores = [f"{split}/{name}" for name in names for split in SPLITS]
    for run in runs:
        if not run.metrics.keys() & set(scores):  # it is still training, or is of version 0.2.0 or earlier
            scores += [name for name in names if name in run.metrics]
    columns = ["attributes.`Models`", f"tags.`{BEST}`", f"tags.`{CONDITION}`"]
    columns += [f"metrics.`{name}`" for name in dict.fromkeys([*scores, *COSTS, *chosen])]
    view: dict[str, Any] = {"selectedColumns": columns}
    timed = (run.metrics for run in runs if INFERENCE_SPEED in run.metrics)
    if score := next((name for metrics in timed for name in scores if name in metrics), None):
        view |= _chart_against_speed(score)
    else:  # beside the costs, this wide column would push the scores off the screen
        columns.append("attributes.`Dataset`")
    client.set_experiment_tag(newest, f"mlflow.sharedViewState.{VIEW}", json.dumps(view))
    return f"#/experiments/{newest}/runs?{FOR_TRAINING}&viewStateShareKey={VIEW}"


def _chart_against_speed(score: str) -> dict[str, Any]:
    """Make the part of a view that puts this chart first. MLflow adds its usual ones below."""
    section = {"uuid": "cost", "name": "Score against speed", "display": True, "isReordered": True}
    chart = {"uuid": "speed", "type": "SCATTER", "metricSectionId": section["uuid"], "runsCountToCompare": 100}
    chart |= {"xaxis": {"key": INFERENCE_SPEED, "type": "METRIC"}, "yaxis": {"key": score, "type": "METRIC"}}
    chart |= {"deleted": False, "isGenerated": False}
    return {"compareRunCharts": [chart], "compareRunSections": [section], "isAccordionReordered": True}
