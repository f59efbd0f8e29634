"""A Ray cluster of two one-core nodes, and an MLflow server, on loopback."""

import contextlib
import subprocess
import sys

import psutil
from making import BIN, ROOT
from servers import can_unshare, free_port, kill_family, ray_environment, running, wait_until, with_tmpfs

# Ray's loopback-only mode refuses a second node. Lifting that for this one process keeps all the others on loopback.
JOIN = """
from ray._private import ray_constants, services
from ray.scripts.scripts import main
ray_constants.ENABLE_RAY_CLUSTER = True
services.node_ip_address_from_perspective = lambda address=None: "127.0.0.1"
main()
"""


class TrackingServer:
    def __init__(self, folder):
        self.folder, self.port, self.stack = folder, free_port(), contextlib.ExitStack()
        self.uri = f"http://127.0.0.1:{self.port}"

    def start(self):
        command = [BIN / "mlflow", "server", "--port", self.port, "--workers", "1"]
        command += ["--backend-store-uri", f"sqlite:///{self.folder}/server.db"]
        environment = ray_environment(self.folder / "home") | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
        self.stack.enter_context(running(command, self.port, cwd=self.folder, env=environment))

    def stop(self):
        self.stack.close()


class Cluster:
    """Where the system allows, the second node cannot see the head's `private` folder."""

    def __init__(self, folder, variables):
        self.folder, self.private, self.port, self.dashboard = folder, folder / "private", free_port(), free_port()
        self.private.mkdir()
        (self.private / "pipelines").symlink_to(ROOT / "pipelines")
        (self.private / "paced.py").symlink_to(ROOT / "tests/support/paced.py")
        self.environment = ray_environment(folder / "home") | {"PACE": str(folder / "pace")}
        # A dead node is noticed in ten seconds, and not in a minute.
        self.environment |= {"RAY_health_check_period_ms": "1000", "RAY_health_check_failure_threshold": "10"}
        # Only the head and the commands know the stores; the second node has to be told.
        self.for_node = self.environment | {"AWS_ENDPOINT_URL": "http://127.0.0.1:1"}
        self.environment |= variables | {"RAY_API_SERVER_ADDRESS": f"http://127.0.0.1:{self.dashboard}"}
        self.is_isolated, self.processes = can_unshare("-rm"), []

    def start(self, *options):
        ports = [f"--port={self.port}", f"--dashboard-port={self.dashboard}", f"--ray-client-server-port={free_port()}"]
        head = [BIN / "ray", "start", "--head", "--disable-usage-stats", *ports, *options]
        self._start(head, self.private, self.environment)
        self.add_node()

    def add_node(self):
        command = [
            sys.executable,
            "-c",
            JOIN,
            "start",
            f"--address=127.0.0.1:{self.port}",
            "--node-ip-address=127.0.0.2",
        ]
        hidden = with_tmpfs(self.private, "1m") if self.is_isolated else []
        self.node = self._start([*hidden, *command], self.folder, self.for_node)

    def _start(self, command, folder, environment):
        command += ["--block", "--num-cpus=1", "--num-gpus=0", "--object-store-memory=100000000"]
        command += ["--min-worker-port=0", "--max-worker-port=0", f"--dashboard-agent-listen-port={free_port()}"]
        log = self.folder / f"node-{len(self.processes)}.log"
        with open(log, "w") as output:
            process = psutil.Popen(list(map(str, command)), cwd=folder, env=environment, stdout=output, stderr=output)
        self.processes.append(process)
        wait_until(lambda: "Ray runtime started" in log.read_text() or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        return process

    def stop(self):
        for process in reversed(self.processes):
            kill_family(process)

    def training_workers(self):
        """Those on the second node."""
        found = []
        for process in self.node.children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if "RayTrainWorker" in " ".join(process.cmdline()):
                    found.append(process)
        return found

    def command(self, log, *words):
        """`couplformer ...` in a shell on the head."""
        environment = self.environment | {"RAY_ADDRESS": f"127.0.0.1:{self.port}"}
        with open(log, "w") as output:
            # A background shell hands down an ignored SIGINT, which a terminal would not.
            words = ["env", "--default-signal=INT", BIN / "couplformer", *words]
            process = psutil.Popen(
                list(map(str, words)), cwd=self.private, env=environment, stdout=output, stderr=output
            )
        self.processes.append(process)
        return process

    def job(self, *words):
        """`ray job ...`"""
        command = [BIN / "ray", "job", *map(str, words)]
        return subprocess.run(command, env=self.environment, capture_output=True, text=True, timeout=900)
