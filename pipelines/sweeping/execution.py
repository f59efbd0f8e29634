"""One sweep from its definition to its report: check every trial, run the unfinished ones, track, tabulate."""

import contextlib
import functools
import logging
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from data_prep.files import Location
from pipelines.runtime import cluster, lease, tracking_store
from pipelines.runtime.data import open_data
from pipelines.runtime.errors import UsageError
from pipelines.runtime.placement import Placement, place
from pipelines.runtime.places import storage_location
from pipelines.runtime.plan import Plan, make_plan
from pipelines.runtime.recipe import Recipe
from pipelines.runtime.recipe_loading import overridden, validate
from pipelines.runtime.run_folder import RunFolder
from pipelines.sweeping import report
from pipelines.sweeping.definition import RECORD, Sweep
from pipelines.sweeping.trials import Trial, for_each_trial

log = logging.getLogger(__name__)

FORMAT_VERSION = 1


def sweep_folder(sweep: Sweep, trials: list[Trial]) -> Location:
    first = trials[0].recipe
    return storage_location(first.storage) / str(_changed(first, {"name": sweep.name}).name)


def run_sweep(sweep: Sweep, trials: list[Trial]) -> dict[str, Any]:
    folder, shared = sweep_folder(sweep, trials), trials[0].recipe
    uri = tracking_store.tracking_uri(shared.mlflow.uri, folder.parent)
    if not (folder / RECORD).is_file() and {name for name in folder.children() if name[0] != "."} - {"lease.json"}:
        raise UsageError(f"{folder} holds files that are not a sweep; choose another name=")
    log.info("Sweep folder: %s", folder)
    tracking_store.check_reachable(uri)
    pending = [trial for trial in trials if not _is_done(RunFolder(folder / trial.name))]

    with contextlib.ExitStack() as held:
        if pending and not cluster.is_private(shared.ray.address):
            held.enter_context(cluster.connected(shared.ray.address))
        placements, at_once = _placements(sweep, pending)
        plans = _plans(sweep, trials, folder)
        held.enter_context(lease.hold(folder))
        parent, failures, status = _ParentRun(uri, sweep, folder, shared.mlflow.experiment), {}, "FAILED"
        try:
            if pending:
                log.info("Running %d of %d trials, %d at a time", len(pending), len(trials), at_once)
                links = {"mlflow.uri": uri, "mlflow.tags.mlflow.parentRunId": parent.run_id}
                with cluster.connected(shared.ray.address):
                    failures = _run_pending(sweep, plans, placements, links, at_once)
            outcomes = [
                report.Outcome(
                    trial,
                    plans[trial.name].recipe.flat(),
                    RunFolder(folder / trial.name).result(),
                    failures.get(trial.name),
                )
                for trial in trials
            ]
            result = parent.publish(sweep, outcomes)
            status = "FINISHED" if all(outcome.result for outcome in outcomes) else "FAILED"
        except KeyboardInterrupt:
            status = "KILLED"
            raise KeyboardInterrupt("Interrupted. The same command runs what is unfinished.") from None
        finally:
            parent.end(status)
    return result | {"sweep": folder.uri, "mlflow_run_id": parent.run_id}


def _is_done(run: RunFolder) -> bool:
    return run.result() is not None and bool(run.record().get("tracked"))


def _changed(recipe: Recipe, changes: dict[str, Any]) -> Recipe:
    return validate(overridden(recipe.model_dump(), changes))


