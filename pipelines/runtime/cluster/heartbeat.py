"""What each rank tells the driver every few seconds: how far it is, where its code is, and its warnings."""

import collections
import contextlib
import logging
import os
import sys
import sysconfig
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from pipelines.runtime.cluster.faults import for_the_driver, rank_name

log = logging.getLogger(__name__)

BEAT_SECONDS = 2.0
MOST_WARNINGS = 20  # in one heartbeat; a rank that has more keeps the last
FRAMES_SHOWN = 3
# Where a rank waits for the others. DDP exchanges the gradients within the backward pass.
COLLECTIVES = ("torch/distributed/", "torch/nn/parallel/", "torch/autograd/graph.py", "couplformer/training/world.py")
PLUMBING = ("torch/nn/modules/module.py", "torch/utils/_contextlib.py")


@dataclass(frozen=True)
class Heartbeat:
    rank: int
    host: str
    pid: int
    beats: int  # grows with every batch
    step: int  # 0 until this call has done one
    place: str
    is_waiting: bool  # for the other ranks
    warnings: tuple[str, ...] = ()
    has_ended: bool = False
    group: Any = None  # the ranks' placement group, by which the driver can end ranks that no longer answer

    def __str__(self) -> str:
        return rank_name(self.rank, self.pid, self.host)


class Collector(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.waiting: collections.deque[str] = collections.deque(maxlen=MOST_WARNINGS)

    def emit(self, record: logging.LogRecord) -> None:
        if record.name.partition(".")[0] != "ray":  # Ray repeats each error, which the driver words by itself
            self.waiting.append(record.getMessage().strip())

    def take(self) -> tuple[str, ...]:
        return tuple(self.waiting.popleft() for _ in range(len(self.waiting)))


@contextlib.contextmanager
def as_rank(rank: int, send: Callable[[Heartbeat], None], group: Any = None) -> Iterator[None]:
    """Send heartbeats about the calling thread until the block ends, and a last one then. Word the block's error."""
    working_thread = threading.get_ident()
    ended = threading.Event()
    earlier_beats, _ = _pulse()  # the process may have worked before

    def keep_sending() -> None:
        has_ended = False
        while True:
            beats, step = _pulse()
            progress = beats, step if beats > earlier_beats else 0, *_whereabouts(working_thread)
            beat = Heartbeat(rank, os.uname().nodename, os.getpid(), *progress, collector.take(), has_ended, group)
            with contextlib.suppress(Exception):  # a heartbeat that is lost must not end training
                send(beat)
            if has_ended:
                return
            has_ended = ended.wait(BEAT_SECONDS)

    with collecting_warnings() as collector:
        thread = threading.Thread(target=keep_sending, daemon=True)
        thread.start()
        try:
            yield
        except (Exception, SystemExit) as error:
            raise for_the_driver(error, rank) from None
        finally:
            ended.set()
            thread.join(5 * BEAT_SECONDS)


@contextlib.contextmanager
def collecting_warnings() -> Iterator[Collector]:
    """Keep this process's warnings for the driver, which shows them."""
    logging.getLogger().addHandler(collector := Collector())
    try:
        with warnings.catch_warnings():
            warnings.showwarning = log_warning
            yield collector
    finally:
        logging.getLogger().removeHandler(collector)


def log_warning(message: Warning | str, category: type[Warning], *place: Any, **more: Any) -> None:
    if not issubclass(category, DeprecationWarning | FutureWarning):  # those are for whoever wrote the code
        log.warning("%s", str(message).strip())


def _pulse() -> tuple[int, int]:
    # Importing it here could deadlock with the working thread, which is importing the same package.
    latest = getattr(sys.modules.get("couplformer.training.pulse"), "latest", None)
    return latest() if latest else (0, 0)


def _whereabouts(thread: int) -> tuple[str, bool]:
    """Name the innermost calls of a thread, and tell whether it is in a collective."""
    calls = [(frame.f_code, line) for frame, line in traceback.walk_stack(sys._current_frames()[thread])]
    standard_library = sysconfig.get_path("stdlib")
    telling = [
        (code, line)
        for code, line in calls
        if "site-packages" in code.co_filename or not code.co_filename.startswith(standard_library)
        if not code.co_filename.endswith(PLUMBING)
    ]
    names = [f"{code.co_name} ({os.path.basename(code.co_filename)}:{line})" for code, line in telling[:FRAMES_SHOWN]]
    return " < ".join(names), any(part in calls[0][0].co_filename for part in COLLECTIVES)
