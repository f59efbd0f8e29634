"""The MLflow run of a sweep or a workflow, which others nest under; and true statuses after a process was killed."""

import contextlib
import logging
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from data_prep.errors import DataError
from data_prep.files import Location
from pipelines.runtime import lease, tracking_store
from pipelines.runtime.errors import UsageError, brief
from pipelines.runtime.records import KINDS, read_record

if TYPE_CHECKING:
    from mlflow import MlflowClient

log = logging.getLogger(__name__)

PARENT_TAG = "mlflow.parentRunId"


class ParentRun:
    def __init__(self, uri: str, kind: str, folder: Location, experiment: str, tags: dict[str, str]) -> None:
        record = read_record(folder, kind) or {"format_version": KINDS[kind]}
        self.client, self.kind, self.file = tracking_store.open_client(uri), kind, folder / f"{kind}.json"
        self.has_missed_something = False
        self.experiment = tracking_store.experiment_id(self.client, experiment, folder.parent)
        self.run_id = tracking_store.reattach(self.client, record.get("mlflow_run_id"), self.experiment, folder.name)
        self.file.write_json(record | {"mlflow_run_id": self.run_id, "tracked": False})
        for key, value in (tags | {f"{kind}_folder": folder.uri}).items():
            self.client.set_tag(self.run_id, key, value)
        self.end("KILLED")  # whatever is still marked as running under it belonged to a process that is gone
        self.client.update_run(self.run_id, status="RUNNING")
        correct_statuses(self.client, folder.parent)

    def end(self, status: str) -> None:
        with self.if_mlflow_answers():
            _end(self.client, self.experiment, self.run_id, status)
        if status == "FINISHED" and not self.has_missed_something:
            self.update_record(tracked=True)

    def update_record(self, **facts: Any) -> None:
        self.file.write_json(self.file.read_json() | facts)

    @contextlib.contextmanager
    def if_mlflow_answers(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.has_missed_something = True
            log.warning("MLflow did not get all of the %s (%s); repeat the command to send it", self.kind, brief(error))


def correct_statuses(client: "MlflowClient", storage: Location) -> None:
    """Mark as killed the storage's runs that MLflow shows as running although no process has them."""
    try:
        experiments = [experiment.experiment_id for experiment in client.search_experiments()]
        for run in client.search_runs(experiments, "attributes.status = 'RUNNING'"):
            # It may have ended properly since the search.
            if _is_abandoned(run, storage) and client.get_run(run.info.run_id).info.status == "RUNNING":
                _end(client, run.info.experiment_id, run.info.run_id, _finished_or(run, "KILLED"))
    except Exception as error:  # this tidying must not stop the command that does it
        log.debug("Statuses were not checked: %s", brief(error))


def _is_abandoned(run: Any, storage: Location) -> bool:
    for kind in KINDS:
        if (place := run.data.tags.get(f"{kind}_folder", "")).startswith(f"{storage}/"):
            with contextlib.suppress(UsageError, DataError, OSError):
                # Another machine that shares the server may use the same path for a run of its own.
                is_ours = (read_record(Location(place), kind) or {}).get("mlflow_run_id") == run.info.run_id
                return is_ours and lease.holder(Location(place)) is None
    return False


def _end(client: "MlflowClient", experiment: str, run_id: str, status: str) -> None:
    """A child whose process was killed could not set its own status."""
    client.set_terminated(run_id, status)
    for child in client.search_runs([experiment], f"tags.{PARENT_TAG} = '{run_id}' and attributes.status = 'RUNNING'"):
        _end(client, experiment, child.info.run_id, _finished_or(child, "KILLED" if status == "KILLED" else "FAILED"))


def _finished_or(run: Any, status: str) -> str:
    """A run may have finished while the server was down."""
    place = run.data.tags.get("run_folder")
    return "FINISHED" if place and (Location(place) / "result.json").is_file() else status
