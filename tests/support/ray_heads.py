"""A Ray head that was started in the checkout, as the README starts it."""

import contextlib
import subprocess
import tempfile

from making import BIN, ROOT
from servers import free_port, ray_environment, running, wait_until


@contextlib.contextmanager
def ray_head(folder, variables, gpus=0):
    """Yield a function that submits jobs, which run in `folder`, and the variables of a shell on the head."""
    port, dashboard = free_port(), free_port()
    # A job joins the cluster that last started a node under Ray's temporary folder, so this head has one of its own.
    scratch = tempfile.TemporaryDirectory(prefix="ray-", ignore_cleanup_errors=True)  # short, for the sockets' paths
    environment = ray_environment(folder / "home") | {"RAY_TMPDIR": scratch.name} | variables
    # Jobs without a working directory run where the head started, so give it a checkout with empty storage.
    (folder / "pipelines").symlink_to(ROOT / "pipelines")
    command = [BIN / "ray", "start", "--head", "--block", "--num-cpus=2", f"--num-gpus={gpus}", "--disable-usage-stats"]
    command += [f"--port={port}", f"--dashboard-port={dashboard}", f"--dashboard-agent-listen-port={free_port()}"]
    command += [f"--ray-client-server-port={free_port()}", "--object-store-memory=200000000"]

    def submit(*arguments):
        job = [BIN / "ray", "job", "submit", *map(str, arguments)]
        address = {"RAY_API_SERVER_ADDRESS": f"http://127.0.0.1:{dashboard}"}
        return subprocess.run(job, cwd=ROOT, env=environment | address, capture_output=True, text=True, timeout=400)

    log = folder / "log"
    with scratch, open(log, "w") as output, running(command, dashboard, cwd=folder, env=environment, stdout=output):
        wait_until(lambda: "Ray runtime started" in log.read_text())
        yield submit, environment | {"RAY_ADDRESS": f"127.0.0.1:{port}"}
