"""Join a Ray cluster, or start a private one that stays on this machine and ends with the command."""

import contextlib
import logging
import os
import secrets
import signal
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from pipelines.runtime.cluster.environment import USERS_HOME, with_variables
from pipelines.runtime.errors import UsageError

log = logging.getLogger(__name__)


def loopback_interface() -> str:
    return "lo" if sys.platform == "linux" else "lo0"  # macOS and the BSDs


# Left alone, Ray reports usage, asks cloud metadata addresses and finds its own address by way of a public one.
LOCAL_ONLY = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled:",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "GLOO_SOCKET_IFNAME": loopback_interface(),
    "NCCL_SOCKET_IFNAME": loopback_interface(),
    # Ray Train would ask another cluster's dashboard, or delay a short run's end by 12 s while it looks for ours.
    # A URL without a host fails before any name is looked up.
    "RAY_API_SERVER_ADDRESS": "http:///no-dashboard",
}
# Nobody reads a private cluster's statistics or streams its logs, and gathering them takes cores from the workers.
IDLE_MONITORS = {
    "REPORTER_UPDATE_INTERVAL_MS": "60000",
    "LOG_NAME_UPDATE_INTERVAL_S": "60",
    "RAY_LOG_MONITOR_MANY_FILES_THRESHOLD": "0",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # nor is its one node ever drained
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "RAY_TRAIN_ENABLE_STATE_TRACKING": "0",
}
STAYING = threading.Lock()
"""Held by a thread that polls Ray. A call that Ray gets while it shuts down would end the process."""


def cluster_address(asked: str | None) -> str | None:
    """Return the address to join, or None for a private cluster.

    A head that merely runs on this machine is not joined: it may be dead, or someone else's.
    """
    address = asked or os.environ.get("RAY_ADDRESS")
    return None if address == "local" else address


def is_private(asked: str | None) -> bool:
    """Tell whether `connected` would start a cluster, whose size is then known beforehand."""
    return not is_connected() and cluster_address(asked) is None


def is_in_private() -> bool:
    """Tell whether this process has started a private cluster, or is part of one."""
    return USERS_HOME in os.environ


def is_connected() -> bool:
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


def local_cpus() -> int:
    """Count the cores that this process may use, within its affinity and a container's quota."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cpus = min(cpus, max(1, int(quota) // int(period)))
    return cpus


@contextlib.contextmanager
def connected(address: str | None) -> Iterator[None]:
    """Join or start a cluster for the length of the block. An existing connection is used as it is."""
    os.environ.setdefault("RAY_ENABLE_AUTO_CONNECT", "0")  # or a thread that outlives an interrupt could start a Ray
    if is_connected():
        yield
        return
    address = cluster_address(address)
    # Ray reads some of these variables as it is imported.
    with (
        with_variables({} if address else LOCAL_ONLY | IDLE_MONITORS),
        tempfile.TemporaryDirectory(prefix="couplformer-") as scratch,
        contextlib.ExitStack() as cleanup,
    ):
        before = set(psutil.Process().children(recursive=True))
        cleanup.callback(_shut_down, before)
        on_sigterm = signal.getsignal(signal.SIGTERM)
        # Ray puts this folder first on workers' import path, where a user's `pipelines/` would shadow ours.
        with contextlib.chdir(scratch):
            if address:
                _join(address)
            else:
                cleanup.enter_context(with_variables(_private_token() | {USERS_HOME: str(Path.home())}))
                _start_private(Path(scratch))
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_sigterm)  # Ray's handler exits without marking the run as stopped
        yield


def joined(address: str | None) -> contextlib.AbstractContextManager[None]:
    """Join an existing cluster, but do not start a private one yet, so that mistakes are refused sooner."""
    return contextlib.nullcontext() if is_private(address) else connected(address)


def on_node(node_id: str | None = None) -> dict[str, str]:
    """Make a label selector for that node, or for this one."""
    import ray

    return {"ray.io/node-id": node_id or ray.get_runtime_context().get_node_id()}


def _join(address: str) -> None:
    import ray

    if "://" in address:
        raise UsageError(f"{address} is not the head's host:port; from outside a cluster, use `ray job submit`")
    _check_listening(address)
    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, ValueError, ray.exceptions.AuthenticationError) as error:
        raise UsageError(f"cannot join the Ray cluster at {address}: {error}") from error


def _check_listening(address: str) -> None:
    """Refuse a dead address at once. Ray would retry it for minutes."""
    from ray._private.utils import read_ray_address

    target = read_ray_address() if address == "auto" else address
    host, _, port = (target or "").rpartition(":")
    if not port.isdigit():
        return
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=5).close()
    except OSError as error:
        raise UsageError(f"no Ray cluster answers at {target} ({error}); ray.address=local starts one here") from error


def _private_token() -> dict[str, str]:
    """Make a token that keeps other users of this machine out, and leaves nothing in the home folder."""
    has_one = "RAY_AUTH_TOKEN" in os.environ or "RAY_AUTH_TOKEN_PATH" in os.environ
    return {} if has_one else {"RAY_AUTH_TOKEN": secrets.token_hex(32)}


def _start_private(scratch: Path) -> None:
    import ray

    log.info("Starting Ray on this machine")
    # Only this file in HOME stops Ray from asking cloud metadata addresses which cloud it is on.
    (scratch / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    gpus, only_those = usable_gpus()
    with with_variables({"HOME": str(scratch)} | only_those):
        ray.init(
            "local",
            num_cpus=local_cpus(),
            num_gpus=gpus,
            include_dashboard=False,
            object_store_memory=256 << 20,  # batches never pass through it
            log_to_driver=False,
            logging_level=logging.ERROR,
        )


def usable_gpus() -> tuple[int | None, dict[str, str]]:
    """Count the GPUs that PyTorch can run on, and make the variable that hides the others. Ray would take them all."""
    if sys.platform == "darwin":  # Ray would count Apple's GPU, and Ray Train would then ask for NCCL
        return 0, {}
    if "torch" not in sys.modules:
        return None, {}
    from couplformer.hardware import usable_gpu_numbers

    numbers = usable_gpu_numbers()
    if len(numbers) in (0, sys.modules["torch"].cuda.device_count()):
        return len(numbers), {}
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = [visible.split(",")[number].strip() if visible else str(number) for number in numbers]
    return len(numbers), {"CUDA_VISIBLE_DEVICES": ",".join(names)}


def _shut_down(not_ours: set[psutil.Process]) -> None:
    import ray

    # Listed first: once their parents have gone, Ray's workers are no longer our descendants.
    started = [child for child in psutil.Process().children(recursive=True) if child not in not_ours]
    with STAYING:
        ray.shutdown()
    end_processes(started)


def end_processes(processes: list[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()
    deadline = time.monotonic() + 5
    while time.monotonic() < deadline and any(map(_is_alive, processes)):
        time.sleep(0.05)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
