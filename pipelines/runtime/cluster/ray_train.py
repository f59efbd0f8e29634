"""Run the workers on Ray Train."""

import logging
import pickle
import tempfile
import time
import uuid
from collections.abc import Callable
from typing import Any

from data_prep.errors import UnreachableError
from pipelines.runtime.cluster import connection
from pipelines.runtime.cluster.capacity import cluster_capacity
from pipelines.runtime.cluster.placement import Placement
from pipelines.runtime.errors import RunFailedError, UsageError, is_users_mistake, no_room_for

log = logging.getLogger(__name__)

REMINDER_SECONDS = 30
LOST_PEER = ("gloo", "nccl", "connection closed", "connection reset", "connection refused")


class WorkerLostError(RunFailedError):
    """A worker, its node or the storage went away. Trying again may well succeed."""


def on_workers(work: Callable[..., dict[str, Any]], placement: Placement, wait_minutes: float) -> dict[str, Any]:
    """Call `work(device, cpus)` on every rank, and return the first rank's result.

    There is one attempt. Checkpoints and retries are the run folder's business, so Ray Train's own stay off.
    """
    import ray.train
    from ray.train.torch import TorchTrainer

    _wait_for_room(placement, wait_minutes)
    scaling = ray.train.ScalingConfig(
        num_workers=placement.workers,
        use_gpu=placement.gpu,
        resources_per_worker=placement.resources,
        label_selector=placement.label_selector or None,
    )
    # Ray's own retries would start again from `start_step`, and would wait for workers without a limit.
    no_retries = ray.train.FailureConfig(max_failures=0, max_preemption_failures=0, controller_failure_limit=0)
    with tempfile.TemporaryDirectory(prefix="couplformer-", ignore_cleanup_errors=True) as scratch:
        trainer = TorchTrainer(
            _worker_function(work, placement.cpus),
            scaling_config=scaling,
            run_config=ray.train.RunConfig(
                name=f"couplformer-{uuid.uuid4().hex[:8]}", storage_path=scratch, failure_config=no_retries
            ),
        )
        try:
            return trainer.fit().return_value
        except ray.train.TrainingFailedError as error:
            raise _cause(error) from None


def _worker_function(work: Callable[..., dict[str, Any]], cpus: int) -> Callable[[], dict[str, Any]]:
    """Wrap `work` as bytes that only the workers unpack, which spares Ray Train's controller the import of timm."""
    from ray import cloudpickle  # unlike pickle, it takes a task that a script defines

    sealed = cloudpickle.dumps(work)
    environment = connection.carried_environment()

    def run() -> dict[str, Any]:
        from ray.train.torch import get_device

        connection.enter_task(environment)
        return pickle.loads(sealed)(get_device(), cpus)

    return run


def _cause(error: Exception) -> Exception:
    """Choose the failure to report. When one rank fails, the others fail too, by losing their connection to it."""
    from ray.exceptions import RayError
    from ray.train.v2._internal.exceptions import RayTrainError  # a dead worker's error has no public class

    failures = getattr(error, "worker_failures", {}).values()
    raised = [failure for failure in failures if not isinstance(failure, RayError | RayTrainError)]
    for cause in raised:
        if isinstance(cause, UnreachableError):
            return WorkerLostError(str(cause))
        if is_users_mistake(cause) or (isinstance(cause, OSError) and not isinstance(cause, ConnectionError)):
            return cause
    if not all(map(_is_lost_peer, raised)):
        return RunFailedError(str(error))
    if "running low on memory" in str(error):
        return UsageError("a node ran out of memory. Set or lower train.micro_batch_size and repeat the command.")
    return WorkerLostError(f"a worker was lost\n{error}")


def _is_lost_peer(error: BaseException) -> bool:
    """Gloo reports a lost peer as a plain RuntimeError, so only the text tells."""
    return any(sign in str(error).lower() for sign in LOST_PEER)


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
