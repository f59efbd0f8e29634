"""One sweep from its definition to its report: check every trial, run the unfinished ones, track, tabulate."""

import contextlib
import logging
from dataclasses import replace
from typing import Any

from couplformer import user_code
from data_prep.dataset import PreparedSet
from data_prep.files import Location
from data_prep.holdout import Draw, Holdout
from data_prep.selection import Patterns
from pipelines.runtime.cluster import connection, shared_paths
from pipelines.runtime.cluster.capacity import Capacity, capacity_at
from pipelines.runtime.cluster.placement import Placement, place
from pipelines.runtime.config.loading import changed
from pipelines.runtime.config.recipe import Recipe
from pipelines.runtime.console.output import printable
from pipelines.runtime.errors import UsageError
from pipelines.runtime.inputs.data import open_data
from pipelines.runtime.inputs.models import with_pinned_models
from pipelines.runtime.locations import storage_location
from pipelines.runtime.storage import lease
from pipelines.runtime.storage.records import check_is_free_for, has_former_defaults
from pipelines.runtime.storage.run_folder import RunFolder, save_now
from pipelines.runtime.tasks.checks import check_metric
from pipelines.runtime.tracking.client import check_reachable, database_file, store_of
from pipelines.runtime.tracking.links import CONDITION
from pipelines.runtime.tracking.parent_run import ParentRun, nested_under
from pipelines.runtime.training.job import Job
from pipelines.runtime.training.plan import Plan, check_model, make_plan
from pipelines.sweeping import report
from pipelines.sweeping.definition import Sweep
from pipelines.sweeping.publishing import publish
from pipelines.sweeping.search import Search
from pipelines.sweeping.supply import Supply
from pipelines.sweeping.trials import Trial, for_each_trial
from pipelines.sweeping.versions import code_of, keep_definition

log = logging.getLogger(__name__)


def sweep_folder(sweep: Sweep, trials: list[Trial]) -> Location:
    first = trials[0].recipe
    return storage_location(first.storage) / str(changed(first, {"name": sweep.name}).name)


def run_sweep(sweep: Sweep, trials: list[Trial], family: str | None = None) -> dict[str, Any]:
    """Run the trials that are unfinished, and report on all of them. `extending.py` says what a `family` is."""
    with user_code.using(code_of(trials)):  # an edit while the sweep runs reaches none of its trials
        return _run_sweep(sweep, trials, family)


def _run_sweep(sweep: Sweep, trials: list[Trial], family: str | None) -> dict[str, Any]:
    folder = sweep_folder(sweep, trials)
    shared = trials[0].recipe  # for the keys that cannot vary between trials
    uri = store_of(folder, "sweep", shared.mlflow.uri)
    check_is_free_for(folder, "sweep")
    log.info("Sweep folder: %s", folder)
    check_reachable(uri)
    listed = [replace(trial, recipe=with_pinned_models(trial.recipe)) for trial in trials]
    search = Search(sweep, listed, folder)
    trials = search.trials()
    pending = _unfinished(trials, folder)
    count = len(pending) + search.trials_left

    with contextlib.ExitStack() as held:
        if count:
            held.enter_context(connection.joined(shared.ray.address))
            capacity = capacity_at(shared.ray.address)
            placements, at_once = place_trials(sweep, trials if search.samples_left else pending, capacity, count)
            # SQLite must not be written from several machines, so there each trial is tracked from this one.
            tracked_here = database_file(uri) is not None and not capacity.is_one_node
            if tracked_here and sweep.gpus_per_trial < 1:
                raise UsageError("on several nodes, trials can share a GPU only with a server as mlflow.uri")
            shared_paths.check_storage(folder.parent)
        planner = _Planner(sweep, folder)
        planner.add(trials)
        too_few = (data.too_few_to_stop_by() for data in planner.data.values())
        if sweep.asha and not has_former_defaults(folder) and (reason := next(filter(None, too_few), None)):
            log.warning("%s, so ASHA stops no trial", reason)
            sweep = sweep.model_copy(update={"asha": None})
        held.enter_context(lease.hold(folder))
        parent = ParentRun(uri, "sweep", folder, shared.mlflow.experiment, _common_tags(trials))
        keep_definition(sweep, parent)
        if family:
            parent.update_record(family=family)

        def make_jobs(some: list[Trial]) -> list[Job]:
            for trial in some:
                if trial.name not in planner.plans:  # Optuna has just proposed it
                    check_model(trial.recipe)
            planner.add(some)
            placed, _ = place_trials(sweep, some, capacity, count)
            return [
                _job(planner.plans[one.name], placed[one.name], _links(one, uri, parent.run_id), tracked_here)
                for one in _unfinished(some, folder)
            ]

        with parent.ended_afterwards():
            failures = {}
            if count:
                log.info("Running %d of %d trials, %d at a time", count, len(trials) + search.trials_left, at_once)
                on_gpus = any(placement.gpu for placement in placements.values())
                with connection.connected(shared.ray.address):
                    from pipelines.sweeping import tuning  # Ray reads its settings as it is imported

                    supply = Supply(search, pending, make_jobs)
                    try:
                        failures = tuning.run_jobs(supply, sweep, at_once, on_gpus)
                    except KeyboardInterrupt:
                        parent.end("KILLED")
                        save_now(job.run for job in supply.given)
                        raise
            result = publish(parent, sweep, search.trials(), planner.plans, failures)
            parent.has_failures = bool(report.unfinished_trials(result))
    if sweep.search == "optuna":
        result["proposed"] = search.accepted
    return result | {"sweep": folder.uri, "mlflow_run_id": parent.run_id}


