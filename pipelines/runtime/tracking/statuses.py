"""True statuses in MLflow for the runs whose process was killed, and so could not set its own."""

import contextlib
import logging
from typing import TYPE_CHECKING, Any

from data_prep.errors import DataError
from data_prep.files import Location
from pipelines.runtime.errors import UsageError, brief
from pipelines.runtime.storage import lease
from pipelines.runtime.storage.records import KINDS, RESULT, read_record

if TYPE_CHECKING:
    from mlflow import MlflowClient

log = logging.getLogger(__name__)

PARENT_TAG = "mlflow.parentRunId"


def correct_statuses(client: "MlflowClient", storage: Location) -> None:
    """Mark as killed the storage's runs that MLflow shows as running although no process has them."""
    try:
        experiments = [experiment.experiment_id for experiment in client.search_experiments()]
        for run in client.search_runs(experiments, "attributes.status = 'RUNNING'"):
            # It may have ended properly since the search.
            if _is_abandoned(run, storage) and client.get_run(run.info.run_id).info.status == "RUNNING":
                end_with_children(client, run.info.experiment_id, run.info.run_id, _finished_or(run, "KILLED"))
    except Exception as error:  # this tidying must not stop the command that does it
        log.debug("Statuses were not checked: %s", brief(error))


def _is_abandoned(run: Any, storage: Location) -> bool:
    for kind in KINDS:
        if (folder := run.data.tags.get(f"{kind}_folder", "")).startswith(f"{storage}/"):
            with contextlib.suppress(UsageError, DataError, OSError):
                # Another machine that shares the server may use the same path for a run of its own.
                is_ours = (read_record(Location(folder), kind) or {}).get("mlflow_run_id") == run.info.run_id
                return is_ours and lease.holder(Location(folder)) is None
    return False


def end_with_children(client: "MlflowClient", experiment: str, run_id: str, status: str) -> None:
    """End a run, and every run under it that is still marked as running."""
    client.set_terminated(run_id, status)
    unfinished = "KILLED" if status == "KILLED" else "FAILED"
    for child in client.search_runs([experiment], f"tags.{PARENT_TAG} = '{run_id}' and attributes.status = 'RUNNING'"):
        end_with_children(client, experiment, child.info.run_id, _finished_or(child, unfinished))


def _finished_or(run: Any, status: str) -> str:
    """Return `status`, unless the run's folder shows that it finished, perhaps while the server was down."""
    folder = run.data.tags.get("run_folder")
    return "FINISHED" if folder and (Location(folder) / RESULT).is_file() else status
