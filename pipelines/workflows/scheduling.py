"""Stages as Ray tasks. One is handed to Ray once its inputs exist and it fits beside those that are running."""

import functools
import logging
import time
from dataclasses import dataclass

import ray
from ray.util.queue import Queue

from data_prep.errors import DataError
from pipelines.runtime.cluster import connection
from pipelines.runtime.cluster.capacity import Capacity, NodeGroup, cluster_capacity
from pipelines.runtime.cluster.faults import WorkerLostError
from pipelines.runtime.cluster.retries import Retries
from pipelines.runtime.console.output import printable
from pipelines.runtime.errors import (
    NoRoomError,
    RunFailedError,
    UsageError,
    describe,
    is_users_mistake,
    last_line,
    no_room_for,
)
from pipelines.runtime.training.worker_setup import for_worker
from pipelines.workflows.definition import Stage
from pipelines.workflows.ledger import Entry, Ledger
from pipelines.workflows.stage_runs import StageRuns
from pipelines.workflows.task import run_stage
from pipelines.workflows.work import Demand, StageContext

log = logging.getLogger(__name__)

POLL_SECONDS = 0.5
REMINDER_SECONDS = 30


@dataclass
class _Task:
    entry: Entry
    demand: Demand
    handle: ray.ObjectRef
    sent_at: float
    reminders: int = 0
    has_started: bool = False
    had_company: bool = False  # of a stage that had its resources


