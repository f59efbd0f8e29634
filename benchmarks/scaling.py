"""A model, and no measurement, of the `imagenet` recipe streaming from S3 to 8, 64 and 1,024 GPUs.

    python benchmarks/scaling.py scratch/

The host's costs are those that feeding.py and object_storage.py have measured and left in that folder. The speeds of
the GPUs, the network and the store are assumptions, which the options change. Every cache is taken to be cold.

Each resource allows some number of images a second. The slowest sets the speed, and the GPUs wait for it.
"""

import argparse
import json
from dataclasses import dataclass, fields
from pathlib import Path

from data_prep.read_ahead import THREADS
from data_prep.reader import FETCH_THREADS
from data_prep.remote_shards import BLOCK
from pipelines.runtime.training.feeding import READING_PROCESSES

TRAINING_IMAGES = 1_281_167
SCORED_IMAGES = 50_000
GPUS_PER_NODE = 8


@dataclass(frozen=True)
class Assumed:
    gpu_images: float = 4400  # a second, for one GPU that never waits
    cores_per_gpu: float = 12
    store_requests: float = 5500  # a second, for one prefix
    request_seconds: float = 0.03
    connection_bytes: float = 85e6  # a second, as are the next two
    node_bytes: float = 12.5e9
    disk_bytes: float = 8e9  # written to a node's cache


def limits(gpus: int, on_device: bool, in_blocks: bool, costs: dict[str, float], assumed: Assumed) -> dict[str, float]:
    """Return the images a second that each resource allows, for the whole cluster."""
    nodes = gpus / GPUS_PER_NODE
    processes = min(READING_PROCESSES, assumed.cores_per_gpu - 1) if on_device else assumed.cores_per_gpu - 1
    loading = costs["device_us" if on_device else "loader_us"] / 1e6
    # Every loader process works out each epoch's whole order, however few of its steps it makes.
    loading += costs["order_seconds"] * gpus * processes / TRAINING_IMAGES
    requests, size = traffic(in_blocks, costs)
    connections = THREADS if in_blocks else FETCH_THREADS * processes
    request_seconds = assumed.request_seconds + (BLOCK if in_blocks else size) / assumed.connection_bytes
    allowed = {
        "loader processes": gpus * processes / loading,
        "cores": gpus * assumed.cores_per_gpu / core_seconds(gpus, on_device, costs, processes),
        "S3's request rate": assumed.store_requests / requests,
        "connections": gpus * connections / request_seconds / requests,
        "the network": nodes * assumed.node_bytes / size,
    }
    if in_blocks:
        allowed["the cache's disk"] = nodes * assumed.disk_bytes / size
        allowed["planning the next epoch"] = TRAINING_IMAGES / costs["order_seconds"]
    return allowed


def traffic(in_blocks: bool, costs: dict[str, float]) -> tuple[float, float]:
    """Return the requests and the bytes for one image."""
    return (costs["requests_per_sample"], costs["bytes_per_sample"]) if in_blocks else (1, costs["file_bytes"])


def core_seconds(gpus: int, on_device: bool, costs: dict[str, float], processes: float) -> float:
    """Return the host's time to feed one image. Fetching by sample is taken to cost what fetching by block does."""
    preparing = costs["device_us"] + costs["launching_us"] if on_device else costs["loader_us"]
    fetching = costs["cpu_us"] - costs["local_cpu_us"]
    return (preparing + fetching) / 1e6 + costs["order_seconds"] * gpus * (processes + 1) / TRAINING_IMAGES


def row(gpus: int, on_device: bool, in_blocks: bool, costs: dict[str, float], assumed: Assumed) -> list[str]:
    allowed = limits(gpus, on_device, in_blocks, costs, assumed)
    tightest = min(allowed, key=allowed.__getitem__)
    demand = gpus * assumed.gpu_images
    speed = min(demand, allowed[tightest])
    requests, size = traffic(in_blocks, costs)
    scoring_seconds = SCORED_IMAGES * costs["evaluation_us"] / 1e6 / (gpus * (assumed.cores_per_gpu - 1))
    return [
        f"{gpus:,}",
        "device" if on_device else "loader",
        "blocks" if in_blocks else "samples",
        f"{speed:,.0f}",
        f"{speed * requests:,.0f}",
        f"{speed * size / 1e9:,.1f}",
        f"{assumed.cores_per_gpu * speed / allowed['cores']:.1f}",
        f"{1 - speed / demand:.0%}",
        f"{tightest}, at {allowed[tightest] / demand:.2g}x",
        f"{TRAINING_IMAGES / speed:.3g} + {scoring_seconds:.2g}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scratch", type=Path, help="the folder with feeding.json and object_storage.json")
    for field in fields(Assumed):
        parser.add_argument(f"--{field.name.replace('_', '-')}", type=float, default=field.default, help="%(default)g")
    options = vars(parser.parse_args())
    scratch = options.pop("scratch")
    costs: dict[str, float] = {}
    for script in ("feeding", "object_storage"):
        if not (file := scratch / f"{script}.json").is_file():
            parser.error(f"{file} is missing; run benchmarks/{script}.py first")
        costs |= json.loads(file.read_text())

    headings = ["GPUs", "decoded by", "read in", "images/s", "requests/s", "GB/s", "cores a GPU", "waiting"]
    headings += ["gives out first", "epoch + scoring, s"]
    print(f"| {' | '.join(headings)} |\n{'|---' * len(headings)}|")
    for gpus in (8, 64, 1024):
        for on_device, in_blocks in ((False, False), (False, True), (True, True)):
            print(f"| {' | '.join(row(gpus, on_device, in_blocks, costs, Assumed(**options)))} |")


if __name__ == "__main__":
    main()
