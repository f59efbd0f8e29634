"""One sweep from its definition to its report: check every trial, run the unfinished ones, track, tabulate."""

import contextlib
import functools
import logging
from dataclasses import replace
from typing import Any

from data_prep.dataset import Holdout, PreparedSet
from data_prep.files import Location
from data_prep.holdout import Draw
from pipelines.runtime.cluster import connection, shared_paths
from pipelines.runtime.cluster.capacity import Capacity, capacity_at
from pipelines.runtime.cluster.placement import Placement, place
from pipelines.runtime.config.loading import changed
from pipelines.runtime.console.output import printable
from pipelines.runtime.errors import UsageError
from pipelines.runtime.inputs.data import open_data
from pipelines.runtime.inputs.models import with_pinned_models
from pipelines.runtime.locations import storage_location
from pipelines.runtime.storage import lease
from pipelines.runtime.storage.records import check_is_free_for
from pipelines.runtime.storage.run_folder import RunFolder, save_now
from pipelines.runtime.tasks.checks import check_metric
from pipelines.runtime.tracking.client import check_reachable, database_file, tracking_uri
from pipelines.runtime.tracking.links import CONDITION
from pipelines.runtime.tracking.parent_run import ParentRun, nested_under
from pipelines.runtime.training.job import Job
from pipelines.runtime.training.plan import Plan, make_plan
from pipelines.sweeping import report
from pipelines.sweeping.definition import Sweep
from pipelines.sweeping.publishing import publish
from pipelines.sweeping.trials import Trial, for_each_trial

log = logging.getLogger(__name__)


def sweep_folder(sweep: Sweep, trials: list[Trial]) -> Location:
    first = trials[0].recipe
    return storage_location(first.storage) / str(changed(first, {"name": sweep.name}).name)


def run_sweep(sweep: Sweep, trials: list[Trial], family: str | None = None) -> dict[str, Any]:
    """Run the trials that are unfinished, and report on all of them. `extending.py` says what a `family` is."""
    folder = sweep_folder(sweep, trials)
    shared = trials[0].recipe  # for the keys that cannot vary between trials
    uri = tracking_uri(shared.mlflow.uri, folder.parent)
    check_is_free_for(folder, "sweep")
    log.info("Sweep folder: %s", folder)
    check_reachable(uri)
    trials = [replace(trial, recipe=with_pinned_models(trial.recipe)) for trial in trials]
    pending = [trial for trial in trials if not RunFolder(folder / trial.name).is_done()]

    with contextlib.ExitStack() as held:
        if pending:
            held.enter_context(connection.joined(shared.ray.address))
            capacity = capacity_at(shared.ray.address)
            placements, at_once = place_trials(sweep, pending, capacity)
            # SQLite must not be written from several machines, so there each trial is tracked from this one.
            tracked_here = database_file(uri) is not None and not capacity.is_one_node
            if tracked_here and sweep.gpus_per_trial < 1:
                raise UsageError("on several nodes, trials can share a GPU only with a server as mlflow.uri")
            shared_paths.check_storage(folder.parent)
        plans = _plans(sweep, trials, folder)
        held.enter_context(lease.hold(folder))
        parent = ParentRun(uri, "sweep", folder, shared.mlflow.experiment, _common_tags(trials))
        if family:
            parent.update_record(family=family)
        with parent.ended_afterwards():
            failures = {}
            if pending:
                log.info("Running %d of %d trials, %d at a time", len(pending), len(trials), at_once)
                links = {trial.name: _links(trial, uri, parent.run_id) for trial in pending}
                with connection.connected(shared.ray.address):
                    try:
                        failures = _run_pending(sweep, plans, placements, links, at_once, tracked_here)
                    except KeyboardInterrupt:
                        parent.end("KILLED")
                        save_now(RunFolder(folder / trial.name) for trial in pending)
                        raise
            result = publish(parent, sweep, trials, plans, failures)
            parent.has_failures = bool(report.unfinished_trials(result))
    return result | {"sweep": folder.uri, "mlflow_run_id": parent.run_id}


def _links(trial: Trial, uri: str, parent_run_id: str) -> dict[str, Any]:
    """Make the recipe keys that show a trial in MLflow as part of its sweep. Only the best trial is registered."""
    links: dict[str, Any] = {**nested_under(uri, parent_run_id), "mlflow.register": None}
    if trial.condition and CONDITION not in trial.recipe.mlflow.tags:
        links[f"mlflow.tags.{CONDITION}"] = printable(trial.condition)[:1000]
    return links