def _placements(sweep: Sweep, trials: list[Trial]) -> tuple[dict[str, Placement], int]:
    """Each trial's workers, and how many trials run at once. Unless told otherwise, a trial is one worker."""
    if not trials:
        return {}, 0
    is_private = cluster.is_private(trials[0].recipe.ray.address)
    capacity = cluster.local_capacity() if is_private else cluster.cluster_capacity()
    recipes, placements, rooms = {trial.name: trial.recipe for trial in trials}, {}, []

    def add(name: str) -> None:
        asked, batch_size = recipes[name].ray, recipes[name].train.batch_size
        workers = asked.workers or 1
        whole = place(asked.model_copy(update={"workers": workers}), batch_size, capacity)
        if sweep.gpus_per_trial < 1 and workers > 1:
            raise UsageError("DDP workers need whole GPUs; set gpus_per_trial=1 or ray.workers=1")
        sharing = int(1 / sweep.gpus_per_trial) if whole.gpu else 1
        if whole.gpu:
            cpus = whole.cpus // sharing
        else:  # the cores are divided among as many trials as can run at once
            cores = sum(node.cpus * node.count for node in capacity.now)
            cpus = min(whole.cpus, cores // (workers * min(len(trials), sweep.max_concurrent or len(trials))))
        placements[name] = Placement(workers, asked.cpus_per_worker or max(1, cpus), whole.gpu)
        rooms.append(placements[name].room_in(capacity.at_most) * sharing // workers)

    for_each_trial(recipes, add)
    return placements, min(len(trials), sweep.max_concurrent or len(trials), *rooms)


def _plans(sweep: Sweep, trials: list[Trial], folder: Location) -> dict[str, Plan]:
    """Prepares the data, and checks each trial against it and against what its folder already holds."""
    recipes, plans = {trial.name: trial.recipe for trial in trials}, {}
    data_at = functools.cache(
        lambda path, holdout: open_data(path, folder.parent, holdout, trials[0].recipe.ray.address)
    )

    def add(name: str) -> None:
        recipe = recipes[name]
        plan = plans[name] = make_plan(recipe, folder, data_at(recipe.data.path, recipe.data.holdout))
        RunFolder(plan.run).check_matches(plan.recipe, plan.fingerprint)
        if plan.scored_split is None:
            raise UsageError("the data has no val or test split to compare trials on; set data.holdout")
        if sweep.asha and plan.scored_split != "val":
            raise UsageError("ASHA chooses between trials, which must not be done on test; set data.holdout")

    for_each_trial(recipes, add)
    return plans


def _run_pending(
    sweep: Sweep, plans: dict[str, Plan], placements: dict[str, Placement], links: dict[str, str], at_once: int
) -> dict[str, str]:
    from pipelines.sweeping import tuning

    environment = {name: value for name, value in os.environ.items() if name.startswith("MLFLOW_")}
    jobs = {}
    for name, placement in placements.items():
        workers = {"ray.workers": placement.workers, "ray.cpus_per_worker": placement.cpus, "ray.gpu": placement.gpu}
        recipe = _changed(plans[name].recipe, links | workers | {"data.path": plans[name].data.uri})
        jobs[name] = tuning.Job(recipe, placement, plans[name].code, environment)
    return tuning.run_jobs(jobs, sweep, at_once)


class _ParentRun:
    """The sweep's own MLflow run, which the trials' runs nest under."""

    def __init__(self, uri: str, sweep: Sweep, folder: Location, experiment: str) -> None:
        record: dict[str, Any] = {"format_version": FORMAT_VERSION}
        if (folder / RECORD).is_file():
            record = (folder / RECORD).read_json()
        if record["format_version"] != FORMAT_VERSION:
            raise UsageError(
                f"{folder} has sweep format {record['format_version']}; this version reads {FORMAT_VERSION}"
            )
        self.client, self.folder = tracking_store.open_client(uri), folder
        self.experiment = tracking_store.experiment_id(self.client, experiment, folder.parent)
        self.run_id = tracking_store.reattach(self.client, record.get("mlflow_run_id"), self.experiment, sweep.name)
        (folder / RECORD).write_json(record | {"mlflow_run_id": self.run_id})
        self.client.set_tag(self.run_id, "sweep_folder", folder.uri)
        self.client.update_run(self.run_id, status="RUNNING")

    def publish(self, sweep: Sweep, outcomes: list[report.Outcome]) -> dict[str, Any]:
        with tempfile.TemporaryDirectory() as scratch:
            result = report.write_report(sweep, outcomes, Path(scratch))
            for file in Path(scratch).iterdir():
                (self.folder / file.name).write(file.read_bytes())
            with _if_mlflow_answers():
                self.client.log_artifacts(self.run_id, scratch)
        return result

    def end(self, status: str) -> None:
        """A trial whose process was killed could not set its own status."""
        with _if_mlflow_answers():
            self.client.set_terminated(self.run_id, status)
            query = f"tags.mlflow.parentRunId = '{self.run_id}' and attributes.status = 'RUNNING'"
            for child in self.client.search_runs([self.experiment], query):
                self.client.set_terminated(child.info.run_id, "KILLED" if status == "KILLED" else "FAILED")


@contextlib.contextmanager
def _if_mlflow_answers() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log.warning("MLflow did not get the end of the sweep (%s); repeat the command to send it", str(error)[:200])
