"""Progress on standard error: a bar on a terminal, and plain lines in a log."""

import contextlib
import logging
import sys
import time
from collections.abc import Callable, Iterator
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from pipelines.runtime.journal import Entry

log = logging.getLogger(__name__)

LINE_SECONDS = 10

Update = Callable[[int, str], None]


@contextlib.contextmanager
def progress(total: int) -> Iterator[Update]:
    """Yields a function that takes the amount done and a line of text."""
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


class TrainingProgress:
    def __init__(self, update: Update, total_steps: int, batch_size: int) -> None:
        self.update, self.total_steps, self.batch_size = update, total_steps, batch_size
        self.score = ""

    def show(self, entry: Entry) -> None:
        step, metrics = entry["step"], entry["metrics"]
        speed = metrics["images_per_second"]
        if "top1" in metrics:
            self.score = f"  top-1 {metrics['top1']:.2f}%  macro-F1 {metrics['macro_f1']:.3f}"
        elif "box_ap" in metrics:
            self.score = f"  box AP {metrics['box_ap']:.3f}"
        left = time_left((self.total_steps - step) * self.batch_size, speed)
        digits = 0 if speed > 20 else 1 if speed > 1 else 3
        where = f"epoch {metrics['epoch']:.1f}  step {step}/{self.total_steps}"
        self.update(
            step,
            f"{where}  loss {metrics['loss']:.4f}{self.score}  {speed:.{digits}f} images/s  {left}",
        )
