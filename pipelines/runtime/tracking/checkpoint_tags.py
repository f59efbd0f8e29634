"""The tags that say where a run's checkpoints are, kept true as checkpoints are removed."""

import logging
from typing import TYPE_CHECKING

from data_prep.files import Location
from pipelines.runtime.config.keys import as_text
from pipelines.runtime.errors import brief
from pipelines.runtime.storage.run_folder import RunFolder
from pipelines.runtime.tracking.client import database_file, open_client, tracking_uri

if TYPE_CHECKING:
    from mlflow import MlflowClient

log = logging.getLogger(__name__)

LATEST = "checkpoint.latest"
KEPT = "checkpoint.kept"


def send_checkpoint_tags(client: "MlflowClient", run_id: str, run: RunFolder, sent: dict[str, str]) -> None:
    """Make the tags name the checkpoints that exist now. `sent` holds the tags that MLflow has, and is updated."""
    folders = [run.checkpoints.folder(step).uri for step in run.checkpoints.steps()]
    wanted = {LATEST: folders[-1], KEPT: as_text(folders)} if folders else {}
    for key in (LATEST, KEPT):
        if key in wanted and sent.get(key) != wanted[key]:
            client.set_tag(run_id, key, wanted[key])
            sent[key] = wanted[key]
        elif key not in wanted and key in sent:
            client.delete_tag(run_id, key)
            del sent[key]


def after_cleaning(folder: Location, storage: Location) -> None:
    """Correct the tags of a run that has lost checkpoints. A store that fails costs only a warning."""
    run = RunFolder(folder)
    try:
        if not (run_id := run.record().get("mlflow_run_id")):
            return
        uri = tracking_uri(run.recipe().mlflow.uri, storage)
        if (database := database_file(uri)) and not database.is_file():
            return
        client = open_client(uri)
        tags = dict(client.get_run(run_id).data.tags)
        # A copy of a run may share the original's store, whose tags are still true.
        if tags.get("run_folder") == folder.uri or (database and database.parent == storage):
            send_checkpoint_tags(client, run_id, run, tags)
    except Exception as error:
        log.warning("MLflow may still name the removed checkpoints of %s: %s", folder, brief(error))


def correct_checkpoint_tags(client: "MlflowClient", storage: Location) -> None:
    """Correct the tags of the storage's runs, whose checkpoints a user may have deleted."""
    try:
        experiments = [experiment.experiment_id for experiment in client.search_experiments()]
        for found in client.search_runs(experiments, f"tags.{LATEST} != '' and attributes.status != 'RUNNING'"):
            tags = dict(found.data.tags)
            run = RunFolder(Location(tags.get("run_folder", "")))
            is_inside = run.location.uri.startswith(f"{storage}/")
            # Another machine that shares the store may use the same path for a run of its own.
            if is_inside and run.record().get("mlflow_run_id") == found.info.run_id:
                send_checkpoint_tags(client, found.info.run_id, run, tags)
    except Exception as error:  # this tidying must not stop the command that does it
        log.debug("Checkpoint tags were not checked: %s", brief(error))
