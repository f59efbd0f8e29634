"""The MLflow run of a sweep or a workflow, which others nest under."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

from data_prep.files import Location
from pipelines.runtime.config.keys import as_text
from pipelines.runtime.errors import brief
from pipelines.runtime.storage.records import KINDS, SAFE_DEFAULTS, read_record, record_name
from pipelines.runtime.tracking.client import experiment_id, log_metrics, noted_store, open_client, reattach
from pipelines.runtime.tracking.links import BEST, run_link
from pipelines.runtime.tracking.statuses import PARENT_TAG, correct_statuses, end_with_children

log = logging.getLogger(__name__)


def nested_under(uri: str, run_id: str) -> dict[str, str]:
    """Make the recipe keys that put a training run under a parent."""
    return {"mlflow.uri": uri, f"mlflow.tags.{PARENT_TAG}": run_id}


class ParentRun:
    def __init__(self, uri: str, kind: str, folder: Location, experiment: str, tags: dict[str, str]) -> None:
        record = read_record(folder, kind) or {"format_version": KINDS[kind], SAFE_DEFAULTS: True}
        self.client = open_client(uri)
        self.kind = kind
        self.file = folder / record_name(kind)
        self.has_missed_something = False
        self.has_failures = False  # set by its user: a trial or a stage failed, and the others went on
        self.experiment = experiment_id(self.client, experiment, folder.parent)
        self.run_id = reattach(self.client, record.get("mlflow_run_id"), self.experiment, folder.name)
        self.file.write_json(
            record | {"mlflow_run_id": self.run_id, "mlflow_uri": noted_store(uri, folder), "tracked": False}
        )
        log.info("MLflow run: %s", run_link(uri, self.experiment, self.run_id))
        for key, value in (tags | {f"{kind}_folder": folder.uri}).items():
            self.client.set_tag(self.run_id, key, value)
        self.end("KILLED")  # whatever is still marked as running under it belonged to a process that is gone
        self.client.update_run(self.run_id, status="RUNNING")
        correct_statuses(self.client, folder.parent)

    @contextlib.contextmanager
    def ended_afterwards(self) -> Iterator[None]:
        """End the run when the block ends, with the status that says how it did."""
        try:
            yield
        except KeyboardInterrupt:
            self.end("KILLED")
            raise KeyboardInterrupt("Interrupted. The same command runs what is unfinished.") from None
        except BaseException:
            self.end("FAILED")
            raise
        self.end("FAILED" if self.has_failures else "FINISHED")

    def end(self, status: str) -> None:
        with self.if_mlflow_answers():
            end_with_children(self.client, self.experiment, self.run_id, status)
        if status == "FINISHED" and not self.has_missed_something:
            self.update_record(tracked=True)

    def show_best(self, metric: str, score: float, text: str) -> None:
        """Put the best score of the runs under this one where the list of runs shows it."""
        with self.if_mlflow_answers():
            log_metrics(self.client, self.run_id, {f"{BEST}/{metric}": score})
            self.client.set_tag(self.run_id, BEST, text[:1000])

    def show_settings(self, fixed: dict[str, Any], growing: dict[str, Any]) -> None:
        """Log parameters. MLflow lets none change, so the `growing` ones, which a command may extend, are tags."""
        from mlflow.entities import Param, RunTag

        with self.if_mlflow_answers():
            known = self.client.get_run(self.run_id).data.params
            params = [Param(key, as_text(value)) for key, value in fixed.items() if key not in known]
            tags = [RunTag(key, as_text(value)[:1000]) for key, value in growing.items()]
            self.client.log_batch(self.run_id, params=params, tags=tags)

    def update_record(self, **facts: Any) -> None:
        self.file.write_json(self.file.read_json() | facts)

    @contextlib.contextmanager
    def if_mlflow_answers(self) -> Iterator[None]:
        """Turn a failure in the block into a warning, and leave the work marked as not yet tracked."""
        try:
            yield
        except Exception as error:
            self.has_missed_something = True
            log.warning("MLflow did not get all of the %s (%s); repeat the command to send it", self.kind, brief(error))
