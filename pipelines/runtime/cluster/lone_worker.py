"""Run a single worker in a child process of the command. It needs no Ray, which takes half a minute to start."""

import contextlib
import gc
import importlib
import json
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from typing import Any

import cloudpickle  # unlike pickle, it takes a task that a script defines
import psutil

from pipelines.runtime.cluster import connection, faults, heartbeat
from pipelines.runtime.cluster.faults import WorkerLostError
from pipelines.runtime.cluster.heartbeat import BEAT_SECONDS, Heartbeat
from pipelines.runtime.cluster.placement import Placement
from pipelines.runtime.cluster.watchdog import Watchdog
from pipelines.runtime.errors import RunFailedError

# A terminal sends these signals to the worker too, but the driver wants a checkpoint first.
PROGRAM = f"""
import json, signal, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)
signal.signal(signal.SIGHUP, signal.SIG_IGN)
sys.path[:] = json.loads(sys.argv[1])
from {__name__} import serve
serve(int(sys.argv[2]), sys.argv[3])
"""
STANDARD_ERROR = 2


class LoneWorker:
    """The process starts at once, and imports `module` while the driver is still busy. Each attempt gets a new one."""

    def __init__(self, placement: Placement, module: str) -> None:
        self.placement = placement
        self.module = module
        self._ready: tuple[psutil.Popen, Connection] | None = self._start()

    def call(self, work: Callable[..., dict[str, Any]], hang_minutes: float | None) -> dict[str, Any]:
        """Call `work(device, cpus)` in the worker, and return its result."""
        self._ready = process, line = self._ready or self._start()
        try:
            with contextlib.suppress(ConnectionError):  # `_outcome` says how it died
                line.send_bytes(cloudpickle.dumps((work, "cuda" if self.placement.gpu else "cpu", self.placement.cpus)))
            return _outcome(process, line, Watchdog(hang_minutes), self.placement.gpu)
        finally:
            self.close()

    def close(self) -> None:
        """End the worker and its loader processes."""
        ready, self._ready = self._ready, None
        if ready is None:
            return
        process, _ = ready
        family = []
        with contextlib.suppress(psutil.Error):
            family = process.children(recursive=True)
        connection.end_processes([process, *family])
        process.wait()

    def _start(self) -> tuple[psutil.Popen, Connection]:
        ours, theirs = Pipe()
        with theirs:
            paths = json.dumps([str(path) for path in sys.path])
            process = psutil.Popen(
                [sys.executable, "-P", "-c", PROGRAM, paths, str(theirs.fileno()), self.module],
                stdin=subprocess.DEVNULL,
                stdout=STANDARD_ERROR,
                env=os.environ | (connection.usable_gpus()[1] if self.placement.gpu else {}),
                pass_fds=[theirs.fileno()],
            )
        return process, ours


def _outcome(process: psutil.Popen, line: Connection, watchdog: Watchdog, on_gpu: bool) -> dict[str, Any]:
    heard_at = time.monotonic()
    while not watchdog.finds_hang():
        has_ended = process.poll() is not None  # its loader processes may still hold the line open
        try:
            message = line.recv() if line.poll(0 if has_ended else BEAT_SECONDS / 2) else None
        except (EOFError, OSError):
            raise _loss(process, on_gpu) from None
        if isinstance(message, Exception):
            raise message
        if isinstance(message, dict):
            return message
        if message is None and has_ended:
            raise _loss(process, on_gpu)
        # A longer gap means that this process was suspended, perhaps with the worker.
        watchdog.hear([message] if message else [], min(time.monotonic() - heard_at, BEAT_SECONDS))
        heard_at = time.monotonic()
    raise WorkerLostError(watchdog.verdict)


def _loss(process: psutil.Popen, on_gpu: bool) -> WorkerLostError:
    status = int(process.wait())
    how = f"{signal.strsignal(-status)} (signal {-status})" if status < 0 else f"it exited with status {status}"
    if status == -signal.SIGKILL:
        how += f", perhaps for lack of host memory\n{faults.FEWER_LOADERS if on_gpu else faults.FEWER_IMAGES}"
    return WorkerLostError(f"{faults.rank_name(0, process.pid, os.uname().nodename)} was lost: {how}")


def serve(descriptor: int, module: str) -> None:
    """The worker's side: take one piece of work, and send heartbeats and then the result or the error."""
    gc.disable()  # the collector would walk over the modules' objects again and again
    importlib.import_module(module)
    gc.freeze()
    gc.enable()
    line = Connection(descriptor)
    try:
        sealed = line.recv_bytes()
    except EOFError:
        return
    threading.Thread(target=_end_with_driver, args=(line,), daemon=True).start()
    sending = threading.Lock()

    def send(message: Heartbeat | Exception | dict[str, Any]) -> None:
        with sending:
            line.send_bytes(cloudpickle.dumps(message))

    warnings.showwarning = lambda *_, **__: None  # the heartbeats carry them to the driver, which shows them
    outcome: Exception | dict[str, Any]
    with heartbeat.beating(0, send):
        try:
            work, device, cpus = pickle.loads(sealed)
            outcome = work(device, cpus)
        except Exception as error:
            outcome = faults.failure_of_rank(error, 0)
        except SystemExit as error:
            outcome = RunFailedError(f"the worker exited: {error!r}")
    sys.stdout.flush()
    send(outcome)


def _end_with_driver(line: Connection) -> None:
    line.poll(None)  # the driver sends nothing more, so this returns once it has gone
    os._exit(1)
