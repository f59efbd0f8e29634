"""One workflow from its definition to its summary: check every stage, run what is not cached, track it."""

import contextlib
import logging
from collections.abc import Collection
from typing import Any

from couplformer.errors import nearest
from data_prep.files import Location
from pipelines.runtime.cluster import connection, shared_paths
from pipelines.runtime.cluster.capacity import Capacity, capacity_at
from pipelines.runtime.errors import UsageError
from pipelines.runtime.storage import lease
from pipelines.runtime.storage.records import check_is_free_for, read_record, runs_under
from pipelines.runtime.storage.run_folder import RunFolder, save_now
from pipelines.runtime.tracking.client import check_reachable
from pipelines.runtime.tracking.parent_run import ParentRun
from pipelines.workflows.best_score import show_best_score
from pipelines.workflows.definition import Workflow
from pipelines.workflows.ledger import Ledger
from pipelines.workflows.page import LATEX
from pipelines.workflows.work import Work

log = logging.getLogger(__name__)


def open_ledger(workflow: Workflow, forced: Collection[str]) -> Ledger:
    if unknown := [name for name in forced if name not in workflow.stages]:
        raise UsageError(f"--force: there is no stage {unknown[0]!r}.{nearest(unknown[0], workflow.stages)}")
    check_is_free_for(workflow.folder, "workflow")
    return Ledger(workflow, forced)


def summary(ledger: Ledger, states: dict[str, str], errors: dict[str, str]) -> dict[str, Any]:
    rows = []
    for name, stage in ledger.workflow.stages.items():
        row = {"stage": name, "run": stage.kind, "needs": list(stage.needs), "status": states[name]}
        if entry := ledger.done.get(name):
            row |= {"folder": entry.folder.uri, "value": entry.record["value"]}
        rows.append(row | ({"error": errors[name]} if name in errors else {}))
    record = read_record(ledger.workflow.folder, "workflow") or {}
    return {"workflow": ledger.workflow.folder.uri, "mlflow_run_id": record.get("mlflow_run_id"), "stages": rows}


def run_workflow(workflow: Workflow, forced: Collection[str] = ()) -> dict[str, Any]:
    """Run the stages that are not cached, and summarise all of them."""
    folder = workflow.folder
    common = workflow.common
    uri = workflow.tracking_uri
    ledger = open_ledger(workflow, forced)
    states, left = ledger.survey()
    log.info("Workflow folder: %s", folder)
    is_sent = (read_record(folder, "workflow") or {}).get("tracked")
    if not left and is_sent and all(entry.record["tracked"] for entry in ledger.done.values()):
        _copy_reports(ledger)
        return summary(ledger, states, {})

    check_reachable(uri)
    with contextlib.ExitStack() as held:
        if left:
            held.enter_context(connection.joined(common.ray.address))
            _check_inputs(left, capacity_at(common.ray.address))
            shared_paths.check_storage(folder.parent)
        held.enter_context(lease.hold(folder))
        parent = ParentRun(uri, "workflow", folder, common.mlflow.experiment, common.mlflow.tags)
        with parent.ended_afterwards():
            states, errors = _run_stages(ledger, parent, has_work=bool(left))
        _copy_reports(ledger)
    return summary(ledger, states, errors)


def _check_inputs(left: dict[str, Work], capacity: Capacity) -> None:
    """Refuse a stage that the cluster cannot hold, or whose files some node that might run it cannot see."""
    for name, work in left.items():
        try:
            if work.demand(capacity).in_task:
                for key, path in work.local_inputs().items():
                    shared_paths.check_input(Location(path), key)
        except UsageError as error:
            raise UsageError(f"stage {name}: {error}") from None


def _run_stages(ledger: Ledger, parent: ParentRun, has_work: bool) -> tuple[dict[str, str], dict[str, str]]:
    """Run what is left and send MLflow what it lacks. Return each stage's state, and the failed stages' causes."""
    from pipelines.workflows.stage_runs import StageRuns  # MLflow takes seconds to import

    workflow = ledger.workflow
    runs = StageRuns(workflow.tracking_uri, parent)
    states = dict.fromkeys(ledger.done, "cached")
    errors = {}
    if has_work:
        with connection.connected(workflow.common.ray.address):
            from pipelines.workflows.scheduling import Scheduler  # Ray reads its settings as it is imported

            scheduler = Scheduler(ledger, runs)
            try:
                scheduler.run()
            except BaseException as error:
                parent.end("KILLED" if isinstance(error, KeyboardInterrupt) else "FAILED")
                save_now(map(RunFolder, runs_under(workflow.folder)))
                raise
            states = scheduler.states
            errors = scheduler.errors
    for entry in ledger.done.values():
        if not entry.record["tracked"]:
            runs.end(entry)
    show_best_score(ledger, parent)
    parent.update_record(rounds=ledger.round)
    parent.has_failures = bool(errors)
    return states, errors


def _copy_reports(ledger: Ledger) -> None:
    """Copy each current report to a name that does not change."""
    for name, entry in ledger.done.items():
        if entry.stage.kind != "report":
            continue
        for suffix, file in ((".html", entry.folder / entry.work.marker), (".tex", entry.folder / LATEX)):
            copy = ledger.workflow.folder / f"{name}{suffix}"
            if file.is_file() and (not copy.is_file() or copy.read() != file.read()):
                copy.write(file.read())
