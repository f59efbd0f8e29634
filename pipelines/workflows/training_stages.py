"""The `train` and `sweep` stages. A stage's folder is an ordinary run or sweep."""

from typing import Any

from couplformer import user_code
from couplformer.errors import nearest
from data_prep.files import Location
from pipelines.runtime.cluster.capacity import Capacity
from pipelines.runtime.cluster.placement import Placement
from pipelines.runtime.config.idle_keys import check_given
from pipelines.runtime.config.keys import flatten
from pipelines.runtime.config.loading import FORMERLY_ON, changed, merge, read_recipe, validate
from pipelines.runtime.config.recipe import Recipe, is_operational
from pipelines.runtime.config.yaml_files import beside
from pipelines.runtime.errors import RunFailedError, UsageError
from pipelines.runtime.inputs.data import open_data
from pipelines.runtime.storage.model_folders import model_fingerprint
from pipelines.runtime.storage.records import has_former_defaults, record_name
from pipelines.runtime.storage.run_folder import RunFolder
from pipelines.runtime.tasks.checks import check_keys
from pipelines.runtime.tasks.registry import task_named
from pipelines.runtime.tracking.client import wait_until_reachable
from pipelines.runtime.tracking.model_registry import registered_as
from pipelines.runtime.training.init_model import explicit_overrides
from pipelines.runtime.training.job import Job
from pipelines.runtime.training.open_keys import former_defaults
from pipelines.runtime.training.plan import check_model, place_run, scored_view
from pipelines.sweeping.choice import NOT_ON_TEST, best_trial
from pipelines.sweeping.definition import sweep_with
from pipelines.sweeping.execution import place_trials, run_sweep
from pipelines.sweeping.report import unfinished_trials
from pipelines.sweeping.search import Search, with_samples
from pipelines.sweeping.trials import Trial, check_effects, list_trials, trial_count
from pipelines.sweeping.versions import code_of, for_current_code, usual_name
from pipelines.workflows import inputs
from pipelines.workflows.definition import Workflow
from pipelines.workflows.work import Demand, StageContext, Value, Work


class Train(Work):
    marker = "model/config.json"
    tracks_itself = True

    def __init__(self, settings: dict[str, Any], workflow: Workflow) -> None:
        base = settings.pop("recipe", {})
        is_former = has_former_defaults(workflow.folder)
        if not isinstance(base, dict):
            base = read_recipe(beside(workflow.home, str(base)), is_former)[1]
        self.recipe = _in_workflow(validate(merge(base, settings)), workflow)
        check_keys(self.recipe)
        if not is_former:
            check_given([(self.recipe, [*flatten(settings), "model.name"])], workflow.shared_keys)
        self.code = [user_code.collect(self.recipe.code_references)]
        self.storage = workflow.folder.parent

    def check(self) -> None:
        if not _is_waiting(self.recipe):  # otherwise its architecture is not known yet
            check_model(self.recipe)

    def identity(self) -> Any:
        return _identity(self.recipe, inputs.data_fingerprint(self.recipe.data.path, self.storage), self.code[0])

    def former_identity(self) -> Any:
        package = inputs.package_digests(self.recipe.model.arguments.get("attention"))
        return package and self.identity() | {"code": package}

    def demand(self, capacity: Capacity) -> Demand:
        placement = place_run(self.recipe, capacity)
        return Demand(placement, in_task=placement.workers == 1 and capacity.is_one_node)

    def run(self, context: StageContext) -> Value:
        recipe = changed(self.recipe, context.links | {"name": context.folder.name})
        return Job(recipe, context.demand.placement, context.demand.in_task).train()

    def recipe_of(self, value: Value | None, part: str | None) -> dict[str, Any]:
        return _handed_on(self.recipe)

    def is_complete(self, folder: Location) -> bool:
        run = RunFolder(folder)
        asked = self.recipe.mlflow.register
        return run.is_done() and (asked is None or registered_as(run, asked) is not None)


