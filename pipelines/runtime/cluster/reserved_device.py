"""Work that wants a GPU, asked for by a process that holds none."""

import pickle
from collections.abc import Callable
from typing import TypeVar

import torch

from couplformer.hardware import choose_device
from pipelines.runtime.cluster import connection
from pipelines.runtime.cluster.capacity import cluster_capacity
from pipelines.runtime.cluster.placement import place
from pipelines.runtime.config.recipe import RaySettings
from pipelines.runtime.errors import no_room_for

T = TypeVar("T")


def on_a_device(work: Callable[[torch.device], T], settings: RaySettings) -> T:
    """Call `work` with a GPU if the settings allow one. On a cluster it is reserved, since another job may have any."""
    if connection.is_private(settings.address):
        return work(choose_device("auto" if settings.gpu else "cpu"))
    if settings.gpu and connection.is_connected() and any(n.gpus and n.count for n in cluster_capacity().at_most):
        return _in_a_task(work, settings)
    return work(torch.device("cpu"))


def _in_a_task(work: Callable[[torch.device], T], settings: RaySettings) -> T:
    import ray
    from ray import cloudpickle
    from ray.util.placement_group import placement_group, remove_placement_group
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

    placement = place(settings.model_copy(update={"workers": 1}), 2, cluster_capacity())
    group = placement_group([placement.resources], bundle_label_selector=[placement.label_selector])
    try:
        if not group.wait(max(1, 60 * settings.wait_minutes)):
            raise no_room_for(placement, settings.wait_minutes)
        where = PlacementGroupSchedulingStrategy(group)
        task = ray.remote(num_cpus=placement.cpus, num_gpus=1, max_retries=0, scheduling_strategy=where)(_call)
        return ray.get(task.remote(cloudpickle.dumps(work), connection.carried_environment()))
    finally:
        remove_placement_group(group)


def _call(sealed: bytes, environment: dict[str, str]) -> object:
    connection.enter_task(environment)
    return pickle.loads(sealed)(choose_device("auto"))  # Ray shows this process only the reserved GPU