class Scheduler:
    def __init__(self, ledger: Ledger, runs: StageRuns) -> None:
        self.ledger = ledger
        self.runs = runs
        self.settings = ledger.workflow.common.ray
        self.states = dict.fromkeys(ledger.done, "cached")  # of the stages that have ended
        self.errors: dict[str, str] = {}
        self.ready: dict[str, Entry] = {}
        self.running: dict[str, _Task] = {}
        self.retries = {name: Retries(self.settings.max_failures, f"[{name}] ") for name in ledger.workflow.stages}
        self.crowded_out: set[str] = set()
        self.messages = Queue(actor_options={"num_cpus": 0, "label_selector": connection.on_node()})

    def run(self) -> None:
        """Run the stages until each is done, cached, failed or skipped."""
        while True:
            self._advance()
            if not self.running:
                return
            ended: list[ray.ObjectRef] = []
            while not ended:
                ended, _ = ray.wait([task.handle for task in self.running.values()], timeout=POLL_SECONDS)
                self._relay()
                self._mind_the_waiting()
            self._collect(next(name for name, task in self.running.items() if task.handle in ended))

    def _advance(self) -> None:
        """Start the stages that can start now, and skip those that need a failed one."""
        capacity = cluster_capacity()
        for name, stage in self.ledger.workflow.stages.items():
            if name in self.states or name in self.running:
                continue
            if broken := [need for need in stage.needs if self.states.get(need) in ("failed", "skipped")]:
                self._end(name, "skipped", f"it needs {broken[0]}")
            elif self.ledger.is_ready(stage):
                try:
                    self._start_if_it_fits(stage, capacity)
                except Exception as error:
                    if not is_users_mistake(error) and not isinstance(error, OSError):
                        raise
                    self._end(name, "failed", str(error))

    def _start_if_it_fits(self, stage: Stage, capacity: Capacity) -> None:
        if stage.name not in self.ready:
            self.ready[stage.name] = self.ledger.entry_of(stage, self.ledger.work_of(stage))
        entry = self.ready[stage.name]
        if entry.is_cached:
            self.ledger.done[stage.name] = entry
            self._end(stage.name, "cached")
            return
        demand = entry.work.demand(capacity)
        nodes = capacity.now if stage.name in self.crowded_out else capacity.at_most
        if self._fits(demand, nodes):
            self._send(entry, demand)

    def _fits(self, demand: Demand, nodes: list[NodeGroup]) -> bool:
        """Tell whether a stage fits beside those that are running.

        Ray would queue the stage too, but its time limit is not meant for waiting behind its neighbours.
        """
        others = [task.demand for task in self.running.values()]
        if any(demand.disturbs(other) or other.disturbs(demand) for other in others):
            return False

        def has_room(kind: str) -> bool:
            wanted = getattr(demand, kind)
            used = sum(getattr(other, kind) for other in others)
            total = sum(getattr(node, kind) * node.count for node in nodes)
            return not wanted or not used or wanted + used <= total

        return has_room("cpus") and has_room("gpus")

    def _send(self, entry: Entry, demand: Demand) -> None:
        entry.update()
        self.runs.start(entry)
        if demand.in_task:
            needs = {
                "num_cpus": demand.cpus,
                "num_gpus": demand.gpus,
                "label_selector": demand.placement.label_selector,
            }
        else:
            needs = {"num_cpus": 0, "num_gpus": 0, "label_selector": connection.on_node()}
        # A process of its own gives each stage's memory back. Ray's own retries would wait without a limit.
        task = ray.remote(max_calls=1, max_retries=0, **needs)
        context = StageContext(entry.folder, demand, self.runs.uri, self.runs.parent.run_id)
        work = for_worker(functools.partial(entry.work.run, context), demand.placement.cpus, *entry.work.code)
        handle = task(run_stage).remote(entry.stage.name, work, self.messages)
        self.running[entry.stage.name] = _Task(entry, demand, handle, time.monotonic())

    def _relay(self) -> None:
        """Log what the stages have said. A stage's first message shows that it has started."""
        for name, level, text in self.messages.get_nowait_batch(self.messages.size()):
            if name in self.running:
                self.running[name].has_started = True
            log.log(level, "[%s] %s", name, text)

    def _mind_the_waiting(self) -> None:
        """Say which stages still wait for room, and cancel those that have waited too long."""
        for name, task in self.running.items():
            others = (other for other in self.running.values() if other is not task)
            task.had_company |= any(other.has_started and other.demand.cpus > 0 for other in others)
            waited = time.monotonic() - task.sent_at
            if task.has_started or not task.demand.in_task or waited < REMINDER_SECONDS * (task.reminders + 1):
                continue
            task.reminders += 1
            log.info("[%s] Waiting for the cluster to have room for %s", name, task.demand.placement)
            if waited >= 60 * self.settings.wait_minutes:
                ray.cancel(task.handle, force=True)

    def _collect(self, name: str) -> None:
        """Take in an ended task. A stage that is neither running nor ended afterwards is sent again."""
        task = self.running.pop(name)
        value = {}
        try:
            value, error = ray.get(task.handle)
        except ray.exceptions.TaskCancelledError:
            error = no_room_for(task.demand.placement, self.settings.wait_minutes)
        except ray.exceptions.RayError as lost:
            error = WorkerLostError(f"its process was lost: {last_line(lost)}")
        if isinstance(error, WorkerLostError) and self.retries[name].allows_another(error):
            return
        if isinstance(error, NoRoomError) and task.had_company and name not in self.crowded_out:
            self.crowded_out.add(name)
            return log.info("[%s] The cluster has not grown, so this stage waits for the others", name)
        if error is None:
            try:
                task.entry.finish(value)
                self.ledger.done[name] = task.entry
            except (UsageError, RunFailedError, DataError, OSError) as failure:
                error = failure
        cause = describe(error) if error else None
        self._end(name, "failed" if cause else "done", cause)
        self.runs.end(task.entry, cause)

    def _end(self, name: str, state: str, cause: str | None = None) -> None:
        self.states[name] = state
        if cause:
            self.errors[name] = cause
        progress = f"{len(self.states)}/{len(self.ledger.workflow.stages)}"
        log.info("[%s] %s (%s)%s", name, state, progress, f": {printable(cause.splitlines()[0])}" if cause else "")
