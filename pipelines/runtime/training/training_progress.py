"""A run's progress line."""

import logging

from pipelines.runtime.config.metrics import Shown, metrics_shown
from pipelines.runtime.console.progress import Update, time_left
from pipelines.runtime.storage import journal

log = logging.getLogger(__name__)


class TrainingProgress:
    def __init__(self, update: Update, total_steps: int, batch_size: int) -> None:
        self.update = update
        self.total_steps = total_steps
        self.batch_size = batch_size
        self.score = ""

    def show(self, entry: journal.Entry) -> None:
        for warning in entry.get("warnings", []):
            log.warning("%s", warning)
        step = entry["step"]
        metrics = entry["metrics"]
        speed = metrics["images_per_second"]
        if scores := [one.phrase(metrics[one.name]) for one in metrics_shown(Shown.PROGRESS) if one.name in metrics]:
            self.score = "  " + "  ".join(scores)
        left = time_left((self.total_steps - step) * self.batch_size, speed)
        digits = 0 if speed > 20 else 1 if speed > 1 else 3
        where = f"epoch {metrics['epoch']:.1f}  step {step}/{self.total_steps}"
        self.update(
            step,
            f"{where}  loss {metrics['loss']:.4f}{self.score}  {speed:.{digits}f} images/s  {left}",
        )