def _unfinished(trials: list[Trial], folder: Location) -> list[Trial]:
    return [trial for trial in trials if not RunFolder(folder / trial.name).is_done()]


def _job(plan: Plan, placement: Placement, links: dict[str, Any], tracked_here: bool) -> Job:
    recipe = changed(plan.recipe, links | {"data.path": plan.data.uri, "data.draw": plan.config.data_draw})
    return Job(recipe, placement, is_alone=placement.workers == 1 and not tracked_here, code=plan.code)


def _links(trial: Trial, uri: str, parent_run_id: str) -> dict[str, Any]:
    """Make the recipe keys that show a trial in MLflow as part of its sweep. Only the best trial is registered."""
    links: dict[str, Any] = {**nested_under(uri, parent_run_id), "mlflow.register": None}
    if trial.condition and CONDITION not in trial.recipe.mlflow.tags:
        # Or MLflow would average the trial with those from before an edit.
        version = f"-code={user_code.fingerprint(code)}" if (code := code_of([trial])) else ""
        links[f"mlflow.tags.{CONDITION}"] = printable(trial.condition)[:1000] + version
    return links


def _common_tags(trials: list[Trial]) -> dict[str, str]:
    first, *others = (trial.recipe.mlflow.tags for trial in trials)
    return {key: value for key, value in first.items() if all(tags.get(key) == value for tags in others)}


def place_trials(sweep: Sweep, trials: list[Trial], capacity: Capacity, count: int) -> tuple[dict[str, Placement], int]:
    """Choose each trial's workers, and how many of the `count` trials that are to run do so at once.

    Unless told otherwise, a trial is one worker.
    """
    recipes = {trial.name: trial.recipe for trial in trials}
    most_at_once = min(count, sweep.max_concurrent or count)
    placements = {}
    rooms = []  # for each trial, how many of its kind the cluster can hold

    def add(name: str) -> None:
        asked = recipes[name].ray
        workers = asked.workers or 1
        whole = place(asked.model_copy(update={"workers": workers}), recipes[name].train.batch_size, capacity)
        if sweep.gpus_per_trial < 1 and workers > 1:
            raise UsageError("DDP workers need whole GPUs; set gpus_per_trial=1 or ray.workers=1")
        if sweep.gpus_per_trial < 1 and recipes[name].train.micro_batch_size == "auto":
            raise UsageError("train.micro_batch_size=auto fills a whole GPU; give a number, or set gpus_per_trial=1")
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


class _Planner:
    """Prepares the data, and checks each trial against it and against what its folder already holds."""

    def __init__(self, sweep: Sweep, folder: Location) -> None:
        self.sweep = sweep
        self.folder = folder
        self.plans: dict[str, Plan] = {}
        self.data: dict[tuple[str, Holdout, Draw | None, bool, Patterns], PreparedSet] = {}
        # New trials must be scored on the same images as those that the sweep already has.
        self.usual_draw = next(filter(None, (RunFolder(folder / name).draw() for name in folder.children())), None)

    def add(self, trials: list[Trial]) -> None:
        recipes = {trial.name: trial.recipe for trial in trials if trial.name not in self.plans}
        for_each_trial(recipes, lambda name: self.plans.update({name: self._plan(recipes[name])}))

    def _plan(self, recipe: Recipe) -> Plan:
        sweep = self.sweep
        plan = make_plan(recipe, self.folder, self._data_of(recipe))
        plan.check_its_folder()
        if plan.scored_split is None:
            raise UsageError("the data has no val or test split to compare trials on; set data.holdout")
        for metric in sweep.metrics:
            check_metric(metric, recipe, plan.config)
        if plan.scored_split != "val":
            if sweep.asha or sweep.search == "optuna":
                chooser = "ASHA" if sweep.asha else "Optuna"
                raise UsageError(f"{chooser} chooses between trials, which must not be done on test; set data.holdout")
            if recipe.mlflow.register:
                raise UsageError(
                    "mlflow.register takes the best trial, which must not be chosen on test; set data.holdout"
                )
        return plan

    def _data_of(self, recipe: Recipe) -> PreparedSet:
        path, holdout = recipe.data.path, recipe.data.held_out
        draw = recipe.data.draw or self.usual_draw
        one_class = not recipe.distill.labels
        key = path, holdout, draw, one_class, recipe.data.patterns
        if key not in self.data:
            data = open_data(
                path, self.folder.parent, holdout, recipe.ray.address, one_class, draw, patterns=recipe.data.patterns
            )
            shared_paths.check_data(data)
            self.data[key] = data
        return self.data[key]