def _common_tags(trials: list[Trial]) -> dict[str, str]:
    first, *others = (trial.recipe.mlflow.tags for trial in trials)
    return {key: value for key, value in first.items() if all(tags.get(key) == value for tags in others)}


def place_trials(sweep: Sweep, trials: list[Trial], capacity: Capacity) -> tuple[dict[str, Placement], int]:
    """Choose each trial's workers, and how many trials run at once. Unless told otherwise, a trial is one worker."""
    recipes = {trial.name: trial.recipe for trial in trials}
    most_at_once = min(len(trials), sweep.max_concurrent or len(trials))
    placements = {}
    rooms = []  # for each trial, how many of its kind the cluster can hold

    def add(name: str) -> None:
        asked = recipes[name].ray
        workers = asked.workers or 1
        whole = place(asked.model_copy(update={"workers": workers}), recipes[name].train.batch_size, capacity)
        if sweep.gpus_per_trial < 1 and workers > 1:
            raise UsageError("DDP workers need whole GPUs; set gpus_per_trial=1 or ray.workers=1")
        per_gpu = int(1 / sweep.gpus_per_trial) if whole.gpu else 1
        if whole.gpu:
            cpus = whole.cpus // per_gpu
        else:  # the cores are divided among as many trials as can run at once
            cores = sum(node.cpus * node.count for node in capacity.now)
            cpus = min(whole.cpus, cores // (workers * most_at_once))
        placements[name] = Placement(workers, asked.cpus_per_worker or max(1, cpus), whole.gpu)
        rooms.append(placements[name].room_in(capacity.at_most) * per_gpu // workers)

    for_each_trial(recipes, add)
    return placements, min(most_at_once, *rooms)


def _plans(sweep: Sweep, trials: list[Trial], folder: Location) -> dict[str, Plan]:
    """Prepare the data, and check each trial against it and against what its folder already holds."""
    recipes = {trial.name: trial.recipe for trial in trials}
    plans = {}
    # New trials must be scored on the same images as those that the sweep already has.
    usual_draw = next(filter(None, (RunFolder(folder / name).draw() for name in folder.children())), None)

    @functools.cache
    def data_at(path: str, holdout: Holdout, draw: Draw | None, allow_one_class: bool) -> PreparedSet:
        address = trials[0].recipe.ray.address
        data = open_data(path, folder.parent, holdout, address, allow_one_class=allow_one_class, draw=draw)
        shared_paths.check_data(data)
        return data

    def add(name: str) -> None:
        recipe = recipes[name]
        data = data_at(recipe.data.path, recipe.data.holdout, recipe.data.draw or usual_draw, not recipe.distill.labels)
        plan = plans[name] = make_plan(recipe, folder, data)
        RunFolder(plan.run).check_matches(plan.recipe, plan.fingerprint)
        if plan.scored_split is None:
            raise UsageError("the data has no val or test split to compare trials on; set data.holdout")
        for metric in sweep.metrics:
            check_metric(metric, recipe, plan.config)
        if sweep.asha and plan.scored_split != "val":
            raise UsageError("ASHA chooses between trials, which must not be done on test; set data.holdout")
        if recipe.mlflow.register and plan.scored_split != "val":
            raise UsageError("mlflow.register takes the best trial, which must not be chosen on test; set data.holdout")

    for_each_trial(recipes, add)
    return plans


def _run_pending(
    sweep: Sweep,
    plans: dict[str, Plan],
    placements: dict[str, Placement],
    links: dict[str, dict[str, Any]],
    at_once: int,
    tracked_here: bool,
) -> dict[str, str]:
    from pipelines.sweeping import tuning

    jobs = {}
    for name, placement in placements.items():
        data = {"data.path": plans[name].data.uri, "data.draw": plans[name].config.data_draw}
        recipe = changed(plans[name].recipe, links[name] | data)
        jobs[name] = Job(
            recipe,
            plans[name].task,
            placement,
            plans[name].code,
            in_process=placement.workers == 1 and not tracked_here,
        )
    return tuning.run_jobs(jobs, sweep, at_once)