class Sweep(Work):
    marker = record_name("sweep")
    tracks_itself = True

    def __init__(self, settings: dict[str, Any], workflow: Workflow, parts: set[str]) -> None:
        """`parts` are those that other stages refer to."""
        name = settings.pop("sweep", None)
        if not isinstance(name, str) and (name is not None or "recipe" not in settings):
            raise UsageError("`sweep` must name a shipped sweep or a file; or leave it out, and give `recipe`")
        if name is None and isinstance(settings["recipe"], str):
            settings["recipe"] = beside(workflow.home, settings["recipe"])
        is_former = has_former_defaults(workflow.folder)
        self.sweep = sweep_with(name, settings, workflow.home, is_former)
        self.parts = parts
        listed = list_trials(self.sweep, check_models=False)
        if not is_former:
            check_effects(self.sweep, listed, workflow.shared_keys)
        self.trials = [Trial(trial.name, trial.axes, _in_workflow(trial.recipe, workflow)) for trial in listed]
        self.code = [code_of(listed)]
        self.storage = workflow.folder.parent
        names = ["best", *(trial.name for trial in listed)]
        if unknown := parts - set(names):
            raise UsageError(f"it has no trial {min(unknown)!r}.{nearest(min(unknown), names)}")

    def check(self) -> None:
        is_waiting = any(_is_waiting(trial.recipe) for trial in self.trials)
        list_trials(self.sweep, check_models=not is_waiting)

    def identity(self) -> Any:
        """Leave out the user's code: after an edit, the sweep itself trains again the trials that import it."""
        return self._identity({})

    def former_identity(self) -> Any:
        names = {user_code.name_of(trial.recipe.model.arguments.get("attention")) for trial in self.trials}
        return self._identity({name: package for name in names if (package := inputs.package_digests(name))})

    def _identity(self, code: dict[Any, Any]) -> Any:
        """Leave out the axes' values, which are in the trials' names: more values or seeds extend the same sweep."""
        recipes = [trial.recipe for trial in self.trials]
        axes = {"seed", *(["data.fold"] if self.sweep.folds else []), *self.sweep.grid, *self.sweep.sample}
        data = {path: inputs.data_fingerprint(path, self.storage) for path in {recipe.data.path for recipe in recipes}}
        conditions = {}
        for condition, recipe in {trial.axes.get("condition", ""): trial.recipe for trial in self.trials}.items():
            given = _identity(recipe, data[recipe.data.path], {})
            conditions[condition] = {key: given[key] for key in given.keys() - axes}
        models = {model for recipe in recipes for model in recipe.source_models.values()}
        starts = sorted(set(map(model_fingerprint, models)) - models)  # a folder's weights can change, a name's cannot
        asha = self.sweep.asha and self.sweep.asha.model_dump(exclude_defaults=True)
        return [conditions, sorted(axes), sorted(data.values()), starts, code, asha]

    def extent(self) -> Any:
        extent = [[trial.name for trial in self.trials], self.sweep.report.model_dump_json(exclude_defaults=True)]
        if self.code[0]:
            extent.append(user_code.fingerprint(self.code[0]))
        if self.sweep.search == "optuna":
            extent.append(self.sweep.model_dump_json(include={"sample", "samples", "random_samples"}))
        return extent

    def demand(self, capacity: Capacity) -> Demand:
        count = trial_count(self.sweep)
        placements, at_once = place_trials(self.sweep, self.trials, capacity, count)
        largest = max(placements.values(), key=lambda placement: placement.workers * placement.cpus)
        return Demand(Placement(largest.workers * at_once, largest.cpus, largest.gpu), in_task=False)

    def run(self, context: StageContext) -> Value:
        trials = [Trial(trial.name, trial.axes, changed(trial.recipe, context.links)) for trial in self.trials]
        settings = [trial.recipe.data for trial in trials]
        for path, holdout, patterns in {(data.path, data.held_out, data.patterns) for data in settings}:
            if "best" in self.parts:
                # Only the splits matter here. The sweep checks the classes for each trial.
                data = open_data(path, context.folder.parent, holdout, allow_one_class=True, patterns=patterns)
                if scored_view(trials[0].recipe, data).scored_split != "val":
                    raise UsageError(NOT_ON_TEST)
        wait_until_reachable(context.tracking_uri, trials[0].recipe.ray.wait_minutes)
        result = run_sweep(self.sweep.model_copy(update={"name": context.folder.name}), trials)
        if failed := unfinished_trials(result):
            raise RunFailedError(f"{len(failed)} trial(s) failed, such as {failed[0]['trial']}: {failed[0]['error']}")
        return {key: value for key, value in result.items() if key != "text"}

    def output(self, folder: Location, value: Value, part: str | None) -> str:
        return (folder / for_current_code(self._trial(value, part), folder).name).uri

    def recipe_of(self, value: Value | None, part: str | None) -> dict[str, Any]:
        """Until the best is known, the first trial stands in for it, so that the other stage can be checked."""
        is_unknown = value is None and part == "best"
        return _handed_on((self.trials[0] if is_unknown else self._trial(value or {}, part)).recipe)

    def _trial(self, value: Value, part: str | None) -> Trial:
        if part != "best":
            return next(trial for trial in self.trials if trial.name == part)
        trials = with_samples(self.sweep, self.trials, value.get("proposed", []))
        rows = [row | {"trial": usual_name(row["trial"])} for row in value["trials"]]
        if (best := best_trial(trials, rows, self.sweep.report.metrics[0])) is None:
            raise UsageError(NOT_ON_TEST)
        return best

    def is_complete(self, folder: Location) -> bool:
        record = (folder / self.marker).read_json()
        is_published = (folder / "results.md").is_file() and bool(record.get("tracked"))
        is_registered = self.trials[0].recipe.mlflow.register in (None, record.get("registered"))
        trials = Search(self.sweep, self.trials, folder).trials()
        return is_published and is_registered and all(RunFolder(folder / trial.name).is_done() for trial in trials)


