"""Run each part in a process of its own. After a faulty kernel a process cannot use its GPU again, or may hang."""

import contextlib
import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, wait
from typing import Any

Job = Callable[[], dict[str, Any]]
OK = "ok"
FAILED = "failed"
OUT_OF_TIME = "out of time"


def run_apart(job: Job, deadline: float) -> dict[str, Any]:
    """Return the job's result with its `status`. `deadline` is a time of `time.monotonic`."""
    if time.monotonic() >= deadline:
        return {"status": OUT_OF_TIME}
    with _started(job) as answer:
        if not answer.poll(max(0, deadline - time.monotonic())):
            return {"status": OUT_OF_TIME}
        try:
            return answer.recv()
        except EOFError:
            return {"status": FAILED, "error": "its process died"}


def run_side_by_side(jobs: list[Job], at_once: int, deadline: float) -> None:
    """Run jobs for their side effects, until all have ended or the deadline has come."""
    waiting = list(jobs)
    running: list[Any] = []
    with contextlib.ExitStack() as processes:
        while (waiting or running) and time.monotonic() < deadline:
            if waiting and len(running) < at_once:
                running.append(processes.enter_context(_started(waiting.pop(0))))
            else:
                ended = wait(running, max(0, deadline - time.monotonic()))
                running = [answer for answer in running if answer not in ended]


@contextlib.contextmanager
def _started(job: Job) -> Iterator[Connection]:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([f"{__package__}.schedule"])  # import torch once, not once per job
    answer, sender = context.Pipe(duplex=False)
    process = context.Process(target=_answer, args=(job, sender))
    process.start()
    sender.close()
    try:
        yield answer
    finally:
        process.kill()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # type: ignore[arg-type]
        process.join()


def _answer(job: Job, sender: Connection) -> None:
    os.setsid()  # so that the compilers that it starts can be ended with it
    os.dup2(2, 1)  # standard output is for the report alone
    try:
        result = {"status": OK} | job()
    except Exception as error:
        result = {"status": FAILED, "error": f"{type(error).__name__}: {' '.join(str(error).split())[-500:]}"}
    sender.send(result)
