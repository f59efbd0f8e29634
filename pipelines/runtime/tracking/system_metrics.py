"""The load on a worker's machine, under the names that MLflow's "System metrics" tab shows.

MLflow's own monitor would measure the driver's machine, and would wait for the tracking server.
"""

import contextlib
import time

import psutil
import torch

SAMPLE_SECONDS = 10
MEGABYTE = 1e6


class SystemMetrics:
    def __init__(self) -> None:
        self.sampled_at = -float("inf")
        psutil.cpu_percent()  # each call measures the time since the last one

    def sample(self) -> dict[str, float]:
        """Measure the machine, or return nothing if the last sample is recent."""
        if time.monotonic() - self.sampled_at < SAMPLE_SECONDS:
            return {}
        self.sampled_at = time.monotonic()
        memory = psutil.virtual_memory()
        measures = {
            "cpu_utilization_percentage": psutil.cpu_percent(),
            "system_memory_usage_megabytes": memory.used / MEGABYTE,
            "system_memory_usage_percentage": 100 * memory.used / memory.total,
        }
        if torch.cuda.is_initialized():
            measures |= _of_the_gpu()
        return {f"system/{name}": value for name, value in measures.items()}


def _of_the_gpu() -> dict[str, float]:
    free, total = torch.cuda.mem_get_info()
    measures = {
        "gpu_0_memory_usage_megabytes": (total - free) / MEGABYTE,
        "gpu_0_memory_usage_percentage": 100 * (total - free) / total,
    }
    with contextlib.suppress(Exception):  # it needs nvidia-ml-py, which has errors of its own for a shared GPU
        measures["gpu_0_utilization_percentage"] = torch.cuda.utilization()
    return measures