def _handed_on(recipe: Recipe) -> dict[str, Any]:
    """Return a recipe's keys as they were written, without those that say where its own run is kept."""
    return recipe.model_dump(exclude_unset=True, exclude={"name", "storage", "mlflow"})


def _is_waiting(recipe: Recipe) -> bool:
    """Tell whether the recipe reads a model that another stage has yet to make."""
    return any(map(inputs.is_pending, recipe.source_models.values()))


def _in_workflow(recipe: Recipe, workflow: Workflow) -> Recipe:
    """Give a recipe the workflow's storage and store, and paths that mean the same in any process."""
    changes = {
        "storage": workflow.folder.uri,
        "mlflow.experiment": workflow.common.mlflow.experiment,
        "mlflow.uri": workflow.tracking_uri,
    }
    changes |= {key: inputs.resolve_model(model, workflow) for key, model in recipe.source_models.items()}
    changes["data.path"] = inputs.resolve_data(recipe.data.path)
    if has_former_defaults(workflow.folder):
        changes |= former_defaults(recipe)
    return changed(recipe, changes)


def _identity(recipe: Recipe, data: str, code: user_code.Code) -> dict[str, Any]:
    """Select what decides a run's result. Defaults are left out, so that a release with a new key finds old stages."""
    given = flatten(recipe.model_dump(mode="json", exclude_defaults=True))
    computed = {key: value for key, value in given.items() if not is_operational(key)}
    for key in filter(task_named(recipe.task).takes, FORMERLY_ON):  # stored keys leave out the default of their time
        if (value := computed.pop(key, False)) is not True:
            computed[key] = value
    if recipe.model.init:  # where even a default counts, since it replaces that model's value
        computed |= explicit_overrides(recipe)
    computed |= {key: model_fingerprint(model) for key, model in recipe.source_models.items()}
    return computed | {"data.path": data, "code": user_code.digests(code)}
