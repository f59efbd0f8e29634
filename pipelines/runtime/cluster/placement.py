"""How many workers a run gets, and with what."""

from dataclasses import dataclass

from pipelines.runtime.cluster import cards
from pipelines.runtime.cluster.capacity import Capacity, NodeGroup
from pipelines.runtime.config.recipe import RaySettings
from pipelines.runtime.console.output import counted
from pipelines.runtime.errors import UsageError

CPU_WORKERS_PER_NODE = 8
SMALLEST_USEFUL_SLICE = 16  # of a batch; on fewer images, batch norm's statistics are mostly noise


@dataclass(frozen=True)
class Placement:
    workers: int
    cpus: int  # each
    gpu: bool
    avoided_cards: tuple[str, ...] = ()

    def __str__(self) -> str:
        each = f"{'1 GPU and ' if self.gpu else ''}{counted(self.cpus, 'CPU core')}"
        return f"{self.workers} workers with {each} each" if self.workers > 1 else f"1 worker with {each}"

    @property
    def device(self) -> str:
        return "cuda" if self.gpu else "cpu"

    @property
    def resources(self) -> dict[str, float]:
        """What each worker asks Ray for."""
        return {"CPU": self.cpus, "GPU": 1} if self.gpu else {"CPU": self.cpus}

    @property
    def label_selector(self) -> dict[str, str]:
        """Which nodes a worker may be on."""
        return cards.avoiding(self.avoided_cards)

    def room_in(self, nodes: list[NodeGroup]) -> int:
        """Count how many such workers the nodes can hold."""
        per_node = (min(node.cpus // self.cpus, node.gpus) if self.gpu else node.cpus // self.cpus for node in nodes)
        return sum(fits * node.count for fits, node in zip(per_node, nodes, strict=True))


def place(settings: RaySettings, batch_size: int, capacity: Capacity, least_per_gpu: int = 1) -> Placement:
    """Choose the workers: by default all GPUs, else all cores. Refuse what the cluster can never hold."""
    has_gpus = any(node.gpus and node.count for node in capacity.at_most)
    gpu = has_gpus if settings.gpu == "auto" else settings.gpu
    if gpu and not has_gpus:
        raise UsageError("ray.gpu=true, but the cluster has no GPU that PyTorch can use, and cannot add one")
    usable = [node for node in capacity.at_most if node.cpus and node.count and (node.gpus or not gpu)]
    if not usable:
        raise UsageError("the cluster has no node with CPU cores to run a worker on")
    # With none of them up yet, plan for one node, which the autoscaler then starts.
    nodes = [node for node in capacity.now if node.cpus and (node.gpus or not gpu)]
    nodes = nodes or [NodeGroup(usable[0].cpus, usable[0].gpus, 1)]

    most = (batch_size + 1) // 2  # a worker takes at least one pair
    useful = min(most, max(1, batch_size // least_per_gpu)) if gpu else most
    workers = settings.workers or min(useful, _default_workers(nodes, gpu, settings.cpus_per_worker, batch_size))
    cpus = settings.cpus_per_worker or _default_cpus(nodes, usable, gpu, workers)
    avoided = {node.unsupported_card for node in (*capacity.now, *capacity.at_most) if gpu and node.unsupported_card}
    placement = Placement(workers, cpus, gpu, tuple(sorted(avoided)))
    if (room := placement.room_in(capacity.at_most)) < workers:
        raise UsageError(f"the recipe asks for {placement}, but the cluster can hold at most {room}; lower ray.workers")
    if workers > most:
        raise UsageError(f"train.batch_size={batch_size} cannot give two images each to {workers} workers")
    return placement


def _default_workers(nodes: list[NodeGroup], gpu: bool, cpus: int | None, batch_size: int) -> int:
    if gpu or cpus:
        return max(1, Placement(1, cpus or 1, gpu).room_in(nodes))
    count = sum(node.count for node in nodes)
    cores = min(node.cpus for node in nodes)
    limit = max(1, min(CPU_WORKERS_PER_NODE, batch_size // SMALLEST_USEFUL_SLICE // count))
    return count * max(workers for workers in range(1, limit + 1) if cores % workers == 0)


def _default_cpus(nodes: list[NodeGroup], usable: list[NodeGroup], gpu: bool, workers: int) -> int:
    if gpu:
        return max(1, min(node.cpus // node.gpus for node in usable))
    choices = range(1, max(node.cpus for node in nodes) + 1)
    return max((cpus for cpus in choices if Placement(workers, cpus, False).room_in(nodes) >= workers), default=1)
