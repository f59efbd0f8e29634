"""Parts on Ray Data. What is done is a matter of the output folder, so Ray's own retries stay off."""

import functools
import json
import logging
import os
import pickle
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import ray

from pipelines.runtime.cluster.capacity import cluster_capacity
from pipelines.runtime.cluster.faults import WorkerLostError, for_the_driver
from pipelines.runtime.cluster.heartbeat import collecting_warnings
from pipelines.runtime.cluster.placement import Placement
from pipelines.runtime.cluster.retries import Retries
from pipelines.runtime.cluster.watchdog import WarningsOnce
from pipelines.runtime.errors import RunFailedError, last_line

if TYPE_CHECKING:
    from pipelines.predicting.worker import PartWorker, PredictionJob


def predict_parts(
    job: "PredictionJob", placement: Placement, max_failures: int, on_done: Callable[[int], None]
) -> None:
    """Answer for the parts that are left."""
    # A worker imports this file, and must have its variables before it imports these.
    import torch

    from pipelines.predicting.worker import PartWorker
    from pipelines.runtime.training.worker_setup import for_worker

    os.environ.setdefault("RAY_DATA_USAGE_DISABLED", "1")  # or it would query Prometheus for Ray's usage report
    make_worker = functools.partial(PartWorker, job, torch.device(placement.device), placement.cpus)
    reference = ray.put(for_worker(make_worker, placement.cpus, job.code))
    retries = Retries(max_failures)

    def attempt(_: int) -> None:
        if left := list(job.folder.parts_left()):
            # A lost node may never come back.
            at_first = max(1, placement.room_in(cluster_capacity().now)) if retries.failures else placement.workers
            _attempt(reference, left, replace(placement, workers=min(placement.workers, len(left))), at_first, on_done)

    retries.run(attempt, progress=lambda: -len(job.folder.parts_left()))


def _attempt(
    make_worker: ray.ObjectRef, parts: list[int], placement: Placement, at_first: int, on_done: Callable[[int], None]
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
        fn_constructor_args=([make_worker],),
        batch_size=1,
        compute=pool,
        num_cpus=placement.cpus,
        num_gpus=int(placement.gpu),
        label_selector=placement.label_selector or None,
        max_restarts=0,
    )
    batches = iter(outcomes.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0))
    shown = WarningsOnce()
    try:
        for batch in batches:
            for outcome in batch.to_pylist():
                shown.show("a worker", json.loads(outcome["warnings"]))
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
    def __init__(self, make_worker: list[ray.ObjectRef]) -> None:
        [self.make_worker] = make_worker
        self.worker: PartWorker | None = None

    def __call__(self, batch: dict[str, Any]) -> dict[str, list[Any]]:
        """Answer for one part. A failure is returned, since Ray Data would bury its message in tracebacks."""
        [part] = batch["part"].tolist()
        failure = b""
        with collecting_warnings() as collector:
            try:
                self.worker = self.worker or ray.get(self.make_worker)()
                self.worker.predict(part)
            except Exception as error:
                failure = pickle.dumps(for_the_driver(error))
        return {"part": [part], "failure": [failure], "warnings": [json.dumps(collector.take())]}
