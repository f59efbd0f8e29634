"""Progress on standard error: a bar on a terminal, and plain lines in a log."""

import contextlib
import logging
import sys
import time
from collections.abc import Callable, Iterator
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

log = logging.getLogger(__name__)

LINE_SECONDS = 10

Update = Callable[[int, str], None]


@contextlib.contextmanager
def progress(total: int) -> Iterator[Update]:
    """Show progress. Yield a function that takes the amount done and a line of text."""
    if sys.stderr.isatty():
        columns = BarColumn(bar_width=12), TaskProgressColumn(), TextColumn("{task.description}", markup=False)
        with Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=2) as bar:
            task = bar.add_task("starting", total=total)
            yield lambda done, text: bar.update(task, completed=done, description=text)
        return

    printed_at = -float("inf")

    def print_line(done: int, text: str) -> None:
        nonlocal printed_at
        if done == total or time.monotonic() - printed_at >= LINE_SECONDS:
            printed_at = time.monotonic()
            log.info(text)

    yield print_line


def time_left(remaining: float, per_second: float) -> str:
    return f"{timedelta(seconds=round(remaining / per_second))} left"
