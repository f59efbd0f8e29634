"""Stopping weak trials early, by Tune's ASHA."""

from types import SimpleNamespace
from typing import Any

from ray.tune.schedulers import ASHAScheduler, FIFOScheduler, TrialScheduler

from data_prep.files import Location
from pipelines.runtime.config.metrics import best_mode
from pipelines.runtime.storage import journal
from pipelines.runtime.storage.run_folder import RunFolder
from pipelines.sweeping.definition import Asha

MOST_EPOCHS = 10**6  # ASHA wants a last epoch, but each trial ends by its own schedule


class GentleAsha(FIFOScheduler):
    """Asks a losing trial to end at its next report. Killed, it would leave no model and leak its workers."""

    def __init__(self, settings: Asha, folder: Location, names: list[str]) -> None:
        """The scores that the trials in `names` have reported before count as if this process had seen them."""
        super().__init__()
        self.folder = folder
        self.known: set[str] = set()
        self.rungs = ASHAScheduler(
            time_attr="epoch",
            metric=settings.metric,
            mode=best_mode(settings.metric, settings.mode),
            max_t=MOST_EPOCHS,
            grace_period=settings.grace_epochs,
            reduction_factor=settings.reduction_factor,
        )
        self._replay(names, settings.metric)

    def on_trial_result(self, controller: Any, trial: Any, result: dict[str, Any]) -> str:
        name = trial.config["trial"]
        request = RunFolder(self.folder / name).stop_request
        if not request.is_file() and self._loses(name, result):
            request.write(b"")
        return TrialScheduler.CONTINUE

    def _loses(self, name: str, metrics: dict[str, Any]) -> bool:
        """Enter a report at its rung, and tell whether the trial should stop."""
        trial = SimpleNamespace(trial_id=name)  # Tune's own ids change with every command
        if name not in self.known:
            self.known.add(name)
            self.rungs.on_trial_add(None, trial)
        return self.rungs.on_trial_result(None, trial, metrics) == TrialScheduler.STOP

    def _replay(self, names: list[str], metric: str) -> None:
        """Fill the rungs from the trials' journals, in the order in which the scores were reported."""
        reports = {}
        for name in names:
            reports[name] = [one for one in journal.entries_after(self.folder / name, 0) if metric in one["metrics"]]
        in_order = sorted(((name, one) for name in names for one in reports[name]), key=lambda pair: pair[1]["time"])
        stopped = set()
        for name, entry in in_order:
            if name in stopped or not self._loses(name, entry["metrics"]):
                continue
            run = RunFolder(self.folder / name)
            if entry is reports[name][-1] and run.result() is None:  # the last command ended before it could decide
                run.stop_request.write(b"")
            if run.stop_request.is_file():
                stopped.add(name)
