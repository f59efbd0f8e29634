"""Stages as Ray tasks. One is handed to Ray once its inputs exist and it fits beside those that are running."""

import logging
import time
from collections import Counter
from dataclasses import dataclass

import ray
from ray import cloudpickle
from ray.util.queue import Queue

from data_prep.errors import DataError
from pipelines.runtime.cluster import connection
from pipelines.runtime.cluster.capacity import NodeGroup, cluster_capacity
from pipelines.runtime.console.output import printable
from pipelines.runtime.errors import NoRoomError, RunFailedError, UsageError, is_users_mistake
from pipelines.runtime.tasks.registry import TASKS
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
        self.ledger, self.runs, self.settings = ledger, runs, ledger.workflow.common.ray
        self.states = dict.fromkeys(ledger.done, "cached")  # of the stages that have ended
        self.errors: dict[str, str] = {}
        self.ready: dict[str, Entry] = {}
        self.running: dict[str, _Task] = {}
        self.losses: Counter[str] = Counter()
        self.crowded_out: set[str] = set()
        self.messages = Queue(actor_options={"num_cpus": 0, "label_selector": connection.on_node()})

    def run(self) -> None:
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
        capacity = cluster_capacity()
        for name, stage in self.ledger.workflow.stages.items():
            if name in self.states or name in self.running:
                continue
            if broken := [need for need in stage.needs if self.states.get(need) in ("failed", "skipped")]:
                self._end(name, "skipped", f"it needs {broken[0]}")
            elif self.ledger.is_ready(stage):
                try:
                    if name not in self.ready:
                        self.ready[name] = self.ledger.entry_of(stage, self.ledger.work_of(stage))
                    if (entry := self.ready[name]).is_cached:
                        self.ledger.done[name] = entry
                        self._end(name, "cached")
                    elif self._fits(
                        demand := entry.work.demand(capacity),
                        capacity.now if name in self.crowded_out else capacity.at_most,
                    ):
                        self._send(entry, demand)
                except Exception as error:
                    if not is_users_mistake(error) and not isinstance(error, OSError):
                        raise
                    self._end(name, "failed", str(error))

    def _fits(self, demand: Demand, nodes: list[NodeGroup]) -> bool:
        """Ray would queue the stage too, but its time limit is not meant for waiting behind its neighbours."""
        if any(demand.disturbs(task.demand) or task.demand.disturbs(demand) for task in self.running.values()):
            return False
        totals = [sum(getattr(node, kind) * node.count for node in nodes) for kind in ("cpus", "gpus")]
        used = [sum(task.demand.totals[kind] for task in self.running.values()) for kind in (0, 1)]
        return all(not (a and b) or a + b <= c for a, b, c in zip(used, demand.totals, totals, strict=True))

    def _send(self, entry: Entry, demand: Demand) -> None:
        entry.update()
        self.runs.start(entry)
        cpus, gpus = demand.totals if demand.in_task else (0, 0)
        nodes = demand.placement.label_selector if demand.in_task else connection.on_node()
        # A process of its own gives each stage's memory back. Ray's own retries would wait without a limit.
        task = ray.remote(num_cpus=cpus, num_gpus=gpus, max_calls=1, max_retries=0, label_selector=nodes)
        context = StageContext(entry.folder, demand, self.runs.uri, self.runs.parent.run_id)
        sealed = cloudpickle.dumps((entry.work, context, list(TASKS.values())))
        handle = task(run_stage).remote(entry.stage.name, sealed, connection.carried_environment(), self.messages)
        self.running[entry.stage.name] = _Task(entry, demand, handle, time.monotonic())

    def _relay(self) -> None:
        for name, level, text in self.messages.get_nowait_batch(self.messages.size()):
            if name in self.running:
                self.running[name].has_started = True
            log.log(level, "[%s] %s", name, text)

    def _mind_the_waiting(self) -> None:
        for name, task in self.running.items():
            others = (other for other in self.running.values() if other is not task)
            task.had_company |= any(other.has_started and other.demand.totals[0] for other in others)
            waited = time.monotonic() - task.sent_at
            if task.has_started or not task.demand.in_task or waited < REMINDER_SECONDS * (task.reminders + 1):
                continue
            task.reminders += 1
            log.info("[%s] Waiting for the cluster to have room for %s", name, task.demand.placement)
            if waited >= 60 * self.settings.wait_minutes:
                ray.cancel(task.handle, force=True)

    def _collect(self, name: str) -> None:
        """A stage that is neither running nor ended afterwards is sent again."""
        task, cause = self.running.pop(name), None
        try:
            value, error = ray.get(task.handle)
        except ray.exceptions.TaskCancelledError:
            limit = f"ray.wait_minutes={self.settings.wait_minutes:g}"
            value, error = None, NoRoomError(f"the cluster had no room for {task.demand.placement} within {limit}")
        except ray.exceptions.RayError as lost:
            value, error = None, RunFailedError(f"its process was lost: {str(lost).strip().splitlines()[-1]}")
            self.losses[name] += 1
            if self.losses[name] <= self.settings.max_failures:
                return log.warning("[%s] Its process was lost; starting again", name)
        if isinstance(error, NoRoomError) and task.had_company and name not in self.crowded_out:
            self.crowded_out.add(name)
            return log.info("[%s] The cluster has not grown, so this stage waits for the others", name)
        try:
            if error:
                raise error
            task.entry.finish(value)
            self.ledger.done[name] = task.entry
        except (UsageError, RunFailedError, DataError, OSError) as failure:
            cause = str(failure)
        self._end(name, "failed" if cause else "done", cause)
        self.runs.end(task.entry, cause)

    def _end(self, name: str, state: str, cause: str | None = None) -> None:
        self.states[name] = state
        if cause:
            self.errors[name] = cause
        progress = f"{len(self.states)}/{len(self.ledger.workflow.stages)}"
        log.info("[%s] %s (%s)%s", name, state, progress, f": {printable(cause.splitlines()[0])}" if cause else "")
