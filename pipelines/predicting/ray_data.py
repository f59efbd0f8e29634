"""Parts on Ray Data. What is done is a matter of the output folder, so Ray's own retries stay off."""

import json
import logging
import os
import pickle
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import ray
import torch
from ray import cloudpickle

from pipelines.predicting.worker import PartWorker, PredictionJob
from pipelines.runtime.cluster import connection
from pipelines.runtime.cluster.capacity import cluster_capacity
from pipelines.runtime.cluster.faults import WorkerLostError, passing_fault
from pipelines.runtime.cluster.heartbeat import collecting_warnings
from pipelines.runtime.cluster.placement import Placement
from pipelines.runtime.errors import RunFailedError, describe, is_users_mistake, last_line

log = logging.getLogger(__name__)


def predict_parts(job: PredictionJob, placement: Placement, max_failures: int, on_done: Callable[[int], None]) -> None:
    """Answer for the parts that are left. Only losses with no finished part between them add up to a failure."""
    os.environ.setdefault("RAY_DATA_USAGE_DISABLED", "1")  # or it would query Prometheus for Ray's usage report
    sealed = ray.put(cloudpickle.dumps(job))
    failures = 0
    at_first = placement.workers
    left = job.folder.parts_left()
    while left:
        try:
            needed = replace(placement, workers=min(placement.workers, len(left)))
            return _attempt(sealed, list(left), needed, at_first, on_done)
        except WorkerLostError as error:
            before = len(left)
            left = job.folder.parts_left()
            failures = 1 if len(left) < before else failures + 1
            if failures > max_failures:
                raise RunFailedError(f"{error}. The same command continues with the parts that are left.") from None
            log.warning("%s; starting again (%d of %d)", error, failures, max_failures)
            at_first = max(1, placement.room_in(cluster_capacity().now))  # a lost node may never come back


def _attempt(
    sealed: ray.ObjectRef, parts: list[int], placement: Placement, at_first: int, on_done: Callable[[int], None]
) -> None:
    import ray.data
    from ray.data.exceptions import ExecutionTimeoutError

    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = False
    context.print_on_execution_start = False
    pool = ray.data.ActorPoolStrategy(
        min_size=1,
        initial_size=min(at_first, placement.workers),
        max_size=placement.workers,
        max_tasks_in_flight_per_actor=1,  # a part takes long enough, and none should wait behind a slow one
    )
    # Ray 2.64 drops `max_restarts`. Without it, the part of a lost node would wait for that node to be replaced.
    warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")
    # Only the parts' numbers pass through Ray. Each worker reads its own images and writes its own answers.
    outcomes = ray.data.from_items([{"part": part} for part in parts], override_num_blocks=len(parts)).map_batches(
        _Actor,
        fn_constructor_args=([sealed], connection.carried_environment(), placement),
        batch_size=1,
        compute=pool,
        num_cpus=placement.cpus,
        num_gpus=int(placement.gpu),
        label_selector=placement.label_selector or None,
        max_restarts=0,
    )
    batches = iter(outcomes.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0))
    warned_of: set[str] = set()
    try:
        for batch in batches:
            for outcome in batch.to_pylist():
                for text in set(json.loads(outcome["warnings"])) - warned_of:
                    warned_of.add(text)
                    log.warning("%s", text)
                if outcome["failure"]:
                    raise pickle.loads(outcome["failure"])
                on_done(outcome["part"])
    except ExecutionTimeoutError:
        minutes = context.execution_no_progress_timeout_s / 60
        raise RunFailedError(
            f"no part was finished in {minutes:g} minutes. If the cluster has room for {placement}, and a part just "
            "takes that long, raise RAY_DATA_EXECUTION_NO_PROGRESS_TIMEOUT_S."
        ) from None
    except ray.exceptions.RayTaskError as error:
        raise RunFailedError(f"a worker failed: {last_line(error)}") from None
    except ray.exceptions.RayError as error:
        raise WorkerLostError(f"a worker was lost ({type(error).__name__})") from None
    finally:
        batches.close()  # it ends the actors, whose cores the next attempt needs


class _Actor:
    def __init__(self, sealed: list[ray.ObjectRef], environment: dict[str, str], placement: Placement) -> None:
        connection.enter_task(environment)
        torch.set_num_threads(placement.cpus)
        self.sealed = sealed[0]
        self.placement = placement
        self.worker: PartWorker | None = None

    def __call__(self, batch: dict[str, Any]) -> dict[str, list[Any]]:
        """Answer for one part. A failure is returned, since Ray Data would bury its message in tracebacks."""
        [part] = batch["part"].tolist()
        failure = b""
        with collecting_warnings() as collector:
            try:
                if self.worker is None:
                    device = torch.device("cuda" if self.placement.gpu else "cpu")
                    self.worker = PartWorker(pickle.loads(ray.get(self.sealed)), device, self.placement.cpus)
                self.worker.predict(part)
            except Exception as error:
                failure = pickle.dumps(_for_the_driver(error))
        return {"part": [part], "failure": [failure], "warnings": [json.dumps(collector.take())]}


def _for_the_driver(error: Exception) -> Exception:
    if fault := passing_fault(error):
        return WorkerLostError(describe(fault).splitlines()[0])
    if is_users_mistake(error) or isinstance(error, OSError):
        return error
    return RunFailedError(f"on {os.uname().nodename}, {describe(error)}")
