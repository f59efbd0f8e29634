"""Run a single worker in a child process. It needs no Ray Train, which takes half a minute to start."""

import contextlib
import gc
import importlib
import json
import os
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from multiprocessing.connection import Connection, Pipe
from typing import Any, TypeVar

import cloudpickle
import psutil

from pipelines.runtime.cluster import connection, faults, heartbeat
from pipelines.runtime.cluster.environment import Portable
from pipelines.runtime.cluster.heartbeat import BEAT_SECONDS, Heartbeat
from pipelines.runtime.cluster.watchdog import Watchdog

T = TypeVar("T")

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
    """The process starts at once, and imports `module` while the driver is still busy. It serves until a call fails."""

    def __init__(self, module: str, variables: Mapping[str, str] | None = None) -> None:
        self.module = module
        self.variables = dict(variables or {})
        self._ready: tuple[psutil.Popen, Connection] | None = self._start()

    def call(self, work: Portable[T], device: str, hang_minutes: float | None = None) -> T:
        """Call `work(device)` in the worker, and return its result."""
        self._ready = process, line = self._ready or self._start()
        outcome: Future[T] = Future()
        try:
            with contextlib.suppress(ConnectionError):  # `_heartbeats` says how it died
                line.send((work, device))
            Watchdog(hang_minutes).watch(_heartbeats(process, line, outcome, device))
            return outcome.result()
        except BaseException:
            self.close()  # only a new process is rid of a hang or of a CUDA error
            raise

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
                env=os.environ | self.variables,
                pass_fds=[theirs.fileno()],
            )
        return process, ours


def _heartbeats(process: psutil.Popen, line: Connection, outcome: Future[T], device: str) -> Iterator[list[Heartbeat]]:
    """Yield what the worker sends, until it sends its result. Its error is raised."""
    while True:
        has_ended = process.poll() is not None  # its loader processes may still hold the line open
        if not line.poll(0 if has_ended else BEAT_SECONDS / 2):
            if has_ended:
                raise _loss(process, device)
            yield []
            continue
        try:
            message = line.recv()
        except (EOFError, OSError):
            raise _loss(process, device) from None
        if isinstance(message, Exception):
            raise message
        if not isinstance(message, Heartbeat):
            return outcome.set_result(message)
        yield [message]


def _loss(process: psutil.Popen, device: str) -> faults.WorkerLostError:
    status = int(process.wait())
    how = f"{signal.strsignal(-status)} (signal {-status})" if status < 0 else f"it exited with status {status}"
    if status == -signal.SIGKILL:
        how += f", perhaps for lack of host memory\n{faults.FEWER_IMAGES if device == 'cpu' else faults.FEWER_LOADERS}"
    return faults.WorkerLostError(f"{faults.rank_name(0, process.pid, os.uname().nodename)} was lost: {how}")


def serve(descriptor: int, module: str) -> None:
    """The worker's side: for each piece of work, send heartbeats and then the result or the error."""
    gc.disable()  # the collector would walk over the modules' objects again and again
    importlib.import_module(module)
    gc.freeze()
    gc.enable()
    line = Connection(descriptor)
    calls: queue.SimpleQueue[tuple[Portable[Any], str]] = queue.SimpleQueue()
    sending = threading.Lock()

    def receive() -> None:
        try:
            while True:
                calls.put(line.recv())
        finally:  # the driver has gone
            os._exit(1)

    def send(message: object) -> None:
        with sending:
            line.send_bytes(cloudpickle.dumps(message))

    threading.Thread(target=receive, daemon=True).start()
    while True:
        work, device = calls.get()
        try:
            with heartbeat.as_rank(0, send):
                outcome = work(device)
        except Exception as error:
            outcome = error
        sys.stdout.flush()
        send(outcome)
