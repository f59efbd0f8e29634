"""What a cluster has now, and what its autoscaler may add."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from pipelines.runtime.cluster import cards, connection

UNLIMITED = 1 << 20


@dataclass(frozen=True)
class NodeGroup:
    cpus: int
    gpus: int
    count: int
    unsupported_card: str | None = None  # the kind of its GPUs, if they are left out of `gpus`


@dataclass(frozen=True)
class Capacity:
    now: list[NodeGroup]
    at_most: list[NodeGroup]  # with every node that an autoscaler may add

    @property
    def is_one_node(self) -> bool:
        return sum(group.count for group in self.at_most) == 1


def capacity_at(address: str | None) -> Capacity:
    """Measure the cluster that this process has joined, or the private one that it would start."""
    if not connection.is_private(address):
        return cluster_capacity()
    from couplformer.hardware import usable_gpu_numbers

    this_machine = [NodeGroup(connection.local_cpus(), len(usable_gpu_numbers()), 1)]
    return Capacity(this_machine, this_machine)


def cluster_capacity() -> Capacity:
    import ray
    from ray._private.state import state  # the autoscaler's limits have no public accessor

    nodes = [node for node in ray.nodes() if node["Alive"]]
    now = [_group(node["Resources"], 1) for node in nodes]
    if config := state.get_cluster_config():  # managed platforms report their limits; `ray up` does not
        limits = [_group(dict(kind.resources), kind.max_count) for kind in config.node_group_configs]
        return Capacity(now, limits or now)
    head = next(node["NodeID"] for node in nodes if "node:__internal_head__" in node["Resources"])
    if head == ray.get_runtime_context().get_node_id():
        launched = _launcher_config()
    else:
        launched = ray.get(ray.remote(num_cpus=0, label_selector=connection.on_node(head))(_launcher_config).remote())
    return Capacity(now, launcher_groups(launched) or now)


def launcher_groups(config: Mapping[str, Any]) -> list[NodeGroup]:
    """List the most nodes of each type that a cluster file allows, or nothing if it does not give their resources."""
    most = config.get("max_workers", UNLIMITED)
    groups = []
    for name, kind in config.get("available_node_types", {}).items():
        count = 1 if name == config.get("head_node_type") else min(most, kind.get("max_workers", most))
        groups.append(_group(kind.get("resources") or {}, count))
    return groups if any(group.cpus for group in groups) else []


def _launcher_config() -> dict[str, Any]:
    """Read the cluster file that `ray up` leaves on the head, with each instance type's resources filled in."""
    file = Path.home() / "ray_bootstrap_config.yaml"
    return (yaml.safe_load(file.read_bytes()) or {}) if file.is_file() else {}


def _group(resources: Mapping[str, float], count: int) -> NodeGroup:
    unsupported = cards.unsupported_card(resources)
    gpus = 0 if unsupported else int(resources.get("GPU", 0))
    return NodeGroup(int(resources.get("CPU", 0)), gpus, count if count >= 0 else UNLIMITED, unsupported)
