"""Run the workers on Ray Train."""

import functools
import logging
import re
import tempfile
import time
from collections.abc import Callable
from typing import TypeVar

from pipelines.runtime.cluster import connection, faults, heartbeat
from pipelines.runtime.cluster.capacity import cluster_capacity
from pipelines.runtime.cluster.environment import Portable, start_variables
from pipelines.runtime.cluster.faults import WorkerLostError
from pipelines.runtime.cluster.placement import Placement
from pipelines.runtime.cluster.watchdog import START_MINUTES, Watchdog
from pipelines.runtime.errors import UsageError, last_line, no_room_for

log = logging.getLogger(__name__)

T = TypeVar("T")
REMINDER_SECONDS = 30


def on_workers(
    work: Portable[T],
    placement: Placement,
    wait_minutes: float,
    hang_minutes: float | None = None,
    name: str = "couplformer",
) -> T:
    """Call `work(device)` on every rank, and return the first rank's result. `name` is for Ray's logs.

    There is one attempt. Checkpoints and retries are the run folder's business, so Ray Train's own stay off.
    """
    import ray.train
    from ray.train.torch import TorchConfig, TorchTrainer

    from pipelines.runtime.cluster import file_rendezvous, mailbox

    _wait_for_room(placement, wait_minutes)
    scaling = ray.train.ScalingConfig(
        num_workers=placement.workers,
        use_gpu=placement.gpu,
        resources_per_worker=placement.resources,
        label_selector=placement.label_selector or None,
    )
    # Ray's own retries would start again from `start_step`, and would wait for workers without a limit.
    no_retries = ray.train.FailureConfig(max_failures=0, max_preemption_failures=0, controller_failure_limit=0)
    watchdog = Watchdog(hang_minutes)
    # A collective's own timeout would blame the ranks that wait, so the watchdog must come first.
    timeout = round(60 * (max(hang_minutes or 0, START_MINUTES) + 10))
    with tempfile.TemporaryDirectory(prefix="couplformer-", ignore_cleanup_errors=True) as scratch:
        collectives = TorchConfig(timeout_s=timeout)
        if connection.is_in_private():
            collectives = file_rendezvous.Config(init_method=f"file://{scratch}/rendezvous", timeout_s=timeout)
        config = ray.train.RunConfig(
            name=re.sub(r"[^\w=+-]", "_", name),  # Ray makes folders of this name
            storage_path=scratch,
            failure_config=no_retries,
            worker_runtime_env={"env_vars": start_variables()},
        )
        try:
            with mailbox.watched_by(watchdog) as send:
                function = functools.partial(_on_each_rank, work, send)
                trainer = TorchTrainer(function, torch_config=collectives, scaling_config=scaling, run_config=config)
                return trainer.fit().return_value
        except ray.train.TrainingFailedError as error:
            raise _cause(error, watchdog, placement.gpu) from None


def _on_each_rank(work: Portable[T], send: Callable[[heartbeat.Heartbeat], None]) -> T:
    import ray.train.torch
    import ray.util

    with heartbeat.as_rank(ray.train.get_context().get_world_rank(), send, ray.util.get_current_placement_group()):
        return work(ray.train.torch.get_device())


def _cause(error: Exception, watchdog: Watchdog, on_gpu: bool) -> Exception:
    """Choose the failure to report."""
    from ray.exceptions import RayError
    from ray.train.v2._internal.exceptions import RayTrainError  # a dead worker's error has no public class

    causes: list[Exception] = []
    for rank, failure in getattr(error, "worker_failures", {}).items():
        who = watchdog.latest.get(rank, f"rank {rank}")
        if not isinstance(failure, RayError | RayTrainError):  # the rank has worded it
            causes.append(failure)
        elif "running low on memory" in str(failure):
            remedy = faults.FEWER_LOADERS if on_gpu else faults.FEWER_IMAGES
            causes.append(UsageError(f"the node of {who} ran out of host memory. {remedy}"))
        elif not watchdog.verdict:  # or it was the watchdog that ended this rank
            causes.append(WorkerLostError(f"{who} was lost\n{failure}"))
    if watchdog.verdict:
        causes.append(WorkerLostError(watchdog.verdict))
    if causes:
        return faults.most_telling(causes)
    if isinstance(mistake := faults.diagnose(error, "a worker"), UsageError):
        return mistake
    return WorkerLostError(f"the workers were lost, or could not start: {last_line(error)}\n{error}")


def _wait_for_room(placement: Placement, minutes: float) -> None:
    import ray
    from ray.util.placement_group import placement_group, remove_placement_group

    # A pending group is also what makes an autoscaler act.
    group = placement_group(
        [placement.resources] * placement.workers, bundle_label_selector=[placement.label_selector] * placement.workers
    )
    deadline = time.monotonic() + 60 * minutes
    patience = 3.0
    try:
        while not group.wait(min(patience, max(0.1, deadline - time.monotonic()))):
            if time.monotonic() >= deadline:
                raise no_room_for(placement, minutes)
            up = placement.room_in(cluster_capacity().now)
            free = ray.available_resources()
            free_text = f"{free.get('CPU', 0):g} CPUs and {free.get('GPU', 0):g} GPUs are free"
            log.info("Waiting for %s: the nodes that are up hold %d, and %s", placement, up, free_text)
            patience = REMINDER_SECONDS
    finally:
        remove_placement_group(group)
